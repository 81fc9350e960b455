// The rotation and scaling that all quantization here uses. ops/formats/rounding.py does the same,
// bit for bit.
#pragma once
#include "simd.h"

constexpr int kRotation = 64;

// The Hadamard transform of each kRotation values, which spreads an outlier over them all.
// It is not normalized: it multiplies dot products by kRotation, and applying it twice multiplies
// the values by kRotation.
inline void rotate(float* x, int64_t width) {
  constexpr int kVectors = kRotation / kLanes;
  for (; width > 0; width -= kRotation, x += kRotation) {
    Floats parts[kVectors];
    UNROLLED_FOR (int v = 0; v < kVectors; v++) {
      parts[v] = load(x + v * kLanes);
      UNROLLED_FOR (int level = 0; level < kLaneBits; level++) {
        const Words sign = Words(lane_numbers() >> level) << 31;
        parts[v] = partner(parts[v], 1 << level) + Floats(Words(parts[v]) ^ sign);
      }
    }
    UNROLLED_FOR (int level = 0; level < std::countr_zero(unsigned(kVectors)); level++)
      UNROLLED_FOR (int v = 0; v < kVectors; v++)
        if (const int other = v | 1 << level; other != v) {
          const Floats difference = parts[v] - parts[other];
          parts[v] += parts[other], parts[other] = difference;
        }
    UNROLLED_FOR (int v = 0; v < kVectors; v++) store(x + v * kLanes, parts[v]);
  }
}

// target = the rotation of value(0) ... value(width - 1), padded with zeros.
inline void fill_rotated(float* __restrict target, int64_t width, const auto& value) {
  for (int64_t i = 0; i < width; i++) target[i] = value(i);
  std::fill(target + width, target + round_up(width, kRotation), 0.f);
  rotate(target, width);
}

// The same for values times their factors.
inline void fill_rotated(float* target, const float* values, const float* factors, int64_t width) {
  map_pairs(target, values, factors, width, [](auto a, auto b) { return a * b; });
  std::fill(target + width, target + round_up(width, kRotation), 0.f);
  rotate(target, width);
}

// Quantizes values in place to integers of magnitude up to `most`, and returns the scale (the size
// of one step). The scale is NaN unless all values are finite. With BoundPairs, the sum of each
// pair of neighbours is also at most `most` + 1 in magnitude, which dot_quads needs.
template <bool BoundPairs = false>
float to_steps(float* values, int64_t count, float most) {
  Ints sizes{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats some = load(values + i);
    Ints size = Ints(abs_of(some));
    if constexpr (BoundPairs) size = larger_size(size, Ints(abs_of(some + partner(some, 1))));
    sizes = larger_size(sizes, size);
  }
  const float largest = largest_size(sizes), step = largest / most + 1e-30f, inverse = 1 / step;
  for (int64_t i = 0; i < count; i += kLanes)
    store(values + i, rounded(load(values + i) * inverse));
  return step + largest * 0;
}
