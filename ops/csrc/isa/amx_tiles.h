// The MatrixUnit of AMX. A tile is 16 rows of 64 bytes. Tiles 0 to 3 hold sums, 4 and 5 hold rows
// of x, and 6 and 7 hold the left and the right half of 16 lines.
#pragma once
#include <cstdint>

#define CORELM_MATRIX_UNIT

class MatrixUnit {
 public:
  static constexpr int kLeastRows = 8, kMostRows = 32;

  // Other libraries may configure this thread's tiles too, so each use starts afresh.
  MatrixUnit() { _tile_loadconfig(&kConfig); }
  ~MatrixUnit() { _tile_release(); }

  // dots = x, whose rows are `stride` apart, times `count` lines of four bytes for each of 32
  // columns. It computes whole tiles, so rows past `rows` get any values.
  void multiply(int32_t (*dots)[32], const int8_t* x, int64_t stride, int rows, const void* lines,
                int count) const {
    const auto* weights = static_cast<const uint8_t*>(lines);
    asm volatile(""
                 :
                 : "r"(x), "r"(lines)
                 : "memory");  // GCC's tile loads do not say what they read
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (; count > 0; count -= 16, x += 64, weights += 16 * kLineBytes) {
      _tile_loadd(6, weights, kLineBytes);
      _tile_loadd(7, weights + 64, kLineBytes);
      _tile_loadd(4, x, stride);
      _tile_dpbsud(0, 4, 6);
      _tile_dpbsud(1, 4, 7);
      if (rows <= 16) continue;
      _tile_loadd(5, x + 16 * stride, stride);
      _tile_dpbsud(2, 5, 6);
      _tile_dpbsud(3, 5, 7);
    }
    _tile_stored(0, dots[0], sizeof *dots);
    _tile_stored(1, dots[0] + 16, sizeof *dots);
    if (rows <= 16) return;
    _tile_stored(2, dots[16], sizeof *dots);
    _tile_stored(3, dots[16] + 16, sizeof *dots);
  }

 private:
  static constexpr int kLineBytes = 128;
  struct Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  alignas(64) static constexpr Config kConfig{
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};
