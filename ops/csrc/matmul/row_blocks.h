// The input and output of a linear layer. The input's rows are laid out once, for use with every
// panel of the weight.
#pragma once
#include <unistd.h>

#include "matmul/product.h"
#include "tensor.h"
#include "threads.h"

constexpr int kMostBlockRows = 192;

// Splits `rows` into even blocks, each laid out as `multiply` wants.
template <class Input>
class RowBlocks {
 public:
  RowBlocks(int64_t rows, int64_t width, Scratch& scratch)
      : rows_(rows),
        width_(width),
        row_size_(round_up(width, kChunk)),
        height_(round_up(ceil_div(rows, ceil_div(rows, most_rows(row_size_))), kTileRows)),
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
    const int64_t fitting = cache_bytes * 5 / 8 / (row_size * sizeof(Input));
    return std::clamp<int64_t>(fitting / kTileRows * kTileRows, 48, kMostBlockRows);
  }

  int64_t rows_, width_, row_size_, height_;
  Input* data_;
};

// The result of a linear layer, which threads fill a block of rows and a panel at a time.
class Results {
 public:
  Results(const Output& out, const Tensor& bias)
      : values_(out.dense<float>()),
        biases_(bias.width() ? bias.dense<float>() : nullptr),
        outputs_(out.width()) {
    require(bias.has_shape({0}) || bias.has_shape({outputs_}), "linear: the bias is misshapen");
  }

  // compute(result, work, block, panel) has the arguments of `multiply`.
  void fill(const auto& blocks, const auto& compute) const {
    const uint32_t panels = ceil_div(outputs_, kPanel);  // 64-bit division is slow on older CPUs
    parallel_for(blocks.count() * panels, [&](uint32_t task) {
      const int64_t block = task / panels, panel = task % panels, first = panel * kPanel;
      const int columns = std::min<int64_t>(kPanel, outputs_ - first);
      alignas(64) float sums[kMostBlockRows][kPanel];
      const Grid work{sums[0], kPanel},
          result{values_ + blocks.first_row(block) * outputs_ + first, outputs_};
      // Where it can, the product writes the result itself, so that stores overlap with arithmetic.
      const bool is_plain = columns == kPanel && !biases_;
      compute(is_plain ? result : work, work, block, panel);
      if (is_plain) return;
      for (int row = 0; row < blocks.height(block); row++)
        for (int i = 0; i < columns; i += kLanes) {
          Floats values = load(sums[row] + i);
          if (biases_) values += load_some(biases_ + first + i, columns - i);
          store_some(result.at(row, i), values, columns - i);
        }
    });
  }

 private:
  float* values_;
  const float* biases_;
  int64_t outputs_;
};
