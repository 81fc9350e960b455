// multiply_chunk of product.h on AMX, for bfloat16 and for int16.
#pragma once
#include "matmul/panel.h"

#ifdef CORELM_TILES
// AMX sums 32 inputs in a different order from the vector code. Single rows use it too, so that
// results do not depend on the batch size. x must be finite up to a multiple of 32 inputs.
template <int Chunk, class Reader>
void multiply_on_tiles(const auto sums, const Bf16* x, int rows, Reader& source, int count) {
  constexpr int kSlices = TileSums::kSlices, kMostRows = TileSums::kMostRows;
  alignas(64) Words decoded[Chunk / 2][kPanelVectors];
  TileSums tiles;
  const auto begin = [&](int top) ALWAYS_INLINE {
    tiles.set_rows(std::min(kMostRows, rows - top));
    if (sums.source.values != sums.source.zeros)
      tiles.load(sums.source.at(top, 0), sums.source.stride * sizeof(float));
    else
      tiles.clear();
  };
  const auto add = [&](int top, int slice) ALWAYS_INLINE {
    tiles.add_bf16(x + top * Chunk + 2 * slice, Chunk * sizeof(Bf16), decoded[slice]);
  };
  const auto end = [&](int top) ALWAYS_INLINE {
    tiles.store(sums.target.at(top, 0), sums.target.stride * sizeof(float));
  };

  // The first rows' product lags the decoding by a tile, so that its stores have reached the cache.
  begin(0);
  Reader slices = source;
  int filled = 0, used = 0;
  slices.each(count, [&](const auto& slice) ALWAYS_INLINE {
    UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) decoded[filled][v] = slice.pairs[v];
    if (++filled == used + 2 * kSlices) add(0, used), used += kSlices;
  });
  source = slices;
  for (; filled % kSlices; filled++) std::fill_n(decoded[filled], kPanelVectors, Words{});
  for (; used < count; used += kSlices) add(0, used);
  end(0);
  if (rows <= kMostRows) return;

  auto ahead = slices.upcoming();
  const int fetches = ceil_div(kSlices * Reader::kStreamBytes / 64, (rows - 1) / kMostRows);
  for (int top = kMostRows; top < rows; top += kMostRows) {
    begin(top);
    for (int slice = 0; slice < count; slice += kSlices) {
      add(top, slice);
      // Prefetch the rows of a wide result, or the tile store would stall on each.
      if (sums.target.stride > kPanel)
        for (int row = top + slice / 4; row < top + slice / 4 + 4; row++)
          Streams<1>{reinterpret_cast<const uint8_t*>(sums.target.at(row, 0))}
              .prefetch_to_l2<kPanel * sizeof(float)>(0);
      for (int i = 0; i < fetches; i++, ahead.next += 64) ahead.prefetch_to_l2(0);
    }
    end(top);
  }
}

constexpr int kLeastInt16TileRows = 12;

// int16 times int8 is two products of bytes, and exact. Each four bytes take two inputs from the
// first half of 64, and two from the second, which needs no shuffle.
template <int Chunk, class Reader>
void multiply_on_tiles(const auto sums, const int16_t* x, int rows, Reader& source, int count) {
  constexpr int kSlices = TileSums::kSlices, kRows = TileSums::kMostRows / 2, kHalf = 2 * kSlices;
  const auto low_bytes = [](Halves a, Halves b) { return (a & 255) | b << 8; };
  const auto high_bytes = [](Halves a, Halves b) { return a >> 8 | (b & 0xff00); };
  alignas(64) Halves quads[Chunk / 4][kPanelVectors];
  Reader slices = source;
  unsigned index = 0;
  slices.each(count, [&](const auto& slice) ALWAYS_INLINE {
    Halves* target = quads[index / kHalf * kSlices + index % kSlices];
    UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) {
      const auto pairs = Halves(slice.operand(0, v));
      target[v] = index & kSlices ? low_bytes(target[v], pairs) : pairs & 255;
    }
    index++;
  });
  source = slices;
  for (; index % kHalf && !(index & kSlices); index++)
    std::fill_n(quads[index / kHalf * kSlices + index % kSlices], kPanelVectors, Halves{});

  const int groups = ceil_div(count, kHalf);
  TileSums tiles;
  tiles.set_rows(2 * kRows);
  for (int top = 0; top < rows; top += kRows) {
    const int height = std::min(kRows, rows - top);
    alignas(64) uint16_t split[Chunk / 64][2 * kRows][kHalf];
    for (int group = 0; group < groups; group++)
      for (int row = 0; row < height; row++)
        UNROLLED_FOR (int i = 0; i < kHalf; i += 2 * kLanes) {
          const int16_t* inputs = x + (top + row) * Chunk + 64 * group + i;
          const auto a = load<Halves>(inputs), b = load<Halves>(inputs + kHalf);
          store(split[group][row] + i, low_bytes(a, b));
          store(split[group][kRows + row] + i, high_bytes(a, b));
        }
    tiles.clear();
    for (int group = 0; group < groups; group++)
      tiles.add_split_int16(split[group], sizeof **split, quads[group * kSlices]);
    alignas(64) uint32_t dots[2 * kRows][kPanel];
    tiles.store(dots, sizeof *dots);
    for (int row = 0; row < height; row++)
      UNROLLED_FOR (int i = 0; i < kPanel; i += kLanes) {
        const Words dot = load<Words>(dots[row] + i) + (load<Words>(dots[kRows + row] + i) << 8);
        sums.save(top + row, i, Floats(Words(sums.first(top + row, i)) + dot));
      }
  }
}
#endif
