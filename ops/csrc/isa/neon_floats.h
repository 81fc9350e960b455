// Every Arm level shares these definitions, and adds its own dot_quads. portable.h gives the
// contracts. Arm multiplies two signed bytes, so weights are given to it without a zero point.
#pragma once
#include <arm_neon.h>

#define CORELM_QUAD_DOT
#define CORELM_SIGNED_BYTES

constexpr int kLanes = 4;
constexpr int kTileRows = 12;
constexpr int kDirectRows = 2;
#include "vectors.h"

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }

inline Ints dot_pairs(Shorts a, Shorts b, Ints sum) {
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

inline Shorts load_widened(const int8_t* source) { return vmovl_s8(vld1_s8(source)); }

inline Bytes look_up(Bytes table, Bytes indices) { return vqtbl1q_u8(table, indices); }

struct HighBytes {
  Bytes table;
  explicit HighBytes(uint8_t base)
      : table(Bytes{0, 1, 2, 3, 4, 5, 6, 7, 128, 129, 130, 131, 132, 133, 134, 135} + base) {}
  Bytes operator()(Bytes nibbles) const { return look_up(table, nibbles); }
};

inline Words zip_first(Bytes a, Bytes b) { return Words(vzip1q_u8(a, b)); }
inline Words zip_last(Bytes a, Bytes b) { return Words(vzip2q_u8(a, b)); }
