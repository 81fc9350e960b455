// How a product is cut up: its rows into blocks, and its inputs into parts.
#pragma once
#include <unistd.h>

#include "matmul/product.h"
#include "tensor.h"
#include "threads.h"

constexpr int kMostBlockRows = 192;
#ifdef CORELM_TILES
constexpr int kBlockRowStep = TileSums::kMostRows, kEighthsOfCache = 3;
#else
constexpr int kBlockRowStep = kTileRows, kEighthsOfCache = 5;
#endif

// Splits `rows` into even blocks, each laid out as `multiply` wants.
template <class Input>
class RowBlocks {
 public:
  RowBlocks(int64_t rows, int64_t width, Scratch& scratch)
      : rows_(rows),
        width_(width),
        row_size_(round_up(width, kChunk)),
        height_(round_up(ceil_div(rows, ceil_div(rows, most_rows(row_size_))), kBlockRowStep)),
        data_(reinterpret_cast<Input*>(scratch.floats(rows * row_size_))) {}

  int64_t count() const { return ceil_div(rows_, height_); }
  int64_t first_row(int64_t block) const { return block * height_; }
  int height(int64_t block) const { return std::min(height_, rows_ - first_row(block)); }
  Input* data(int64_t block) const { return data_ + first_row(block) * row_size_; }

  template <class Convert = Narrow<Input>>
  void set_row(int64_t row, const float* source, const Convert& convert = {}) const {
    const int64_t block = row / height_;
    arrange_row(data(block), height(block), row % height_, source, width_, round_up(width_, 8),
                convert);
  }

 private:
  // A block should stay in the L2 cache while the weights stream past. But each block reads all
  // the weights, and below 48 rows that costs more than the cache misses do.
  static int64_t most_rows(int64_t row_size) {
    static const int64_t cache_bytes = std::max(sysconf(_SC_LEVEL2_CACHE_SIZE), 512L << 10);
    const int64_t fitting = cache_bytes * kEighthsOfCache / 8 / (row_size * sizeof(Input));
    return std::clamp<int64_t>(fitting / kBlockRowStep * kBlockRowStep, 48, kMostBlockRows);
  }

  int64_t rows_, width_, row_size_, height_;
  Input* data_;
};

// The chunks of inputs from `first` to `end`.
struct ChunkRange {
  int64_t first, end;
  MatrixView start = {};  // what their sums start from

  // Where one of these chunks finds and leaves its sums.
  Sums sums(int64_t chunk, MatrixView work, MatrixView result) const {
    return {chunk > first ? work : start, chunk + 1 < end ? work : result};
  }
};

// A weight with few panels has its inputs cut into parts, so that even one row gives kLeastTasks
// tasks. Each part is summed by itself, and the parts are added in order. That adding would be felt
// beside a single chunk, so a part has at least two. The cuts depend only on the weight's shape.
// `input_parts` in ops/formats/rounding.py makes the same ones.
class InputParts {
 public:
  static constexpr int64_t kLeastTasks = 64;
  InputParts(int64_t outputs, int64_t inputs)
      : chunks_(ceil_div(inputs, kChunk)),
        count_(std::clamp<int64_t>(chunks_ / 2, 1,
                                   ceil_div(kLeastTasks, ceil_div(outputs, kPanel)))) {}

  uint32_t count() const { return count_; }
  // The first part's sums begin at `start`.
  ChunkRange range(uint32_t part, MatrixView start) const {
    if (count_ == 1) return {0, chunks_, start};
    return {chunks_ * part / count_, chunks_ * (part + 1) / count_, part ? MatrixView{} : start};
  }

  // total[rows][kPanel] = `start` plus the sum of compute(result, work, range) over all parts.
  void add_up(MatrixView total, int rows, const auto& compute, MatrixView start = {}) const {
    alignas(64) float sums[kMostBlockRows][kPanel];
    const MatrixView work{sums[0], kPanel};
    for (uint32_t part = 0; part < count_; part++) {
      compute(part ? work : total, work, range(part, start));
      if (part) add(total, work, rows);
    }
  }

  static void add(MatrixView total, MatrixView part, int rows) {
    for (int row = 0; row < rows; row++)
      UNROLLED_FOR (int i = 0; i < kPanel; i += kLanes)
        store(total.at(row, i), load(total.at(row, i)) + load(part.at(row, i)));
  }

 private:
  uint32_t chunks_, count_;  // 64-bit division is slow on older CPUs
};
