// The int4 product, for CPUs without a dot product of four bytes.
//
// There, products are added up fastest in 16 bits, which is enough for a group's nibbles but not
// for its bytes. So the grid is applied once per group: low * sum(x) + step * (nibbles . x).
// These are exact integers, so the result has the bits that the bytes would give.
#pragma once
#include "quantized/quantized.h"
#include "quantized/scaled_sums.h"

constexpr int kNibbleRows = 5;  // in a tile
constexpr int kGroupSlices = kGroup / 4;

// Adds one group's step * (nibbles . x). Its 16-bit lanes take 8 pairs of at most 15 * 128.
template <int Rows, int Vectors>
ALWAYS_INLINE inline void add_group(Ints (&totals)[Rows][Vectors], const int8_t* x,
                                    const Int4Reader& slices, int shift) {
  Ints dots[Rows][Vectors] = {};
  UNROLLED_FOR (int slice = 0; slice < kGroupSlices; slice++) {
    const uint8_t* packed = slices.streams[slice / 2];
    Bytes nibbles[Vectors];
    UNROLLED_FOR (int v = 0; v < Vectors; v++)
      nibbles[v] = Bytes(load<Words>(packed + v * sizeof(Words)) >> slice % 2 * 4) & 15;
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      const auto quad = Bytes(load<uint32_t>(x + row * kChunk + 4 * slice) - Words{});
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        dots[row][v] = in_register(dot_byte_pairs(nibbles[v], quad, dots[row][v]));
    }
  }
  UNROLLED_FOR (int v = 0; v < Vectors; v++) {
    const Words step = load<Words>(slices.groups + v * sizeof(Words)) >> shift & 255;
    UNROLLED_FOR (int row = 0; row < Rows; row++)
      totals[row][v] = dot_pairs(Shorts(dots[row][v]), Shorts(step | step << 16), totals[row][v]);
  }
}

// Rows from `top` and columns from `left`.
template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_nibble_tile(const ScaledSums& sums, int top, int left,
                                                    const int8_t* x, Int4Reader slices, int count) {
  constexpr int kBytes = Vectors * sizeof(Words);
  x += top * kChunk, slices.streams.next += 4 * left, slices.groups += 4 * left;
  Ints totals[Rows][Vectors];
  UNROLLED_FOR (int row = 0; row < Rows; row++)
    UNROLLED_FOR (int v = 0; v < Vectors; v++) totals[row][v] = Ints(sums.first(top + row, left));
  for (int group = 0; group < count / kGroupSlices; group += 2, slices.groups += kUnitBytes) {
    prefetch<kBytes>(slices.groups + 8 * kUnitBytes);
    UNROLLED_FOR (int shift = 0; shift < 32; shift += 16) {
      slices.streams.prefetch<kBytes>();
      add_group(totals, x, slices, shift);
      x += kGroup, slices.streams.next += kUnitBytes;
    }
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      const auto x_sums =
          Shorts(load<uint32_t>(sums.terms[top + row].group_sums + group) - Words{});
      UNROLLED_FOR (int v = 0; v < Vectors; v++) {
        const auto lows = Shorts(load<Halves>(slices.groups + v * sizeof(Words)) >> 8);
        totals[row][v] = dot_pairs(lows, x_sums, totals[row][v]);
      }
    }
  }
  UNROLLED_FOR (int row = 0; row < Rows; row++)
    UNROLLED_FOR (int v = 0; v < Vectors; v++)
      sums.save(top + row, left + v * kLanes, Floats(totals[row][v]));
}

// Multiplies one chunk of x, [rows][kChunk], by the next `count` slices of a panel.
inline void multiply_nibbles(const ScaledSums& sums, const int8_t* x, int rows, Int4Reader& slices,
                             int count) {
  const int tiles = ceil_div(rows, kNibbleRows), taller = rows % tiles, least = rows / tiles;
  for (int tile = 0, top = 0; tile < tiles; tile++)
    with_rows<kNibbleRows>(least + (tile < taller), [&]<int Rows>() {
      constexpr int kVectors = Rows <= 2 ? std::min(kPanelVectors, 4) : 2;
      for (int left = 0; left < kPanel; left += kVectors * kLanes)
        multiply_nibble_tile<Rows, kVectors>(sums, top, left, x, slices, count);
      top += Rows;
    });
  slices.streams.next += count * Int4Reader::kStreamBytes;
  slices.groups += count / (2 * kGroupSlices) * kUnitBytes;
}
