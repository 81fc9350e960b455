// Linear on a quantized weight. Each chunk of a row of x is quantized to int8 with its own scale,
// so a row's bits do not depend on the other rows.
#include <numeric>

#include "matmul/matrix.h"
#include "quantized/matrix_unit.h"
#include "quantized/quantized.h"
#include "quantized/scaled_sums.h"
#include "registry.h"

#ifdef CORELM_QUAD_DOT
constexpr bool kMultipliesNibbles = false;
#else
#include "quantized/nibbles.h"
constexpr bool kMultipliesNibbles = true;
#endif

namespace {

ALWAYS_INLINE inline void multiply_bytes(const ScaledSums& sums, const int8_t* x, int rows,
                                         auto& slices, int count) {
#ifdef CORELM_MATRIX_UNIT
  if (rows >= MatrixUnit::kLeastRows) {
    DecodedChunk decoded;
    Bytes* next = decoded[0];
    slices.each(count, [&](const ByteSlice& slice) ALWAYS_INLINE {
      UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) *next++ = Bytes(slice.operand(0, v));
    });
    Floats scales[kPanelVectors];
    std::memcpy(scales, sums.scales, sizeof scales);
    const auto finish = [scales, terms = sums.terms, sums = sums.sums](int row,
                                                                       const int32_t* dots) {
      const ChunkTerms own = terms[row];
      UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) {
        const Floats whole = to_floats(load<Ints>(dots + v * kLanes) + own.offset);
        sums.save(row, v * kLanes,
                  multiply_add(whole, scales[v] * own.step, sums.first(row, v * kLanes)));
      }
    };
    return multiply_on_matrix_unit(x, rows, decoded, count, slices.upcoming(),
                                   count * slices.kStreamBytes, finish);
  }
#endif
  if constexpr (kMultipliesNibbles && std::is_same_v<decltype(slices), Int4Reader&>)
    multiply_nibbles(sums, x, rows, slices, count);
  else
    multiply_chunk(sums, x, rows, slices, count);
}

class IntegerMatrix : public Matrix {
 public:
  IntegerMatrix(int64_t outputs, const Quantized& weight)
      : Matrix(outputs, weight.inputs, kChunk + sizeof(ChunkTerms)), weight_(weight) {}

  void set_row(InputBlock x, int row, const float* source) const override {
    thread_local Scratch scratch;
    float* values;
    Step* steps;
    scratch.divide(Slice(values, weight_.padded), Slice(steps, weight_.chunks));
    fill_rotated(values, source, weight_.balance, inputs);
    // All steps are found first, so that their divisions overlap.
    for (int64_t chunk = 0; chunk < weight_.chunks; chunk++)
      steps[chunk] = step_for<true>(values + chunk * kChunk, weight_.chunk_size(chunk), 127);
    for (int64_t chunk = 0; chunk < weight_.chunks; chunk++, values += kChunk) {
      const int size = weight_.chunk_size(chunk);
      const Step step = steps[chunk];
      int8_t* whole = x.inputs<int8_t>(chunk) + row * kChunk;
      Floats sums[2] = {};
      for (int i = 0; i < size; i += 2 * kLanes)
        UNROLLED_FOR (int v = 0; v < 2; v++) {
          const Floats scaled = load(values + i + v * kLanes) * step.inverse;
          sums[v] += rounded(scaled), store_whole(whole + i + v * kLanes, scaled);
        }
      ChunkTerms& own = terms(x, chunk)[row];
      own.step = step.size;
      own.offset = kSignedBytes ? 0 : int32_t(-128 * sum_lanes(sums[0] + sums[1]));
      if (kMultipliesNibbles && weight_.groups)
        for (int i = 0; i < size; i += kGroup)
          own.group_sums[i / kGroup] = std::accumulate(whole + i, whole + i + kGroup, 0);
    }
  }

  void multiply(MatrixView result, MatrixView work, InputBlock x, int64_t panel,
                ChunkRange range) const override {
    const auto run = [&](auto slices) {
      slices.streams.next += range.first * kChunk / 4 * slices.kStreamBytes;
      for (int64_t chunk = range.first; chunk < range.end; chunk++) {
        const ScaledSums sums{range.sums(chunk, work, result), terms(x, chunk),
                              weight_.scales_of(panel, chunk)};
        prefetch<kUnitBytes>(sums.scales + kPanel);
        multiply_bytes(sums, x.inputs<int8_t>(chunk), x.rows, slices,
                       weight_.chunk_size(chunk) / 4);
      }
    };
    const Streams<Int8Reader::kStreams> streams{weight_.codes_of(panel), weight_.stride};
    if (weight_.groups)
      run(Int4Reader{streams,
                     weight_.groups_of(panel) + range.first * kChunk / kRotation * kUnitBytes});
    else
      run(Int8Reader{streams});
  }

  WeightStreams streams() const override {
    return {weight_.codes, Int8Reader::kStreams, weight_.stride,
            weight_.panels * weight_.panel_bytes};
  }

 private:
  ChunkTerms* terms(InputBlock x, int64_t chunk) const {
    return x.terms<ChunkTerms>(weight_.chunks) + chunk * x.rows;
  }

  const Quantized weight_;
};

}  // namespace

std::unique_ptr<Matrix> integer_matrix(int64_t outputs, const Tensor& codes, const Tensor& groups,
                                       const Tensor& scales, const Tensor& balance) {
  return std::make_unique<IntegerMatrix>(outputs,
                                         Quantized(codes, groups, scales, balance, outputs));
}

void integer_linear(const Output& out, const Tensor& x, const Tensor& codes, const Tensor& groups,
                    const Tensor& scales, const Tensor& balance, const Tensor& bias) {
  apply_matrix(out, x, *integer_matrix(out.width(), codes, groups, scales, balance), bias);
}
REGISTER_KERNEL(integer_linear, Gil::kRelease, Fusion::kAfterPerToken);
