#include "matmul/packed.h"
#include "matmul/row_blocks.h"
#include "registry.h"

// A bias of shape [0] means that there is none.
void linear(const Output& out, const Tensor& x, const Tensor& packed, const Tensor& bias) {
  const Packed& weight = Packed::of(packed);
  const Rows inputs(x);
  const int64_t rows = x.rows();
  require(x.width() == weight.inputs && out.rows() == rows && out.width() == weight.outputs,
          "linear: shapes do not agree");
  const Results results(out, bias, x.width());
  if (rows == 0) return;

  thread_local Scratch scratch;
  weight.with_format([&]<class Lines>() {
    using Input = typename Lines::Math::Input;
    const RowBlocks<Input> blocks(rows, weight.inputs, scratch);
    parallel_input_rows(rows, weight.inputs, [&](int64_t row) {
      std::vector<float> spare;
      blocks.set_row(row, inputs.read(row, spare));
    });
    results.fill(blocks,
                 [&](Grid result, Grid work, int64_t block, int64_t panel, ChunkRange range) {
                   weight.multiply_range<Lines>(result, work, blocks.data(block),
                                                blocks.height(block), panel, range);
                 });
  });
}
REGISTER_KERNEL(linear, Gil::kRelease, Fusion::kAfterPerToken);
