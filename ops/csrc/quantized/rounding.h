// The rotation and scaling that all quantization here uses. ops/formats/rounding.py does the same,
// bit for bit.
#pragma once
#include "simd.h"

constexpr int kRotation = 64;

constexpr int kRotationVectors = kRotation / kLanes;
constexpr int kVectorBits = std::countr_zero(unsigned(kRotationVectors));

// The Hadamard transform of kRotation values, which spreads an outlier over them all. vector(i)
// gives those from i on. It is not normalized: it multiplies dot products by kRotation, and
// applying it twice multiplies the values by kRotation.
ALWAYS_INLINE inline void store_rotated(float* target, const auto& vector) {
  Floats parts[kRotationVectors];
  UNROLLED_FOR (int v = 0; v < kRotationVectors; v++) parts[v] = vector(v * kLanes);
  UNROLLED_FOR (int level = 0; level < kLaneBits; level++) {
    const Floats signs = to_floats(1 - (lane_numbers() >> level & 1) * 2);
    UNROLLED_FOR (int v = 0; v < kRotationVectors; v++)
      parts[v] =
          Floats(in_register(Ints(multiply_add(parts[v], signs, partner(parts[v], 1 << level)))));
  }
  UNROLLED_FOR (int level = 0; level < kVectorBits; level++)
    UNROLLED_FOR (int v = 0; v < kRotationVectors; v++)
      if (const int other = v | 1 << level; other != v) {
        const Floats difference = parts[v] - parts[other];
        parts[v] += parts[other], parts[other] = difference;
      }
  UNROLLED_FOR (int v = 0; v < kRotationVectors; v++) store(target + v * kLanes, parts[v]);
}

inline void rotate(float* x, int64_t width) {
  for (; width > 0; width -= kRotation, x += kRotation)
    store_rotated(x, [=](int i) { return load(x + i); });
}

// target = the rotation of value(0) ... value(width - 1), padded with zeros.
inline void fill_rotated(float* __restrict target, int64_t width, const auto& value) {
  for (int64_t i = 0; i < width; i++) target[i] = value(i);
  std::fill(target + width, target + round_up(width, kRotation), 0.f);
  rotate(target, width);
}

// The same for values times their factors.
inline void fill_rotated(float* target, const float* values, const float* factors, int64_t width) {
  for (; width >= kRotation;
       width -= kRotation, target += kRotation, values += kRotation, factors += kRotation)
    store_rotated(target, [=](int i) {
      fetch_ahead(values + i), fetch_ahead(factors + i);
      return load(values + i) * load(factors + i);
    });
  fill_rotated(target, width, [=](int64_t i) { return values[i] * factors[i]; });
}

// The scale (the size of one step) that makes values integers of magnitude up to `most`.
struct Step {
  float size, inverse;  // `size` is NaN unless all values are finite
};

// With BoundPairs, the sum of each pair of neighbours is also at most `most` + 1 in magnitude,
// which dot_quads needs. `count` is a multiple of two vectors.
template <bool BoundPairs = false>
ALWAYS_INLINE inline Step step_for(const float* values, int64_t count, float most) {
  Ints sizes[2] = {};
  for (int64_t i = 0; i < count; i += 2 * kLanes)
    UNROLLED_FOR (int v = 0; v < 2; v++) {
      const Floats some = load(values + i + v * kLanes);
      Ints size = Ints(abs_of(some));
      if constexpr (BoundPairs) size = larger_size(size, Ints(abs_of(some + partner(some, 1))));
      sizes[v] = larger_size(sizes[v], size);
    }
  const float largest = largest_size(larger_size(sizes[0], sizes[1]));
  const float step = largest / most + 1e-30f;
  return {step + largest * 0, 1 / step};
}

// Quantizes values in place, and returns the size of their step.
inline float to_steps(float* values, int64_t count, float most) {
  const Step step = step_for(values, count, most);
  for (int64_t i = 0; i < count; i += kLanes)
    store(values + i, rounded(load(values + i) * step.inverse));
  return step.size;
}
