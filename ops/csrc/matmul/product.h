// The one matrix product behind linear, attention and the head.
//
// Inputs are broadcast across a panel's columns, so each result is one running sum in input order.
// Its bits cannot depend on the number of rows, the tiling or the threads. tiles.h has AMX's order.
#pragma once
#include "matmul/panel.h"
#include "matmul/tiles.h"

constexpr int kChunk = 256;  // inputs taken at a time, to stay in the L1 cache
constexpr int kChunkSlices = kChunk / 2;

// A view of a row-major matrix. The default one reads as all zeros.
struct MatrixView {
  alignas(64) static inline float zeros[kPanel];
  float* values = zeros;
  int64_t stride = 0;
  float* at(int row, int column) const { return values + row * stride + column; }
};

// Where a product reads the initial values of its sums, and where it writes the final ones.
struct Sums {
  MatrixView source, target;
  Floats first(int row, int column) const { return load(source.at(row, column)); }
  void save(int row, int column, Floats sums) const { store(target.at(row, column), sums); }
  // A tile's part of the target, whose stores would else wait for memory. A target that is only
  // one panel wide holds partial sums, and is in the cache.
  ALWAYS_INLINE void prefetch(int top, int rows, int left) const {
    if (target.stride == kPanel) return;
    const float* row = target.at(top, left);
#pragma GCC unroll 1
    for (; rows > 0; rows--, row += target.stride)
      UNROLLED_FOR (int i = 0; i < 2 * kLanes; i += 16) __builtin_prefetch(row + i, 1);
  }
};

// Calls add(row, v, input(row), operand(v)) for each sum of a tile. The operands wait in registers,
// unless the tile is wide and its sums leave room only for the inputs.
template <int Rows, int Vectors>
ALWAYS_INLINE inline void outer_product(const auto& input, const auto& operand, const auto& add) {
  if constexpr (kDirectRows < Rows && Rows < Vectors) {
    decltype(input(0)) inputs[Rows];
    UNROLLED_FOR (int row = 0; row < Rows; row++) inputs[row] = input(row);
    UNROLLED_FOR (int v = 0; v < Vectors; v++) {
      const auto own = operand(v);
      UNROLLED_FOR (int row = 0; row < Rows; row++) add(row, v, inputs[row], own);
    }
  } else {
    decltype(operand(0)) operands[Vectors];
    UNROLLED_FOR (int v = 0; v < Vectors; v++) operands[v] = operand(v);
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      const auto own = input(row);
      UNROLLED_FOR (int v = 0; v < Vectors; v++) add(row, v, own, operands[v]);
    }
  }
}

// A block of sums that stays in registers.
template <class Math, int Rows, int Vectors>
struct Tile {
  using Input = typename Math::Input;
  static constexpr int kStepInputs = 4 / sizeof(Input);
  typename Math::Sum sums[Rows][Vectors];
  int top, left;

  ALWAYS_INLINE Tile(const auto source, int top, int left) : top(top), left(left) {
    UNROLLED_FOR (int row = 0; row < Rows; row++)
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        sums[row][v] = typename Math::Sum(source.first(top + row, left + v * kLanes));
  }

  ALWAYS_INLINE void step(const Input* x, const auto& operand) {
    outer_product<Rows, Vectors>(
        [&](int row) ALWAYS_INLINE { return Floats(load<uint32_t>(x + row * kChunk) - Words{}); },
        operand,
        [&](int row, int v, Floats input, Floats weights) ALWAYS_INLINE {
          sums[row][v] = Math::accumulate(weights, input, sums[row][v]);
        });
  }

  ALWAYS_INLINE void save(const auto& target) const {
    UNROLLED_FOR (int row = 0; row < Rows; row++)
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        target.save(top + row, left + v * kLanes, Floats(sums[row][v]));
  }
};

// Calls run.operator()<rows>() with Least <= rows <= Most as a constant.
template <int Most, int Least = 1>
ALWAYS_INLINE inline void with_rows(int rows, const auto& run) {
  if (rows == Most)
    run.template operator()<Most>();
  else if constexpr (Most > Least)
    with_rows<Most - 1, Least>(rows, run);
}

// With few rows, memory bandwidth is the limit, so each slice is used as soon as it is loaded.
template <int Rows, class Reader, class Math = typename Reader::Math>
void multiply_direct(const auto& sums, const typename Math::Input* x, Reader& source, int count) {
  Tile<Math, Rows, kPanelVectors> tile(sums, 0, 0);
  Reader slices = source;  // a copy stays in registers
  slices.each(count, [&](const auto& slice) ALWAYS_INLINE {
    UNROLLED_FOR (int step = 0; step < Math::kSteps; step++, x += tile.kStepInputs)
      tile.step(x, [&](int v) ALWAYS_INLINE { return slice.operand(step, v); });
  });
  source = slices;
  tile.save(sums);
}

// With a few more rows, only the sums of half a panel fit in registers, so the slices are read
// twice. Each pass decodes its own columns, and prefetches half of the next slices. Returns those.
template <int Rows, int Half, class Reader, class Math = typename Reader::Math>
__attribute__((noinline)) Reader multiply_half(const auto& sums, const typename Math::Input* x,
                                               Reader slices, int count) {
  constexpr int kVectors = kPanelVectors / 2, kFirst = Half * kVectors;
  Tile<Math, Rows, kVectors> tile(sums, 0, kFirst * kLanes);
  auto ahead = slices.upcoming();
  ahead.next += count * Reader::kStreamBytes * (2 + Half) / 2;
  unsigned done = 0;
  slices.each(count, [&](const auto& slice) ALWAYS_INLINE {
    if (done++ % 2 == 0) ahead.prefetch(0), ahead.next += Reader::kStreamBytes;
    UNROLLED_FOR (int step = 0; step < Math::kSteps; step++, x += tile.kStepInputs)
      tile.step(x, [&](int v) ALWAYS_INLINE { return slice.operand(step, kFirst + v); });
  });
  tile.save(sums);
  return slices;
}

constexpr int kMicroPanels = kPanelVectors / 2;  // in a panel, where tiles are two vectors wide

// The tiles of a product with many rows. AVX-VNNI's bytes take 3 rows by 4 vectors, which needs
// fewer loads than 6 by 2. A wide tile's floats would outgrow the L1 cache, and AVX2's bytes have
// no registers for one.
template <class Input>
struct TileShape {
#ifdef __AVXVNNI__
  static constexpr int kVectors = sizeof(Input) == 1 ? 4 : 2;
#else
  static constexpr int kVectors = 2;
#endif
  static constexpr int kRows = 2 * kTileRows / kVectors, kPerPanel = kPanelVectors / kVectors;
};

// A micro-panel is a decoded part of a panel, as wide as a tile, in one of the next two formats.
// This one holds the operand of every step, ready for use.
template <class Math>
struct ReadyOperands {
  static constexpr int kSlots = Math::kSteps;
  static Floats keep(const auto& slice, int slot, int vector) {
    return slice.operand(slot, vector);
  }
  static Floats operand(const Floats* slots, int step) {
    return slots[TileShape<typename Math::Input>::kVectors * step];
  }
};

// This one holds bfloat16 pairs, which each tile widens. That is cheaper when the tiles are few.
struct Bf16Pairs {
  static constexpr int kSlots = 1;
  static Floats keep(const auto& slice, int, int vector) { return Floats(slice.pairs[vector]); }
  // `volatile` makes each step load the pairs again, as a tile has no registers to keep them in.
  static Floats operand(const volatile Floats* slots, int step) {
    return Bf16Math::operand(Words(*slots), step);
  }
};

constexpr int kSlicesPerFetch = 4;

// Multiplies one tile's rows by a micro-panel, [slice][slot][vector]. Prefetches part of `ahead`.
template <class Math, class MicroPanel, int Rows, int StreamCount>
__attribute__((noinline)) void multiply_tile(const auto& sums, int top, int left,
                                             const typename Math::Input* x,
                                             const Floats* micro_panel, int count,
                                             Streams<StreamCount> ahead, int ahead_step) {
  constexpr int kVectors = TileShape<typename Math::Input>::kVectors;
  Tile<Math, Rows, kVectors> tile(sums, top, left);
  // A wide tile has few rows to store, and prefetching them costs more than it saves.
  if constexpr (kVectors == 2 && requires { sums.prefetch(top, Rows, left); })
    sums.prefetch(top, Rows, left);
  // A block of bfloat16 inputs outgrows the L1 cache, so the next tile's are prefetched.
  constexpr int kFetched = std::is_same_v<typename Math::Input, Bf16> * Rows * kSlicesPerFetch * 2;
  const auto* next_x = x + Rows * kChunk;
  const auto take_slice = [&]() ALWAYS_INLINE {
    UNROLLED_FOR (int step = 0; step < Math::kSteps; step++, x += tile.kStepInputs)
      tile.step(x, [&](int v) ALWAYS_INLINE { return MicroPanel::operand(micro_panel + v, step); });
    micro_panel += kVectors * MicroPanel::kSlots;
  };
  for (; count >= kSlicesPerFetch; count -= kSlicesPerFetch, ahead.next += ahead_step) {
    ahead.prefetch(0);
    UNROLLED_FOR (int at = 0; at < kFetched; at += 32) __builtin_prefetch(next_x + at);
    next_x += kFetched;
    UNROLLED_FOR (int slice = 0; slice < kSlicesPerFetch; slice++) take_slice();
  }
  for (; count > 0; count--) take_slice();
  tile.save(sums);
}

// With many rows, arithmetic is the limit. So the slices are decoded once, into micro-panels, and
// the next slices are prefetched while these are used. The first DirectRows rows are computed
// during the decoding, which is faster on instruction sets where two vectors cover a whole panel.
template <class MicroPanel, int DirectRows, class Reader, class Math = typename Reader::Math>
void multiply_staged(const auto& sums, const typename Math::Input* x, int rows, Reader& source,
                     int count) {
  using Shape = TileShape<typename Math::Input>;
  constexpr int kVectors = Shape::kVectors;
  Floats micro_panels[Shape::kPerPanel][kChunkSlices * MicroPanel::kSlots * kVectors];
  const int rest = rows - DirectRows, tiles = ceil_div(rest, Shape::kRows);
  const int taller = rest % tiles, least = rest / tiles;
  const int ahead_step =
      ceil_div(Reader::kStreamBytes * kSlicesPerFetch, tiles * Shape::kPerPanel + (DirectRows > 0));
  Reader slices = source;
  auto early = slices.upcoming();
  early.next += count * Reader::kStreamBytes;
  Tile<Math, DirectRows, kPanelVectors> direct(sums, 0, 0);
  const auto* inputs = x;
  unsigned filled = 0;
  slices.each(count, [&](const auto& slice) ALWAYS_INLINE {
    if (DirectRows && filled % (kVectors * MicroPanel::kSlots * kSlicesPerFetch) == 0)
      early.prefetch(0), early.next += ahead_step;
    UNROLLED_FOR (int slot = 0; slot < MicroPanel::kSlots; slot++, filled += kVectors)
      UNROLLED_FOR (int v = 0; v < kPanelVectors; v++)
        micro_panels[v / kVectors][filled + v % kVectors] = MicroPanel::keep(slice, slot, v);
    UNROLLED_FOR (int step = 0; step < Math::kSteps; step++, inputs += direct.kStepInputs)
      direct.step(inputs, [&](int v) ALWAYS_INLINE { return slice.operand(step, v); });
  });
  source = slices;
  direct.save(sums);

  auto ahead = slices.upcoming();
  if (DirectRows) ahead.next += ahead_step * count / kSlicesPerFetch;
  for (int micro_panel = 0; micro_panel < Shape::kPerPanel; micro_panel++)
    for (int tile = 0, row = DirectRows; tile < tiles; tile++) {
      const int height = least + (tile < taller);
      const int left = micro_panel * kVectors * kLanes;
      with_rows<Shape::kRows>(height, [&]<int Rows>() {
        multiply_tile<Math, MicroPanel, Rows>(sums, row, left, x + row * kChunk,
                                              micro_panels[micro_panel], count, ahead, ahead_step);
      });
      row += height;
      ahead.next += ahead_step * count / kSlicesPerFetch;
    }
}

// Multiplies one chunk of x, [rows][kChunk], by the next `count` slices of a panel.
// `sums` may be of any type that has the methods of Sums.
template <class Reader>
ALWAYS_INLINE inline void multiply_chunk(const auto& sums, const typename Reader::Math::Input* x,
                                         int rows, Reader& slices, int count) {
  using Ready = ReadyOperands<typename Reader::Math>;
  using FewTiles =
      std::conditional_t<std::is_same_v<typename Reader::Each, KSlice<Bf16>>, Bf16Pairs, Ready>;
#ifdef CORELM_TILES
  if constexpr (std::is_same_v<typename Reader::Math, Int16Math>)
    if (rows >= kLeastInt16TileRows && count > TileSums::kSlices)
      return multiply_on_tiles<kChunk>(sums, x, rows, slices, count);
#endif
  if constexpr (kMicroPanels == 2) {
    // Widening bfloat16 takes the registers of two rows.
    constexpr int kMost = std::is_same_v<FewTiles, Bf16Pairs> ? kTileRows - 2 : kTileRows;
    if (rows > kDirectRows && rows <= kMost)
      return with_rows<kMost, kDirectRows + 1>(rows, [&]<int Rows>() ALWAYS_INLINE {
        multiply_half<Rows, 0>(sums, x, slices, count);
        slices = multiply_half<Rows, 1>(sums, x, slices, count);
      });
  }
  if (rows <= kDirectRows)
    with_rows<kDirectRows>(
        rows, [&]<int Rows>() ALWAYS_INLINE { multiply_direct<Rows>(sums, x, slices, count); });
  else if (rows <= 3 * kTileRows)
    multiply_staged<FewTiles, kMicroPanels == 1 ? kDirectRows : 0>(sums, x, rows, slices, count);
  else
    multiply_staged<Ready, 0>(sums, x, rows, slices, count);
}

#ifdef CORELM_TILES
template <class Reader>
  requires std::is_same_v<typename Reader::Math, Bf16Math>
ALWAYS_INLINE inline void multiply_chunk(const auto& sums, const typename Reader::Math::Input* x,
                                         int rows, Reader& slices, int count) {
  multiply_on_tiles<kChunk>(sums, x, rows, slices, count);
}
#endif

// result[rows][kPanel] = x, which is [chunk][rows][kChunk], times the next `count` slices.
// The sums begin at `start`, and `work` holds them between chunks.
template <class Reader>
void multiply(MatrixView result, MatrixView work, const typename Reader::Math::Input* x, int rows,
              Reader& slices, int count, MatrixView start = {}) {
  for (int done = 0; done < count; done += kChunkSlices, x += rows * kChunk)
    multiply_chunk(Sums{done ? work : start, done + kChunkSlices < count ? work : result}, x, rows,
                   slices, std::min(count - done, kChunkSlices));
}

template <class Input>
struct Narrow {
  Input operator()(float value) const { return narrow<Input>(value); }
};

// Puts one row of x where `multiply` reads it, converted, and padded with zeros to `padded`.
template <class Input, class Convert = Narrow<Input>>
void arrange_row(Input* x, int rows, int row, const float* source, int64_t width, int64_t padded,
                 const Convert& convert = {}) {
  for (int64_t start = 0; start < padded; start += kChunk) {
    Input* target = x + start * rows + row * kChunk;
    const int64_t known = std::clamp<int64_t>(width - start, 0, kChunk);
    for (int64_t i = 0; i < known; i++) target[i] = convert(source[start + i]);
    std::fill(target + known, target + std::min<int64_t>(padded - start, kChunk), Input{});
  }
}
