// Any 64-bit Arm CPU.
#pragma once
#include "neon_floats.h"

// No byte of b is -128, so two products fit in 16 bits.
inline Ints dot_quads(Bytes a, Bytes b, Ints sum) {
  const int8x16_t left = int8x16_t(a), right = int8x16_t(b);
  const int16x8_t first = vmull_s8(vget_low_s8(left), vget_low_s8(right));
  return vpadalq_s16(sum, vpaddq_s16(first, vmull_high_s8(left, right)));
}
