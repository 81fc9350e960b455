// The AMX level, with a scalar model of each tile instruction that it uses, from the pseudocode of
// Intel's manual. The vector instructions around them are the portable level's.
#pragma once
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

inline void _tile_release() { std::memset(model_tiles, 0, sizeof model_tiles); }

// Byte 0 is the palette, 1 the row to start from, 16 on the bytes in a row, and 48 on the rows.
inline void _tile_loadconfig(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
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

// Signed bytes of `first` times unsigned bytes of `second`.
inline void _tile_dpbsud(int sums, int first, int second) {
  ModelTile &c = configured_tile(sums), &a = configured_tile(first), &b = configured_tile(second);
  assert(sums != first && sums != second && first != second);
  assert(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
  for (int m = 0; m < c.rows; m++) {
    int32_t row[16];
    std::memcpy(row, c.data[m], sizeof row);
    for (int k = 0; k < b.rows; k++)
      for (int n = 0; n < c.row_bytes; n++)
        row[n / 4] += int8_t(a.data[m][4 * k + n % 4]) * b.data[k][n];
    std::memcpy(c.data[m], row, sizeof row);
  }
}

#include "isa/amx_tiles.h"
