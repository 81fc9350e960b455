// The last step of model/quantize/error_feedback.py: one code at a time moves to its best level.
#include "codebook/codebook.h"
#include "matmul/product.h"
#include "registry.h"
#include "threads.h"

namespace {

// As `table_places` in ops/formats/codebook_rounding.py. A scale of zero gives NaN, and place 0.
int place_of(float aim) { return std::min(std::max(0.f, 2 * aim + kPlaces / 2), kPlaces - 1.f); }

void subtract_multiple(float* target, float factor, const float* source, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes)
    store(target + i, multiply_add(load(source + i), splat(-factor), load(target + i)));
}

}  // namespace

// One sweep over each row of `codes`, from its last input to its first, that lowers e H eᵀ, where e
// is the row's weights less their rounded values and H is `moment`. `gradients` has each row's e H,
// and is kept up to date. A code stands for `levels[code]` times its chunk's scale, and `nearest`
// gives the code at each place of a codebook's table.
void improve_codes(const Output& codes, const Output& gradients, const Tensor& scales,
                   const Tensor& moment, const Tensor& nearest, const Tensor& levels) {
  const int64_t rows = codes.rows(), size = codes.width(), chunks = ceil_div(size, kChunk);
  float level_of[256] = {};
  require(size % kLanes == 0 && gradients.has_shape_of(codes) && scales.has_shape({rows, chunks}) &&
              moment.has_shape({size, size}) && nearest.has_shape({kPlaces}) &&
              levels.has_shape({levels.width()}) && levels.width() <= std::ssize(level_of),
          "improve_codes: shapes do not agree");
  std::copy_n(levels.dense<float>(), levels.width(), level_of);
  const float *all_scales = scales.dense<float>(), *products = moment.dense<float>();
  const uint8_t* code_at = nearest.dense<uint8_t>();
  uint8_t* all_codes = codes.dense<uint8_t>();
  float* all_gradients = gradients.dense<float>();
  // All rows take a chunk together, while its part of the moment is in the cache.
  for (int64_t chunk = chunks - 1; chunk >= 0; chunk--) {
    const int64_t first = chunk * kChunk, end = std::min(first + kChunk, size);
    float inverse_powers[kChunk];
    for (int64_t i = first; i < end; i++) inverse_powers[i - first] = 1 / products[i * size + i];
    parallel_for(rows, [&](int64_t row) {
      const float scale = all_scales[row * chunks + chunk], inverse = 1 / scale;
      uint8_t* code = all_codes + row * size;
      float* gradient = all_gradients + row * size;
      for (int64_t i = end - 1; i >= first; i--) {
        const float level = level_of[code[i]], move = gradient[i] * inverse_powers[i - first];
        const uint8_t best = code_at[place_of(level + move * inverse)];
        if (best == code[i]) continue;
        code[i] = best;
        subtract_multiple(gradient, (level_of[best] - level) * scale, products + i * size, size);
      }
    });
  }
}
REGISTER_HELPER(improve_codes, Gil::kRelease);
