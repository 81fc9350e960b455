// Both 256-bit levels share these definitions, and add their own integer dot products.
#pragma once
#include <immintrin.h>

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
constexpr int kDirectRows = 2;
#include "vectors.h"

// With the intrinsic, GCC moves sums between registers, and a full tile has none to spare.
inline Floats multiply_add(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

inline Shorts load_widened(const int8_t* source) {
  return Shorts(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
}

struct HighBytes {
  Bytes table;
  explicit HighBytes(uint8_t base)
      : table(Bytes(_mm256_set_epi64x(0x8786858483828180, 0x0706050403020100, 0x8786858483828180,
                                      0x0706050403020100)) +
              base) {}
  Bytes operator()(Bytes nibbles) const {
    return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(nibbles)));
  }
};

inline Words zip_first(Bytes a, Bytes b) {
  return Words(_mm256_unpacklo_epi8(__m256i(a), __m256i(b)));
}
inline Words zip_last(Bytes a, Bytes b) {
  return Words(_mm256_unpackhi_epi8(__m256i(a), __m256i(b)));
}

inline Ints dot_byte_pairs(Bytes a, Bytes b, Ints sum) {
  return Ints(Halves(sum) + Halves(_mm256_maddubs_epi16(__m256i(a), __m256i(b))));
}

inline Bytes look_up(Bytes table, Bytes indices) {
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}
