#include "registry.h"
#include "threads.h"

namespace {

// The usual approximation by tanh, which is 2 sigmoid(2 x) - 1.
Floats gelu(Floats x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

template <Floats Activation(Floats)>
void activate_and_mul(const Output& out, const Tensor& x) {
  const int64_t width = out.width();
  require(x.rows() == out.rows() && x.width() == 2 * width, "an activation's shapes do not agree");
  const Rows inputs(x);
  float* results = out.dense<float>();
  parallel_rows(x.rows(), x.width(), [&](int64_t row) {
    std::vector<float> spare;
    const float* gate = inputs.read(row, spare);
    apply_gate<Activation>(results + row * width, gate + width, gate, width);
  });
}

}  // namespace

void silu_and_mul(const Output& out, const Tensor& x) { activate_and_mul<silu>(out, x); }
REGISTER_KERNEL(silu_and_mul, Gil::kKeep, Fusion::kPerToken);

void gelu_and_mul(const Output& out, const Tensor& x) { activate_and_mul<gelu>(out, x); }
REGISTER_KERNEL(gelu_and_mul, Gil::kKeep, Fusion::kPerToken);

void scale(const Output& out, const Tensor& x, float factor) {
  const int64_t width = x.width();
  require(out.has_shape_of(x), "scale: shapes do not agree");
  const Rows inputs(x);
  float* results = out.dense<float>();
  parallel_rows(x.rows(), width, [&](int64_t row) {
    std::vector<float> spare;
    const float* values = inputs.read(row, spare);
    for (int64_t i = 0; i < width; i++) results[row * width + i] = values[i] * factor;
  });
}
REGISTER_KERNEL(scale, Gil::kKeep, Fusion::kPerToken);

void sigmoid_and_mul(const Output& out, const Tensor& x, const Tensor& gate) {
  const int64_t width = x.width();
  require(out.has_shape_of(x) && gate.has_shape_of(x), "sigmoid_and_mul: shapes do not agree");
  const Rows inputs(x), gates(gate);
  float* results = out.dense<float>();
  parallel_rows(x.rows(), 2 * width, [&](int64_t row) {
    std::vector<float> spare_x, spare_gate;
    apply_gate<sigmoid>(results + row * width, inputs.read(row, spare_x),
                        gates.read(row, spare_gate), width);
  });
}
REGISTER_KERNEL(sigmoid_and_mul, Gil::kKeep, Fusion::kPerToken);
