// The int4 product, for CPUs without a dot product of four bytes.
//
// There, products are added up fastest in 16 bits, which is enough for a group's nibbles but not
// for its bytes. So the grid is applied once per group: low * sum(x) + step * (nibbles . x).
// These are exact integers, so the result has the bits that the bytes would give.
#pragma once
#include "quantized/quantized.h"
#include "quantized/scaled_sums.h"

constexpr int kNibbleRows = 5;  // in a tile
constexpr int kGroupLines = kGroup / 4;

// Adds one group's step * (nibbles . x). Its 16-bit lanes take 8 pairs of at most 15 * 128.
template <int Rows, int Vectors>
ALWAYS_INLINE inline void add_group(Ints (&totals)[Rows][Vectors], const int8_t* x,
                                    const Int4Lines& lines, int shift) {
  Ints dots[Rows][Vectors] = {};
  UNROLLED_FOR (int line = 0; line < kGroupLines; line++) {
    const uint8_t* packed = lines.streams[line / 2];
    Bytes nibbles[Vectors];
    UNROLLED_FOR (int v = 0; v < Vectors; v++)
      nibbles[v] = Bytes(load<Words>(packed + v * sizeof(Words)) >> line % 2 * 4) & 15;
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      const auto quad = Bytes(load<uint32_t>(x + row * kChunk + 4 * line) - Words{});
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        dots[row][v] = in_register(dot_byte_pairs(nibbles[v], quad, dots[row][v]));
    }
  }
  UNROLLED_FOR (int v = 0; v < Vectors; v++) {
    const Words step = load<Words>(lines.groups + v * sizeof(Words)) >> shift & 255;
    UNROLLED_FOR (int row = 0; row < Rows; row++)
      totals[row][v] = dot_pairs(Shorts(dots[row][v]), Shorts(step | step << 16), totals[row][v]);
  }
}

// Rows from `top` and columns from `left`.
template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_nibble_tile(const ScaledSums& sums, int top, int left,
                                                    const int8_t* x, Int4Lines lines, int count) {
  constexpr int kBytes = Vectors * sizeof(Words);
  x += top * kChunk, lines.streams.next += 4 * left, lines.groups += 4 * left;
  Ints totals[Rows][Vectors];
  UNROLLED_FOR (int row = 0; row < Rows; row++)
    UNROLLED_FOR (int v = 0; v < Vectors; v++) totals[row][v] = Ints(sums.first(top + row, left));
  for (int group = 0; group < count / kGroupLines; group += 2, lines.groups += kUnitBytes) {
    prefetch<kBytes>(lines.groups + 8 * kUnitBytes);
    UNROLLED_FOR (int shift = 0; shift < 32; shift += 16) {
      lines.streams.prefetch<kBytes>();
      add_group(totals, x, lines, shift);
      x += kGroup, lines.streams.next += kUnitBytes;
    }
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      const auto x_sums =
          Shorts(load<uint32_t>(sums.terms[top + row].group_sums + group) - Words{});
      UNROLLED_FOR (int v = 0; v < Vectors; v++) {
        const auto lows = Shorts(load<Halves>(lines.groups + v * sizeof(Words)) >> 8);
        totals[row][v] = dot_pairs(lows, x_sums, totals[row][v]);
      }
    }
  }
  UNROLLED_FOR (int row = 0; row < Rows; row++)
    UNROLLED_FOR (int v = 0; v < Vectors; v++)
      sums.save(top + row, left + v * kLanes, Floats(totals[row][v]));
}

// Multiplies one chunk of x, [rows][kChunk], by the next `count` lines of a panel.
inline void multiply_nibbles(const ScaledSums& sums, const int8_t* x, int rows, Int4Lines& lines,
                             int count) {
  const int tiles = ceil_div(rows, kNibbleRows), taller = rows % tiles, least = rows / tiles;
  for (int tile = 0, top = 0; tile < tiles; tile++)
    with_rows<kNibbleRows>(least + (tile < taller), [&]<int Rows>() {
      constexpr int kVectors = Rows <= 2 ? std::min(kPanelVectors, 4) : 2;
      for (int left = 0; left < kPanel; left += kVectors * kLanes)
        multiply_nibble_tile<Rows, kVectors>(sums, top, left, x, lines, count);
      top += Rows;
    });
  lines.streams.next += count * Int4Lines::kStreamBytes;
  lines.groups += count / (2 * kGroupLines) * kUnitBytes;
}
