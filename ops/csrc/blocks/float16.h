// Loads of 16-bit numbers, one for each lane.
#pragma once
#include "simd.h"

inline Words load_halves(const void* source) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(source)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(source)));
#else
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Narrow>(source), Words);
#endif
}

// Subnormal values, which are common here, never meet slow floating-point arithmetic.
inline Floats from_float16(Words bits) {
  const Ints size = Ints(bits & 0x7fff);
  const Ints normal = (size << 13) + (size >= 0x7c00 ? Ints{} + (224 << 23) : 112 << 23);
  const Ints value = size < 0x400 ? Ints(to_floats(size) * 0x1p-24f) : normal;
  return Floats(Words(value) | bits >> 15 << 31);
}

inline Floats load_float16(const void* source) {
#ifdef __AVX512F__
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(source));
#else
  return from_float16(load_halves(source));
#endif
}
