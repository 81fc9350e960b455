// Arm with sdot.
#pragma once
#include "neon_floats.h"

inline Ints dot_quads(Bytes a, Bytes b, Ints sum) {
  return vdotq_s32(sum, int8x16_t(a), int8x16_t(b));
}
