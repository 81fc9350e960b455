// Arm with sdot, and smmla for integer products of many rows. amx_tiles.h gives the contract.
#pragma once
#include "neon_dotprod.h"

#define CORELM_MATRIX_UNIT

// smmla multiplies two rows by two columns, over eight inputs. Those are two of our slices.
class MatrixUnit {
 public:
  static constexpr int kLeastRows = 4, kMostRows = 8;

  void multiply(int32_t (*dots)[32], const int8_t* x, int64_t stride, int rows, const void* slices,
                int count, const auto&) const {
    for (int column = 0; column < 32; column += 8) {
      const int32_t* micro_panel = static_cast<const int32_t*>(slices) + column;
      if (rows <= 4)
        multiply_micro_panel<2>(dots, column, x, stride, micro_panel, count);
      else
        multiply_micro_panel<4>(dots, column, x, stride, micro_panel, count);
    }
  }

 private:
  template <int RowPairs>
  static void multiply_micro_panel(int32_t (*dots)[32], int column, const int8_t* x, int64_t stride,
                                   const int32_t* micro_panel, int count) {
    int32x4_t sums[RowPairs][4] = {};
    for (; count > 0; count -= 2, x += 8, micro_panel += 64) {
      int8x16_t columns[4];
#pragma GCC unroll 2
      for (int half = 0; half < 2; half++) {
        const auto first =
            int32x4_t(vld1q_s8(reinterpret_cast<const int8_t*>(micro_panel + 4 * half)));
        const auto second =
            int32x4_t(vld1q_s8(reinterpret_cast<const int8_t*>(micro_panel + 32 + 4 * half)));
        columns[2 * half] = int8x16_t(vzip1q_s32(first, second));
        columns[2 * half + 1] = int8x16_t(vzip2q_s32(first, second));
      }
#pragma GCC unroll 4
      for (int pair = 0; pair < RowPairs; pair++) {
        const int8_t* upper = x + 2 * pair * stride;
        const int8x16_t inputs = vcombine_s8(vld1_s8(upper), vld1_s8(upper + stride));
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) sums[pair][i] = vmmlaq_s32(sums[pair][i], inputs, columns[i]);
      }
    }
#pragma GCC unroll 4
    for (int pair = 0; pair < RowPairs; pair++)
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) {
        vst1_s32(dots[2 * pair] + column + 2 * i, vget_low_s32(sums[pair][i]));
        vst1_s32(dots[2 * pair + 1] + column + 2 * i, vget_high_s32(sums[pair][i]));
      }
  }
};
