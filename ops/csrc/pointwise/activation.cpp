#include "registry.h"
#include "threads.h"

void silu_and_mul(const Output& out, const Tensor& x) {
  const int64_t width = out.width();
  require(x.rows() == out.rows() && x.width() == 2 * width, "silu_and_mul: shapes do not agree");
  const Rows inputs(x);
  float* results = out.dense<float>();
  parallel_rows(x.rows(), x.width(), [&](int64_t row) {
    std::vector<float> spare;
    const float* gate = inputs.read(row, spare);
    apply_gate<silu>(results + row * width, gate + width, gate, width);
  });
}
REGISTER_KERNEL(silu_and_mul, Gil::kKeep, Fusion::kPerToken);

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
