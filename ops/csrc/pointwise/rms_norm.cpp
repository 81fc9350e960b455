#include <functional>

#include "powers.h"
#include "registry.h"
#include "threads.h"

namespace {

void normalize(float* out, const float* x, const float* weight, int64_t width, float eps) {
  const float scale = 1 / std::sqrt(sum_of_squares(x, width) / width + eps);
  map_pairs(out, x, weight, width, [=](auto value, auto gain) { return value * scale * gain; });
}

}  // namespace

void rms_norm(const Output& out, const Tensor& x, const Tensor& weight, float eps) {
  const int64_t width = x.width();
  require(out.has_shape_of(x) && weight.has_shape({width}), "rms_norm: shapes do not agree");
  const Rows inputs(x);
  float* results = out.dense<float>();
  const float* weights = weight.dense<float>();
  parallel_rows(x.rows(), width, [&](int64_t row) {
    std::vector<float> spare;
    normalize(results + row * width, inputs.read(row, spare), weights, width, eps);
  });
}
REGISTER_KERNEL(rms_norm, Gil::kKeep, Fusion::kPerToken);

void add_rms_norm(const Output& out, const Output& sum, const Tensor& x, const Tensor& residual,
                  const Tensor& weight, float eps) {
  const int64_t width = x.width();
  require(out.has_shape_of(x) && sum.has_shape_of(x) && residual.has_shape_of(x) &&
              weight.has_shape({width}),
          "rms_norm: shapes do not agree");
  const Rows inputs(x), residuals(residual);
  float *results = out.dense<float>(), *sums = sum.dense<float>();
  const float* weights = weight.dense<float>();
  parallel_rows(x.rows(), width, [&](int64_t row) {
    std::vector<float> spare_a, spare_b;
    const float *a = inputs.read(row, spare_a), *b = residuals.read(row, spare_b);
    float* total = sums + row * width;
    map_pairs(total, a, b, width, std::plus{});
    normalize(results + row * width, total, weights, width, eps);
  });
}
REGISTER_KERNEL(add_rms_norm, Gil::kKeep, Fusion::kPerToken);

// A gate of shape [0] means that there is none.
void rms_norm_gated(const Output& out, const Tensor& x, const Tensor& gate, const Tensor& weight,
                    float eps, int64_t group_size, bool norm_before_gate) {
  const int64_t width = x.width();
  const bool is_gated = !gate.has_shape({0});
  require(out.has_shape_of(x) && (!is_gated || gate.has_shape_of(x)) && weight.has_shape({width}) &&
              group_size > 0 && width % group_size == 0,
          "rms_norm_gated: shapes do not agree");
  const Rows inputs(x), gates(is_gated ? gate : x);
  float* results = out.dense<float>();
  const float* weights = weight.dense<float>();
  parallel_rows(x.rows(), 2 * width, [&](int64_t row) {
    std::vector<float> spare_x, spare_gate;
    const float *source = inputs.read(row, spare_x), *opening = gates.read(row, spare_gate);
    float* result = results + row * width;
    if (is_gated && !norm_before_gate) {
      apply_gate<silu>(result, source, opening, width);
      source = result;
    }
    for (int64_t at = 0; at < width; at += group_size)
      normalize(result + at, source + at, weights + at, group_size, eps);
    if (is_gated && norm_before_gate) apply_gate<silu>(result, result, opening, width);
  });
}
REGISTER_KERNEL(rms_norm_gated, Gil::kKeep, Fusion::kPerToken);
