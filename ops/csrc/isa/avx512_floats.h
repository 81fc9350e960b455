// Every AVX-512 level shares these definitions, and adds its own integer dot products.
#pragma once
#include <immintrin.h>

constexpr int kLanes = 16;
constexpr int kTileRows = 12;
constexpr int kDirectRows = 8;
#include "vectors.h"

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

inline Shorts load_widened(const int8_t* source) {
  return Shorts(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(source))));
}

struct HighBytes {
  Bytes table;
  explicit HighBytes(uint8_t base)
      : table(Bytes(_mm512_set4_epi64(0x8786858483828180, 0x0706050403020100, 0x8786858483828180,
                                      0x0706050403020100)) +
              base) {}
  Bytes operator()(Bytes nibbles) const {
    return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(nibbles)));
  }
};

inline Words zip_first(Bytes a, Bytes b) {
  return Words(_mm512_unpacklo_epi8(__m512i(a), __m512i(b)));
}
inline Words zip_last(Bytes a, Bytes b) {
  return Words(_mm512_unpackhi_epi8(__m512i(a), __m512i(b)));
}

inline Ints dot_byte_pairs(Bytes a, Bytes b, Ints sum) {
  return Ints(Halves(sum) + Halves(_mm512_maddubs_epi16(__m512i(a), __m512i(b))));
}

inline Bytes look_up(Bytes table, Bytes indices) {
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}
