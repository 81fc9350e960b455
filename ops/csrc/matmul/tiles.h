// multiply_chunk of product.h on AMX, for bfloat16 and for int16.
#pragma once
#include "matmul/lines.h"

#ifdef CORELM_TILES
// A tile adds up 32 inputs in an order of its own, so even one row comes here: it then has the same
// bits alone as among others. x must be finite up to a multiple of 32 inputs.
template <int Chunk, class Lines>
void multiply_on_tiles(const auto sums, const Bf16* x, int rows, Lines& source, int count) {
  constexpr int kLines = TileSums::kLines, kMostRows = TileSums::kMostRows;
  alignas(64) Words decoded[Chunk / 2][kPanelVectors];
  TileSums tiles;
  const auto begin = [&](int top) ALWAYS_INLINE {
    tiles.set_rows(std::min(kMostRows, rows - top));
    if (sums.source.stride)
      tiles.load(sums.source.at(top, 0), sums.source.stride * sizeof(float));
    else
      tiles.clear();
  };
  const auto add = [&](int top, int line) ALWAYS_INLINE {
    tiles.add_bf16(x + top * Chunk + 2 * line, Chunk * sizeof(Bf16), decoded[line]);
  };
  const auto end = [&](int top) ALWAYS_INLINE {
    tiles.store(sums.target.at(top, 0), sums.target.stride * sizeof(float));
  };

  // The first rows follow the decoding, a tile behind, so that its stores have reached the cache.
  begin(0);
  Lines lines = source;
  int filled = 0, used = 0;
  lines.each(count, [&](const auto& line) ALWAYS_INLINE {
    UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) decoded[filled][v] = line.pairs[v];
    if (++filled == used + 2 * kLines) add(0, used), used += kLines;
  });
  source = lines;
  for (; filled % kLines; filled++) std::fill_n(decoded[filled], kPanelVectors, Words{});
  for (; used < count; used += kLines) add(0, used);
  end(0);
  if (rows <= kMostRows) return;

  auto ahead = lines.upcoming();
  const int fetches = ceil_div(kLines * Lines::kStreamBytes / 64, (rows - 1) / kMostRows);
  for (int top = kMostRows; top < rows; top += kMostRows) {
    begin(top);
    for (int line = 0; line < count; line += kLines) {
      add(top, line);
      // A tile's store would wait for each row of a wide result.
      if (sums.target.stride > kPanel)
        for (int row = top + line / 4; row < top + line / 4 + 4; row++)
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
template <int Chunk, class Lines>
void multiply_on_tiles(const auto sums, const int16_t* x, int rows, Lines& source, int count) {
  constexpr int kLines = TileSums::kLines, kRows = TileSums::kMostRows / 2, kHalf = 2 * kLines;
  const auto low_bytes = [](Halves a, Halves b) { return (a & 255) | b << 8; };
  const auto high_bytes = [](Halves a, Halves b) { return a >> 8 | (b & 0xff00); };
  alignas(64) Halves quads[Chunk / 4][kPanelVectors];
  Lines lines = source;
  unsigned index = 0;
  lines.each(count, [&](const auto& line) ALWAYS_INLINE {
    Halves* target = quads[index / kHalf * kLines + index % kLines];
    UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) {
      const auto pairs = Halves(line.operand(0, v));
      target[v] = index & kLines ? low_bytes(target[v], pairs) : pairs & 255;
    }
    index++;
  });
  source = lines;
  for (; index % kHalf && !(index & kLines); index++)
    std::fill_n(quads[index / kHalf * kLines + index % kLines], kPanelVectors, Halves{});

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
      tiles.add_split_int16(split[group], sizeof **split, quads[group * kLines]);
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
