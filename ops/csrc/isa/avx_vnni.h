// AVX2 with AVX-VNNI, where each integer dot product is one instruction.
#pragma once
#include "avx2_floats.h"

#define CORELM_QUAD_DOT

// Without {vex}, the assembler would choose AVX-512's encoding of the same instructions.
inline Ints dot_pairs(Shorts a, Shorts b, Ints sum) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

inline Ints dot_quads(Bytes a, Bytes b, Ints sum) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
