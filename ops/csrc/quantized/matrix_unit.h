// Integer products of many rows, on a level with matrix instructions: AMX, or Arm's smmla. The sums
// are exact, so a row gets the same bits here as from the vector instructions.
#pragma once
#include "matmul/product.h"

#ifdef CORELM_MATRIX_UNIT
using DecodedChunk = Bytes[kChunk / 4][kPanelVectors];  // slices, as dot_quads takes them

// Calls finish(row, dots) for each row of the product of x, [rows][kChunk], and `count` slices, a
// multiple of 16. It may read up to 7 rows past x's end, which callers allow for. Meanwhile it
// prefetches `ahead_bytes` of each stream of `ahead`.
__attribute__((noinline)) inline void multiply_on_matrix_unit(const int8_t* x, int rows,
                                                              const DecodedChunk& slices, int count,
                                                              auto ahead, int ahead_bytes,
                                                              const auto finish) {
  constexpr int kMostRows = MatrixUnit::kMostRows, kRowsAtOnce = 8;
  alignas(64) int32_t dots[2 * kMostRows][kPanel];  // one half is finished while the other fills
  int finished = 0;
  const auto finish_until = [&](int end) ALWAYS_INLINE {
    for (; finished < end; finished++) finish(finished, dots[finished & (2 * kMostRows - 1)]);
  };
  const int fetches = ceil_div(ahead_bytes / 64, ceil_div(rows, kMostRows) * count / 16);
  MatrixUnit unit;
  for (int top = 0; top < rows; top += kMostRows) {
    const auto interleave = [&]() ALWAYS_INLINE {
      for (int i = 0; i < fetches; i++, ahead.next += 64) ahead.prefetch_to_l2();
      finish_until(std::min(top, finished + kRowsAtOnce));
    };
    unit.multiply(dots + top % (2 * kMostRows), x + top * kChunk, kChunk,
                  std::min(kMostRows, rows - top), slices[0], count, interleave);
    finish_until(top);
  }
  finish_until(rows);
}
#endif
