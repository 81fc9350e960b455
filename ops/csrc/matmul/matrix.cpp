#include "matmul/matrix.h"

#include <atomic>

namespace {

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
      alignas(64) float sums[kMostBlockRows][kPanel], bias[kPanel];
      // Where it can, the product writes the result itself, so that stores overlap with arithmetic.
      const bool is_whole = (panel + 1) * kPanel <= outputs_;
      const MatrixView result = result_at(blocks.first_row(block), panel);
      const MatrixView total = is_whole ? result : MatrixView{sums[0], kPanel};
      parts_.add_up(
          total, blocks.height(block),
          [&](MatrixView target, MatrixView work, ChunkRange range) {
            compute(target, work, block, panel, range);
          },
          start_of(panel, bias));
      if (!is_whole) finish(result, total, blocks.height(block), panel);
    });
  }

 private:
  // Each part is a task, and the thread that finishes a panel's last part adds them up.
  void fill_by_parts(const auto& blocks, const auto& compute) const {
    const uint32_t tiles = blocks.count() * panels_, parts = parts_.count();
    const int64_t size = blocks.height(0) * kPanel;
    thread_local Scratch scratch;
    float* const partials = scratch.floats(tiles * parts * size);
    std::vector<std::atomic<uint32_t>> ended(tiles);
    parallel_for(tiles * parts, [&](uint32_t task) {
      const uint32_t tile = task / parts, block = tile / panels_, panel = tile % panels_;
      const auto partial = [&](int part) {
        return MatrixView{partials + (tile * parts + part) * size, kPanel};
      };
      alignas(64) float bias[kPanel];
      const ChunkRange range = parts_.range(task % parts, start_of(panel, bias));
      compute(partial(task % parts), partial(task % parts), block, panel, range);
      if (ended[tile].fetch_add(1, std::memory_order_acq_rel) + 1 < parts) return;
      for (uint32_t part = 1; part < parts; part++)
        InputParts::add(partial(0), partial(part), blocks.height(block));
      finish(result_at(blocks.first_row(block), panel), partial(0), blocks.height(block), panel);
    });
  }

  MatrixView result_at(int64_t row, int64_t panel) const {
    return {values_ + row * outputs_ + panel * kPanel, outputs_};
  }

  // The same for every row: the panel's biases, or zeros. A last panel's are padded in `row`.
  MatrixView start_of(int64_t panel, float (&row)[kPanel]) const {
    if (!biases_) return {};
    if ((panel + 1) * kPanel <= outputs_) return {const_cast<float*>(biases_) + panel * kPanel, 0};
    for (int64_t i = 0, at = panel * kPanel; i < kPanel; i++, at++)
      row[i] = at < outputs_ ? biases_[at] : 0;
    return {row, 0};
  }

  void finish(MatrixView result, MatrixView sums, int rows, int64_t panel) const {
    const int columns = std::min<int64_t>(kPanel, outputs_ - panel * kPanel);
    for (int row = 0; row < rows; row++)
      for (int i = 0; i < columns; i += kLanes)
        store_some(result.at(row, i), load(sums.at(row, i)), columns - i);
  }

  float* values_;
  const float* biases_;
  int64_t outputs_;
  uint32_t panels_;
  InputParts parts_;
};

}  // namespace

void apply_matrix(const Output& out, const Tensor& x, const Matrix& matrix, const Tensor& bias) {
  const Rows source(x);
  const int64_t rows = x.rows();
  require(x.width() == matrix.inputs && out.rows() == rows && out.width() == matrix.outputs,
          "linear: shapes do not agree");
  const Results results(out, bias, x.width());
  if (rows == 0) return;
  NextWeight::last_used = matrix.streams();

  thread_local Scratch scratch;
  const RowBlocks<uint8_t> blocks(rows, matrix.row_bytes, scratch);
  const auto input = [&](int64_t block) {
    return InputBlock{blocks.data(block), blocks.height(block)};
  };
  parallel_input_rows(rows, matrix.inputs, [&](int64_t row) {
    std::vector<float> spare;
    const int64_t block = row / blocks.height(0);
    matrix.set_row(input(block), row - blocks.first_row(block), source.read(row, spare));
  });
  results.fill(
      blocks, [&](MatrixView result, MatrixView work, int64_t block, int64_t panel,
                  ChunkRange range) { matrix.multiply(result, work, input(block), panel, range); });
}
