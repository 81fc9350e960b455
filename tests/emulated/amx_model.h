// The AMX level, with a scalar model of each tile instruction that it uses, from the pseudocode of
// Intel's manual. The vector instructions around them are the portable level's.
#pragma once
#include <bit>
#include <cassert>
#include <cstring>

#include "isa/portable.h"

#define CORELM_QUAD_DOT

// As vpdpbusd does it, without portable.h's limit on the size of a pair.
inline Ints dot_quads_in_32_bits(Bytes a, Bytes b, Ints sum) {
  for (int i = 0; i < 4 * kLanes; i++) sum[i / 4] += a[i] * int8_t(b[i]);
  return sum;
}
#define dot_quads dot_quads_in_32_bits

struct ModelTile {
  int rows, row_bytes;
  uint8_t data[16][64];
};
inline thread_local ModelTile model_tiles[8];

inline ModelTile& configured_tile(int number) {
  assert(model_tiles[number].rows > 0 && "the CPU would raise #UD");
  return model_tiles[number];
}

inline thread_local uint8_t model_config[64];

inline void _tile_storeconfig(void* config) { std::memcpy(config, model_config, 64); }

// Byte 0 is the palette, 1 the row to start from, 16 on the bytes in a row, and 48 on the rows.
inline void _tile_loadconfig(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  std::memcpy(model_config, config, 64);
  assert(bytes[0] == 1 && bytes[1] == 0);
  for (int i = 0; i < 64; i++)
    assert(bytes[i] == 0 || i == 0 || (i >= 16 && i < 32) || (i >= 48 && i < 56));
  for (int i = 0; i < 8; i++) {
    model_tiles[i] = {bytes[48 + i], bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, {}};
    assert(model_tiles[i].rows <= 16 && model_tiles[i].row_bytes <= 64);
  }
}

inline void _tile_zero(int number) { std::memset(configured_tile(number).data, 0, 16 * 64); }

inline void _tile_loadd(int number, const void* start, int64_t stride) {
  ModelTile& tile = configured_tile(number);
  for (int row = 0; row < tile.rows; row++)
    std::memcpy(tile.data[row], static_cast<const char*>(start) + row * stride, tile.row_bytes);
}

inline void _tile_stored(int number, void* start, int64_t stride) {
  const ModelTile& tile = configured_tile(number);
  for (int row = 0; row < tile.rows; row++)
    std::memcpy(static_cast<char*>(start) + row * stride, tile.data[row], tile.row_bytes);
}

inline void _tile_stream_loadd(int number, const void* start, int64_t stride) {
  _tile_loadd(number, start, stride);
}

// Calls add(sums of a row, that row of `first`, `second`) for each row.
template <class Sum>
void for_each_row(int sums, int first, int second, const auto& add) {
  ModelTile &c = configured_tile(sums), &a = configured_tile(first), &b = configured_tile(second);
  assert(sums != first && sums != second && first != second);
  assert(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
  for (int m = 0; m < c.rows; m++) {
    Sum row[16];
    std::memcpy(row, c.data[m], sizeof row);
    add(row, a.data[m], b);
    std::memcpy(c.data[m], row, sizeof row);
  }
}

template <class First, class Second>
void add_byte_products(int sums, int first, int second) {
  for_each_row<int32_t>(sums, first, second,
                        [](int32_t* row, const uint8_t* a, const ModelTile& b) {
                          for (int k = 0; k < b.rows; k++)
                            for (int n = 0; n < b.row_bytes; n++)
                              row[n / 4] += First(a[4 * k + n % 4]) * Second(b.data[k][n]);
                        });
}
constexpr auto _tile_dpbsud = add_byte_products<int8_t, uint8_t>;
constexpr auto _tile_dpbusd = add_byte_products<uint8_t, int8_t>;
constexpr auto _tile_dpbssd = add_byte_products<int8_t, int8_t>;

// Even and odd inputs are added up apart. The CPU also takes denormal numbers as zero.
inline void _tile_dpbf16ps(int sums, int first, int second) {
  const auto value = [](const uint8_t* bytes, int index) {
    return std::bit_cast<float>(uint32_t(bytes[2 * index] | bytes[2 * index + 1] << 8) << 16);
  };
  for_each_row<float>(sums, first, second, [&](float* row, const uint8_t* a, const ModelTile& b) {
    float halves[32] = {};
    for (int k = 0; k < b.rows; k++)
      for (int n = 0; n < b.row_bytes / 2; n++)
        halves[n] += value(a, 2 * k + n % 2) * value(b.data[k], n);
    for (int n = 0; n < b.row_bytes / 4; n++) row[n] += halves[2 * n] + halves[2 * n + 1];
  });
}

#include "isa/amx_tiles.h"
