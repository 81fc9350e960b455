// Linear on a quantized weight. Each chunk of a row of x is quantized to int8 with its own scale,
// so a row's bits do not depend on the other rows.
#include "matmul/row_blocks.h"
#include "quantized/matrix_unit.h"
#include "quantized/quantized.h"
#include "registry.h"

namespace {

struct ChunkTerms {
  float step;
  int32_t offset;  // cancels the zero point of 128 in the weight's bytes
};

void quantize_row(const RowBlocks<int8_t>& blocks, int64_t row, ChunkTerms* terms, int64_t rows,
                  const float* x, const Quantized& weight) {
  thread_local Scratch scratch;
  float* steps = scratch.floats(weight.padded);
  fill_rotated(steps, weight.inputs, [&](int64_t i) { return x[i] * weight.balance[i]; });
  for (int64_t chunk = 0; chunk < weight.chunks; chunk++) {
    float* own = steps + chunk * kChunk;
    const float step = to_steps<true>(own, weight.chunk_size(chunk), 127);
    Floats sum{};
    for (int i = 0; i < weight.chunk_size(chunk); i += kLanes) sum += load(own + i);
    terms[chunk * rows + row] = {step, kSignedBytes ? 0 : int32_t(-128 * sum_lanes(sum))};
  }
  blocks.set_row(row, steps);
}

// Scales one chunk's integer dot products, and adds them to the sums of the chunks before.
struct ScaledSums {
  Sums sums;
  const ChunkTerms* terms;  // [row]
  const float* scales;      // [column]
  Floats first(int row, int) const { return Floats(terms[row].offset - Ints{}); }
  void save(int row, int column, Floats dots) const {
    sums.save(row, column,
              multiply_add(to_floats(Ints(dots)), load(scales + column) * terms[row].step,
                           sums.first(row, column)));
  }
};

ALWAYS_INLINE inline void multiply_bytes(const ScaledSums& sums, const int8_t* x, int rows,
                                         auto& lines, int count) {
#ifdef CORELM_MATRIX_UNIT
  if (rows >= MatrixUnit::kLeastRows) {
    DecodedChunk decoded;
    Bytes* next = decoded[0];
    lines.each(count, [&](const ByteLine& line) ALWAYS_INLINE {
      UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) *next++ = Bytes(line.operand(0, v));
    });
    return multiply_on_matrix_unit(x, rows, decoded, count, [&](int row, int column, Ints dots) {
      sums.save(row, column, Floats(dots + sums.terms[row].offset));
    });
  }
#endif
  multiply_chunk(sums, x, rows, lines, count);
}

}  // namespace

// quantized.h describes codes, groups, scales and balance. A bias of shape [0] means none.
void integer_linear(const Output& out, const Tensor& x, const Tensor& codes, const Tensor& groups,
                    const Tensor& scales, const Tensor& balance, const Tensor& bias) {
  const Quantized weight(codes, groups, scales, balance, out.width());
  const Rows inputs(x);
  const int64_t rows = x.rows();
  require(x.width() == weight.inputs && out.rows() == rows, "linear: shapes do not agree");
  const Results results(out, bias, x.width());
  if (rows == 0) return;

  thread_local Scratch scratch;
  const RowBlocks<int8_t> blocks(rows, weight.padded, scratch);
  std::vector<ChunkTerms> terms(weight.chunks * rows);
  parallel_input_rows(rows, weight.inputs, [&](int64_t row) {
    std::vector<float> spare;
    quantize_row(blocks, row, terms.data(), rows, inputs.read(row, spare), weight);
  });
  results.fill(blocks, [&](Grid result, Grid work, int64_t block, int64_t panel, ChunkRange range) {
    const auto run = [&](auto lines) {
      const int height = blocks.height(block);
      lines.streams.next += range.first * kChunk / 4 * lines.kStreamBytes;
      for (int64_t chunk = range.first; chunk < range.end; chunk++) {
        const ScaledSums sums{range.sums(chunk, work, result),
                              &terms[chunk * rows + blocks.first_row(block)],
                              weight.scales_of(panel, chunk)};
        prefetch<kUnitBytes>(sums.scales + kPanel);
        multiply_bytes(sums, blocks.data(block) + chunk * height * kChunk, height, lines,
                       weight.chunk_size(chunk) / 4);
      }
    };
    const Streams<Int8Lines::kStreams> streams{weight.codes_of(panel), weight.stride};
    if (weight.groups)
      run(Int4Lines{streams,
                    weight.groups_of(panel) + range.first * kChunk / kRotation * kUnitBytes});
    else
      run(Int8Lines{streams});
  });
}
REGISTER_KERNEL(integer_linear, Gil::kRelease, Fusion::kAfterPerToken);
