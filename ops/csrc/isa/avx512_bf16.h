// AVX-512 with VNNI and the bfloat16 dot product, which takes its inputs rounded to bfloat16.
#pragma once
#include "avx512_vnni.h"

#define CORELM_BF16_DOT

// Per lane, sum plus the dot product of two pairs of bfloat16.
inline Floats dot_bf16_pairs(Words a, Words b, Floats sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

// Per lane, a and b as a pair of bfloat16, each rounded to nearest.
inline Words bf16_pairs(Floats a, Floats b) {
  constexpr Halves kZipped = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                              8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return Words(__builtin_shuffle(Halves(_mm512_cvtne2ps_pbh(b, a)), kZipped));
}
