// AVX2 with FMA. portable.h gives the contracts.
#pragma once
#include "avx2_floats.h"

inline Ints dot_pairs(Shorts a, Shorts b, Ints sum) {
  return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

inline Ints dot_quads(Bytes a, Bytes b, Ints sum) {
  return dot_pairs(Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b))), Shorts{} + 1, sum);
}
