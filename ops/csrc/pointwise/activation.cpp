#include "powers.h"
#include "registry.h"
#include "threads.h"

namespace {

// The usual approximation by tanh, which is 2 sigmoid(2 x) - 1.
Floats gelu(Floats x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

// x times the normal distribution's integral, to 2e-7. The polynomial is the logarithm of its tail.
ALWAYS_INLINE inline Floats exact_gelu(Floats x) {
  constexpr float kTail[] = {2.50333718e-05f, -0.000699159743f, 0.00785379474f, -0.0530703158f,
                             -0.459014054f,   -1.15112885f,     -0.999999547f};
  const Floats size = abs_of(x) < 6.f ? abs_of(x) : splat(6);
  return multiply_add(-size, exp2_negative(polynomial(size, kTail)), max_of(Floats{}, x));
}

Floats relu(Floats x) { return max_of(Floats{}, x); }

Floats hyperbolic_tangent(Floats x) {
  constexpr float kSeries[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1};
  return abs_of(x) < 0.2f ? x * polynomial(x * x, kSeries) : 2.f * sigmoid(2.f * x) - 1.f;
}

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

template <Floats Activation(Floats)>
void activate_rows(const Output& out, const Tensor& x) {
  if (!out.has_shape_of(x)) return activate_and_mul<Activation>(out, x);
  const int64_t width = x.width();
  const Rows inputs(x);
  float* results = out.dense<float>();
  parallel_rows(x.rows(), width, [&](int64_t row) {
    std::vector<float> spare;
    const float* values = inputs.read(row, spare);
    for (int64_t i = 0; i < width; i += kLanes) {
      fetch_ahead(values + i), fetch_ahead(results + row * width + i);
      store_some(results + row * width + i, Activation(load_some(values + i, width - i)),
                 width - i);
    }
  });
}

}  // namespace

// `kind` counts through FUNCTIONS in ops/encoding.py. If x is twice as wide as `out`, the result is
// that of its first half, times its second half.
void activation(const Output& out, const Tensor& x, int64_t kind) {
  constexpr decltype(&activate_rows<relu>) kKinds[] = {
      activate_rows<exact_gelu>, activate_rows<gelu>, activate_rows<relu>, activate_rows<silu>,
      activate_rows<hyperbolic_tangent>};
  require(kind >= 0 && kind < std::ssize(kKinds), "there is no such activation");
  kKinds[kind](out, x);
}
REGISTER_KERNEL(activation, Gil::kKeep, Fusion::kPerToken);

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
