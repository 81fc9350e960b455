#include <functional>

#include "registry.h"
#include "threads.h"
#include "wide.h"

namespace {

// The mean of term(x).
ALWAYS_INLINE inline float mean_of(const float* x, int64_t count, const auto& term) {
  Wide sums{};
  int64_t i = 0;
  for (; i + Wide::kSize <= count; i += Wide::kSize)
    sums = sums + term(load_wide(x + i, Wide::kSize));
  float sum = sum_lanes((sums.parts[0] + sums.parts[1]) + (sums.parts[2] + sums.parts[3]));
  for (; i < count; i++) sum += term(x[i]);
  return sum / count;
}

}  // namespace

// The norm of x + residual, and that sum. A residual or a sum of shape [0] is left out.
void layer_norm(const Output& out, const Output& sum, const Tensor& x, const Tensor& residual,
                const Tensor& weight, const Tensor& bias, float eps) {
  const int64_t width = x.width();
  const bool adds = !residual.has_shape({0}), keeps = !sum.has_shape({0});
  require(out.has_shape_of(x) && (!adds || residual.has_shape_of(x)) &&
              (!keeps || (adds && sum.has_shape_of(x))) && weight.has_shape({width}) &&
              bias.has_shape({width}),
          "layer_norm: shapes do not agree");
  const Rows inputs(x), residuals(adds ? residual : x);
  float *results = out.dense<float>(), *sums = keeps ? sum.dense<float>() : results;
  const float *weights = weight.dense<float>(), *biases = bias.dense<float>();
  parallel_rows(x.rows(), width, [&](int64_t row) {
    std::vector<float> spare_x, spare_residual;
    const float* values = inputs.read(row, spare_x);
    float *result = results + row * width, *total = sums + row * width;
    if (adds) map_pairs(total, values, residuals.read(row, spare_residual), width, std::plus{});
    values = adds ? total : values;
    const float mean = mean_of(values, width, [](const auto& x) ALWAYS_INLINE { return x; });
    const auto square = [=](const auto& x) ALWAYS_INLINE { return (x - mean) * (x - mean); };
    const float scale = 1 / std::sqrt(mean_of(values, width, square) + eps);
    for (int64_t i = 0; i < width; i++)
      result[i] = (values[i] - mean) * scale * weights[i] + biases[i];
  });
}
REGISTER_KERNEL(layer_norm, Gil::kKeep, Fusion::kPerToken);
