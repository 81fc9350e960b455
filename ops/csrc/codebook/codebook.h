// A weight matrix whose entries are 4-bit or 5-bit codes into a table of levels. docs/format.md
// specifies it as it is stored. This is its layout in memory, where a panel's columns lie together.
//
// A word holds codes of one column: field f of its byte j belongs to input 4 f + j. So one field of
// a panel's 32 words is a slice, the four inputs that one step of a dot product takes. Those 32
// words are a unit. The units of nibbles go round-robin to four streams, and the units of fifth
// bits fill a fifth stream, so that 32 inputs take one unit from each.
//
//   panels  [4 or 5 streams][at least: panel][inputs / 32][column] words
//   scales  [panel][chunk][column] bfloat16
#pragma once
#include "matmul/product.h"
#include "quantized/rounding.h"
#include "tensor.h"

constexpr int kPlaces = 128;  // of `Codebook.nearest`, in ops/formats/codebook_rounding.py

constexpr int kCodeUnitBytes = 4 * kPanel;
constexpr int kUnitInputs = 32;  // inputs covered by one unit from each stream
constexpr int kNibbleStreams = 4;
constexpr int kLevelOffset = kSignedBytes ? 0 : 32;  // makes levels, from -32 to 31, unsigned

// Where the units lie in `panels`.
struct CodeLayout {
  int bits;
  int64_t stride, padded, panels;

  CodeLayout(const Tensor& tensor, int64_t outputs, int64_t inputs)
      : bits(tensor.rows()),
        stride(tensor.width()),
        padded(round_up(inputs, kRotation)),
        panels(ceil_div(outputs, kPanel)) {
    require(tensor.rank == 2 && (bits == 4 || bits == 5) && inputs > 0 && stride >= offset(panels),
            "a codebook weight's codes do not have its shape");
  }
  int64_t offset(int64_t panel) const { return panel * padded / kUnitInputs * kCodeUnitBytes; }
  int64_t chunks() const { return ceil_div(padded, kChunk); }
  int chunk_size(int64_t chunk) const { return std::min<int64_t>(kChunk, padded - chunk * kChunk); }
};

// Lane 0 gets the sum of the first two of every four lanes, and lane 2 that of the last two.
inline Floats sum_halves(Floats values) {
  UNROLLED_FOR (int level = 0; level < kLaneBits; level++)
    if (level != 1) values += partner(values, 1 << level);
  return values;
}

constexpr float kMostLaneSum = 1023 - 16 - 1;  // see below; the 1 allows for float32's own error

// Rotates and quantizes a row of x, as ops/formats/codebook.py does, bit for bit. Each chunk
// becomes whole numbers up to 127, and `steps` gets its scale.
//
// The scale also keeps 32 products within 16 bits. A vector's 16-bit lane takes either the first
// two or the last two inputs of every slice, so within each 64 inputs, the magnitudes of each of
// these halves may add up to at most 1023. Rounding adds up to 16, before and after rescaling.
inline void quantize_input(float* whole, float* steps, const float* x, const float* balance,
                           int64_t inputs) {
  fill_rotated(whole, x, balance, inputs);
  const int64_t padded = round_up(inputs, kRotation);
  for (int64_t start = 0; start < padded; start += kChunk, whole += kChunk) {
    const int size = std::min<int64_t>(kChunk, padded - start);
    Floats largest{}, zero_if_finite{}, most_sum{};
    for (int i = 0; i < size; i += kLanes) {
      largest = max_of(largest, abs_of(load(whole + i)));
      zero_if_finite += load(whole + i) * 0.f;
    }
    const float finest = max_lanes(largest) / 127 + 1e-30f, finest_inverse = 1 / finest;
    for (int block = 0; block < size; block += kRotation) {
      Floats sums{};
      UNROLLED_FOR (int i = 0; i < kRotation; i += kLanes)
        sums += abs_of(rounded(load(whole + block + i) * finest_inverse));
      most_sum = max_of(most_sum, sum_halves(sums));
    }
    const float step = finest * std::max(1.f, (max_lanes(most_sum) + 16) / kMostLaneSum),
                inverse = 1 / step;
    for (int i = 0; i < size; i += kLanes) store(whole + i, rounded(load(whole + i) * inverse));
    *steps++ = step + sum_lanes(zero_if_finite);
  }
}
