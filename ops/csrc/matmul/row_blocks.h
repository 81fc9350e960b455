// The input and output of a linear layer. The input's rows are laid out once, for use with every
// panel of the weight.
#pragma once
#include <unistd.h>

#include <atomic>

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

// The chunks of inputs from `first` to `end`.
struct ChunkRange {
  int64_t first, end;

  // Where one of these chunks finds and leaves its sums.
  Sums sums(int64_t chunk, Grid work, Grid result) const {
    return {chunk > first ? work : Grid{}, chunk + 1 < end ? work : result};
  }
};

// A weight with few panels has its inputs cut into parts, so that even one row gives kLeastTasks
// tasks. Each part is summed by itself, and the parts are added in order. The cuts depend only on
// the weight's shape. `input_parts` in ops/formats/rounding.py makes the same ones.
class InputParts {
 public:
  static constexpr int64_t kLeastTasks = 64;
  InputParts(int64_t outputs, int64_t inputs)
      : chunks_(ceil_div(inputs, kChunk)),
        count_(std::min<int64_t>(chunks_, ceil_div(kLeastTasks, ceil_div(outputs, kPanel)))) {}

  uint32_t count() const { return count_; }
  ChunkRange operator[](uint32_t part) const {
    if (count_ == 1) return {0, chunks_};
    return {chunks_ * part / count_, chunks_ * (part + 1) / count_};
  }

  // total[rows][kPanel] = the sum of compute(result, work, range) over all parts.
  void add_up(Grid total, int rows, const auto& compute) const {
    alignas(64) float sums[kMostBlockRows][kPanel];
    const Grid work{sums[0], kPanel};
    for (uint32_t part = 0; part < count_; part++) {
      compute(part ? work : total, work, (*this)[part]);
      if (part) add(total, work, rows);
    }
  }

  static void add(Grid total, Grid part, int rows) {
    for (int row = 0; row < rows; row++)
      UNROLLED_FOR (int i = 0; i < kPanel; i += kLanes)
        store(total.at(row, i), load(total.at(row, i)) + load(part.at(row, i)));
  }

 private:
  uint32_t chunks_, count_;  // 64-bit division is slow on older CPUs
};

// The result of a linear layer, which threads fill a block of rows and a panel at a time.
class Results {
 public:
  Results(const Output& out, const Tensor& bias, int64_t inputs)
      : values_(out.dense<float>()),
        biases_(bias.width() ? bias.dense<float>() : nullptr),
        outputs_(out.width()),
        panels_(ceil_div(outputs_, kPanel)),
        parts_(outputs_, inputs) {
    require(bias.has_shape({0}) || bias.has_shape({outputs_}), "linear: the bias is misshapen");
  }

  // compute(result, work, block, panel, range) sums over a range of chunks, as `multiply` does.
  void fill(const auto& blocks, const auto& compute) const {
    if (parts_.count() > 1 && blocks.count() * panels_ < 4 * omp_get_max_threads())
      return fill_by_parts(blocks, compute);
    parallel_for(blocks.count() * panels_, [&](uint32_t task) {
      const int64_t block = task / panels_, panel = task % panels_;
      alignas(64) float sums[kMostBlockRows][kPanel];
      // Where it can, the product writes the result itself, so that stores overlap with arithmetic.
      const bool is_plain = (panel + 1) * kPanel <= outputs_ && !biases_;
      const Grid result = result_at(blocks.first_row(block), panel), spare{sums[0], kPanel};
      parts_.add_up(is_plain ? result : spare, blocks.height(block),
                    [&](Grid target, Grid work, ChunkRange range) {
                      compute(target, work, block, panel, range);
                    });
      if (!is_plain) finish(result, spare, blocks.height(block), panel);
    });
  }

 private:
  // Each part is a task, and the thread that ends a panel's last one adds them up.
  void fill_by_parts(const auto& blocks, const auto& compute) const {
    const uint32_t tiles = blocks.count() * panels_, parts = parts_.count();
    const int64_t size = blocks.height(0) * kPanel;
    thread_local Scratch scratch;
    float* const partials = scratch.floats(tiles * parts * size);
    std::vector<std::atomic<uint32_t>> ended(tiles);
    parallel_for(tiles * parts, [&](uint32_t task) {
      const uint32_t tile = task / parts, block = tile / panels_, panel = tile % panels_;
      const auto partial = [&](int part) {
        return Grid{partials + (tile * parts + part) * size, kPanel};
      };
      compute(partial(task % parts), partial(task % parts), block, panel, parts_[task % parts]);
      if (ended[tile].fetch_add(1, std::memory_order_acq_rel) + 1 < parts) return;
      for (uint32_t part = 1; part < parts; part++)
        InputParts::add(partial(0), partial(part), blocks.height(block));
      finish(result_at(blocks.first_row(block), panel), partial(0), blocks.height(block), panel);
    });
  }

  Grid result_at(int64_t row, int64_t panel) const {
    return {values_ + row * outputs_ + panel * kPanel, outputs_};
  }

  void finish(Grid result, Grid sums, int rows, int64_t panel) const {
    const int columns = std::min<int64_t>(kPanel, outputs_ - panel * kPanel);
    for (int row = 0; row < rows; row++)
      for (int i = 0; i < columns; i += kLanes) {
        Floats values = load(sums.at(row, i));
        if (biases_) values += load_some(biases_ + panel * kPanel + i, columns - i);
        store_some(result.at(row, i), values, columns - i);
      }
  }

  float* values_;
  const float* biases_;
  int64_t outputs_;
  uint32_t panels_;
  InputParts parts_;
};
