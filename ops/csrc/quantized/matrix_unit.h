// Integer products of many rows, on a level with matrix instructions: AMX, or Arm's smmla. The sums
// are exact, so a row gets the same bits here as from the vector instructions.
#pragma once
#include "matmul/product.h"

#ifdef CORELM_MATRIX_UNIT
using DecodedChunk = Bytes[kChunk / 4][kPanelVectors];  // lines, as dot_quads takes them

// Calls finish(row, column, dots) for each vector of the product of x, [rows][kChunk], and `count`
// lines, a multiple of 16. It may read up to 15 rows past x's end, which callers allow for.
inline void multiply_on_matrix_unit(const int8_t* x, int rows, const DecodedChunk& lines, int count,
                                    const auto& finish) {
  const MatrixUnit unit;
  for (int top = 0; top < rows; top += MatrixUnit::kMostRows) {
    const int height = std::min(MatrixUnit::kMostRows, rows - top);
    alignas(64) int32_t dots[MatrixUnit::kMostRows][kPanel];
    unit.multiply(dots, x + top * kChunk, kChunk, height, lines[0], count);
    for (int row = 0; row < height; row++)
      UNROLLED_FOR (int column = 0; column < kPanel; column += kLanes)
        finish(top + row, column, load<Ints>(dots[row] + column));
  }
}
#endif
