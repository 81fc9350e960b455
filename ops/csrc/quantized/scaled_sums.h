// How the integer dot products of one chunk of inputs become a part of a product's result.
#pragma once
#include "quantized/quantized.h"

// The quantization parameters of one chunk of one row of x.
struct ChunkTerms {
  float step;
  int32_t offset;                       // cancels the zero point of 128 in the weight's bytes
  int16_t group_sums[kChunk / kGroup];  // only for nibbles.h
};

// Scales one chunk's integer dot products, and adds them to the sums of the chunks before.
struct ScaledSums {
  Sums sums;
  const ChunkTerms* terms;  // [row]
  const float* scales;      // [column]
  Floats first(int row, int) const { return Floats(terms[row].offset - Ints{}); }
  ALWAYS_INLINE void prefetch(int top, int rows, int left) const { sums.prefetch(top, rows, left); }
  void save(int row, int column, Floats dots) const {
    sums.save(row, column,
              multiply_add(to_floats(Ints(dots)), load(scales + column) * terms[row].step,
                           sums.first(row, column)));
  }
};
