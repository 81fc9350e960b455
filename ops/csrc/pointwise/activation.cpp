#include <functional>

#include "powers.h"
#include "registry.h"
#include "threads.h"

namespace {

// x times the normal distribution's integral, to 2e-7. The polynomial is the logarithm of its tail.
ALWAYS_INLINE inline Wide exact_gelu(const Wide& x) {
  constexpr float kTail[] = {2.50333718e-05f, 0.000699159743f, 0.00785379474f, 0.0530703158f,
                             -0.459014054f,   1.15112885f,     -0.999999547f};
  const Wide below = stage([](Floats x) { return max_of(-abs_of(x), splat(-6)); }, x);
  return fused(below, exp2_negative(polynomial(below, kTail)), stage(max_of, 0.f, x));
}

Wide relu(const Wide& x) { return stage(max_of, 0.f, x); }

template <class Vector>
Vector hyperbolic_tangent(const Vector& x) {
  constexpr float kSeries[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1};
  return stage([](Floats x, Floats near, Floats far) { return abs_of(x) < 0.2f ? near : far; }, x,
               x * polynomial(x * x, kSeries), 2.f * sigmoid(2.f * x) - 1.f);
}

template <Wide Activation(const Wide&)>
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

template <Wide Activation(const Wide&)>
void activate_rows(const Output& out, const Tensor& x) {
  if (!out.has_shape_of(x)) return activate_and_mul<Activation>(out, x);
  const int64_t width = x.width();
  const Rows inputs(x);
  float* results = out.dense<float>();
  parallel_rows(x.rows(), width, [&](int64_t row) {
    std::vector<float> spare;
    const auto activate = [](const Wide& x) ALWAYS_INLINE { return Activation(x); };
    map_wide(results + row * width, width, activate, inputs.read(row, spare));
  });
}

// combine(out, x, y, width) on each row.
void combine_rows(const Output& out, const Tensor& x, const Tensor& y, const auto& combine) {
  const int64_t width = x.width();
  require(out.has_shape_of(x) && y.has_shape_of(x), "two factors' shapes do not agree");
  const Rows firsts(x), seconds(y);
  float* results = out.dense<float>();
  parallel_rows(x.rows(), 2 * width, [&](int64_t row) {
    std::vector<float> spare_x, spare_y;
    combine(results + row * width, firsts.read(row, spare_x), seconds.read(row, spare_y), width);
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
  combine_rows(out, x, gate, apply_gate<sigmoid>);
}
REGISTER_KERNEL(sigmoid_and_mul, Gil::kKeep, Fusion::kPerToken);

void multiply(const Output& out, const Tensor& x, const Tensor& y) {
  combine_rows(out, x, y, [](auto... row) { map_pairs(row..., std::multiplies{}); });
}
REGISTER_KERNEL(multiply, Gil::kKeep, Fusion::kPerToken);

// x + y * factor
void add_scaled(const Output& out, const Tensor& x, const Tensor& y, float factor) {
  combine_rows(out, x, y, [=](auto... row) {
    map_pairs(row..., [=](auto a, auto b) { return a + b * factor; });
  });
}
REGISTER_KERNEL(add_scaled, Gil::kKeep, Fusion::kPerToken);

// gelu(gate) * inputs[:, index]
void per_layer_gate(const Output& out, const Tensor& gate, const Tensor& inputs,
                    const Tensor& index) {
  require(inputs.rank == 3 && inputs.holds<float>() && index.has_shape({1}),
          "per_layer_gate: expected [tokens, layers, width] and one index");
  Tensor own = inputs;
  own.address =
      static_cast<float*>(own.address) + *checked_ids(index, own.shape[1]) * own.strides[1];
  own.rank = 2, own.shape[1] = own.shape[2], own.strides[1] = own.strides[2];
  combine_rows(out, own, gate, apply_gate<gelu>);
}
REGISTER_KERNEL(per_layer_gate, Gil::kKeep, Fusion::kPerToken);

// cap * tanh(x / cap). What is not finite stays, so that it is noticed. A row is a whole
// vocabulary, so threads share it.
void soft_cap(const Output& out, const Tensor& x, float cap) {
  constexpr int64_t kTile = 8192;
  require(out.has_shape_of(x), "soft_cap: shapes do not agree");
  const int64_t width = x.width(), tiles = ceil_div(width, kTile);
  const Rows inputs(x);
  float* results = out.dense<float>();
  parallel_for(x.rows() * tiles, [&](int64_t task) {
    std::vector<float> spare;
    const int64_t row = task / tiles, first = task % tiles * kTile;
    const float* values = inputs.read(row, spare);
    for (int64_t i = first; i < std::min(width, first + kTile); i += kLanes) {
      const Floats some = load_some(values + i, width - i);
      const Floats capped = cap * hyperbolic_tangent(some * (1 / cap));
      store_some(results + row * width + i, some - some == 0.f ? capped : some, width - i);
    }
  });
}
REGISTER_KERNEL(soft_cap, Gil::kKeep);
