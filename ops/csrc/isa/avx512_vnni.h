// AVX-512 with VNNI, where each integer dot product is one instruction.
#pragma once
#include "avx512_floats.h"

#define CORELM_QUAD_DOT

// With the intrinsics, GCC moves sums between registers at every other step.
inline Ints dot_pairs(Shorts a, Shorts b, Ints sum) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

inline Ints dot_quads(Bytes a, Bytes b, Ints sum) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
