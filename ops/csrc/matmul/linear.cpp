// Linear on an unquantized weight.
#include "matmul/matrix.h"
#include "matmul/packed.h"
#include "registry.h"

namespace {

template <class Reader>
class PackedMatrix : public Matrix {
  using Input = typename Reader::Math::Input;

 public:
  explicit PackedMatrix(const Packed& weight)
      : Matrix(weight.outputs, weight.inputs, kChunk * sizeof(Input)), weight_(weight) {}

  void set_row(InputBlock x, int row, const float* source) const override {
    arrange_row(x.inputs<Input>(), x.rows, row, source, inputs, round_up(inputs, 32));
  }

  void multiply(MatrixView result, MatrixView work, InputBlock x, int64_t panel,
                ChunkRange range) const override {
    weight_.multiply_range<Reader>(result, work, x.inputs<Input>(), x.rows, panel, range);
  }

  WeightStreams streams() const override {
    const int64_t first = weight_.panel_offset(0), end = weight_.panel_offset(weight_.panels());
    return {reinterpret_cast<const uint8_t*>(&weight_) + first, Reader::kStreams, weight_.stride(),
            end - first};
  }

 private:
  const Packed& weight_;
};

}  // namespace

std::unique_ptr<Matrix> packed_matrix(const Tensor& packed) {
  const Packed& weight = Packed::of(packed);
  if (weight.is_bf16) return std::make_unique<PackedMatrix<CompactReader>>(weight);
  return std::make_unique<PackedMatrix<FloatReader>>(weight);
}

void linear(const Output& out, const Tensor& x, const Tensor& packed, const Tensor& bias) {
  apply_matrix(out, x, *packed_matrix(packed), bias);
}
REGISTER_KERNEL(linear, Gil::kRelease, Fusion::kAfterPerToken);
