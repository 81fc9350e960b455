// Any 64-bit CPU: 128-bit vectors, which the compiler maps to SSE2 or NEON.
// Each level's header defines the same names; their contracts are given here.
#pragma once
#include <cstring>

constexpr int kLanes = 4;       // floats in a vector
constexpr int kTileRows = 6;    // a tile of kTileRows x 2 vectors of sums stays in registers
constexpr int kDirectRows = 1;  // the sums of this many rows of a whole panel do too
#include "vectors.h"

#ifdef __aarch64__
#include <arm_neon.h>
inline Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
#else
inline Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
#endif

// Per lane, sum plus the dot product of two pairs of int16.
inline Ints dot_pairs(Shorts a, Shorts b, Ints sum) {
  const auto first = [](Shorts pair) { return Ints(Words(pair) << 16) >> 16; };
  return sum + first(a) * first(b) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

// Per lane, sum plus the dot product of four uint8 (a) and four int8 (b). Each pair of b's bytes
// must add up to at most 128 in magnitude, because two products may be added in 16 bits.
inline Ints dot_quads(Bytes a, Bytes b, Ints sum) {
  const Shorts even = (Shorts(a) & 255) * (Shorts(Words(b) << 8) >> 8);
  const Shorts odd = (Shorts(a) >> 8 & 255) * (Shorts(b) >> 8);
  return dot_pairs(even + odd, Shorts{} + 1, sum);
}

inline Shorts load_widened(const int8_t* source) {
  int8_t __attribute__((vector_size(8))) narrow;
  std::memcpy(&narrow, source, sizeof narrow);
  return __builtin_convertvector(narrow, Shorts);
}

// Turns a nibble (a sign and a 3-bit offset from `base`) into the high byte of a bfloat16.
struct HighBytes {
  uint8_t base;
  explicit HighBytes(uint8_t base) : base(base) {}
  Bytes operator()(Bytes nibbles) const { return ((nibbles & 7) + base) | (nibbles & 8) << 4; }
};

// Within each 16 bytes, interleaves the first (or the last) 8 bytes of a and b.
inline Words zip_first(Bytes a, Bytes b) {
  return Words(
      __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
}
inline Words zip_last(Bytes a, Bytes b) {
  return Words(
      __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31));
}

// Per 16-bit lane, sum plus the dot product of two uint8 (a) and two int8 (b). The dot product must
// fit in 16 bits. The addition may wrap round.
inline Ints dot_byte_pairs(Bytes a, Bytes b, Ints sum) {
  const Halves even = (Halves(a) & 255) * Halves(Shorts(Halves(b) << 8) >> 8);
  return Ints(Halves(sum) + even + (Halves(a) >> 8) * Halves(Shorts(b) >> 8));
}

// table[index] for each byte. Indices are below 16, and the table repeats every 16 bytes.
// SSE2 needs dozens of instructions for it. Inlined, they would take minutes to compile.
__attribute__((noinline)) inline Bytes look_up(Bytes table, Bytes indices) {
  return __builtin_shuffle(table, indices);
}
