// AMX's tiles, each of up to 16 rows of 64 bytes. Tiles 0 to 3 hold sums, 4 and 5 hold rows of x,
// and 6 and 7 hold the left and the right half of 16 slices.
#pragma once
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#define CORELM_TILES
#define CORELM_MATRIX_UNIT

struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {};
};

// A config for each number of rows, so that tiles never read or write past the last row.
constexpr auto kTileConfigs = [] {
  std::array<TileConfig, 32> configs;
  for (int rows = 1; rows <= 32; rows++) {
    const int upper = std::min(rows, 16), lower = std::max(rows - 16, 1);
    const int heights[] = {upper, upper, lower, lower, upper, lower, 16, 16};
    std::copy_n(heights, 8, configs[rows - 1].rows);
  }
  return configs;
}();

// The sums of up to 32 rows and 32 columns. A thread has one set at a time. Strides are in bytes.
class TileSums {
 public:
  static constexpr int kMostRows = 32, kSlices = 16, kSliceBytes = 128;

  void set_rows(int rows) {
    if (rows != rows_) configure(rows_ = rows);
  }

  void clear() const {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  void load(const void* source, int64_t stride) const {
    const auto* bytes = static_cast<const uint8_t*>(source);
    expose(source);
    _tile_loadd(0, bytes, stride);
    _tile_loadd(1, bytes + 64, stride);
    if (rows_ <= 16) return;
    _tile_loadd(2, bytes + 16 * stride, stride);
    _tile_loadd(3, bytes + 16 * stride + 64, stride);
  }

  void store(void* target, int64_t stride) const {
    auto* bytes = static_cast<uint8_t*>(target);
    _tile_stored(0, bytes, stride);
    _tile_stored(1, bytes + 64, stride);
    if (rows_ <= 16) return;
    _tile_stored(2, bytes + 16 * stride, stride);
    _tile_stored(3, bytes + 16 * stride + 64, stride);
  }

// Adds 64 bytes of each row of x, times kSlices slices. A tile's number must be a literal.
#define DEFINE_PRODUCT(name, upper, lower)                                       \
  void name(const void* x, int64_t stride, const void* slices) const {           \
    expose(x), expose(slices);                                                   \
    _tile_loadd(6, slices, kSliceBytes);                                         \
    _tile_stream_loadd(4, x, stride);                                            \
    upper(0, 4, 6);                                                              \
    _tile_loadd(7, static_cast<const uint8_t*>(slices) + 64, kSliceBytes);       \
    upper(1, 4, 7);                                                              \
    if (rows_ <= 16) return;                                                     \
    _tile_stream_loadd(5, static_cast<const uint8_t*>(x) + 16 * stride, stride); \
    lower(2, 5, 6);                                                              \
    lower(3, 5, 7);                                                              \
  }
  DEFINE_PRODUCT(add_bf16, _tile_dpbf16ps, _tile_dpbf16ps)
  DEFINE_PRODUCT(add_bytes, _tile_dpbsud, _tile_dpbsud)  // signed x, and unsigned slices
  // Signed slices. x has the low bytes of 16 rows of int16, and then their high bytes.
  DEFINE_PRODUCT(add_split_int16, _tile_dpbusd, _tile_dpbssd)
#undef DEFINE_PRODUCT

 private:
  // GCC's tile instructions do not say which memory they use.
  static void expose(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

  // Other libraries may configure this thread's tiles too. Checking is far quicker than setting.
  static void configure(int rows) {
    TileConfig current;
    _tile_storeconfig(&current);
    expose(&current);
    if (std::memcmp(&current, &kTileConfigs[rows - 1], sizeof current))
      _tile_loadconfig(&kTileConfigs[rows - 1]);
  }

  int rows_ = 0;
};

class MatrixUnit {
 public:
  static constexpr int kLeastRows = 8, kMostRows = TileSums::kMostRows;

  // dots = x, whose rows are `stride` apart, times `count` slices of four bytes for each of 32
  // columns. Rows past `rows` may get any values. It may call `interleave` a few times, to give the
  // vector unit work.
  __attribute__((always_inline)) void multiply(int32_t (*dots)[32], const int8_t* x, int64_t stride,
                                               int rows, const void* slices, int count,
                                               const auto& interleave) {
    sums_.set_rows(rows);
    sums_.clear();
    for (int slice = 0; slice < count; slice += TileSums::kSlices) {
      sums_.add_bytes(x + 4 * slice, stride,
                      static_cast<const uint8_t*>(slices) + slice * TileSums::kSliceBytes);
      interleave();
    }
    sums_.store(dots, sizeof *dots);
  }

 private:
  TileSums sums_;
};
