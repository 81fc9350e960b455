#include "registry.h"
#include "threads.h"

namespace {

// NeoX pairs feature i with i + pairs, and GPT-J pairs neighbours. The compiler vectorises both.
template <bool Neox>
void rotate(float* __restrict out, const float* x, const float* cos_sin, int64_t pairs) {
  for (int64_t pair = 0; pair < pairs; pair++) {
    const int64_t a = Neox ? pair : 2 * pair, b = Neox ? pair + pairs : 2 * pair + 1;
    const float cos = cos_sin[pair], sin = cos_sin[pairs + pair];
    out[a] = x[a] * cos - x[b] * sin;
    out[b] = x[b] * cos + x[a] * sin;
  }
}

}  // namespace

// x is [tokens, heads, head_size] or [tokens, heads * head_size]. The first `short_rows` of the
// table are for sequences of at most that many tokens, and the rest are for longer ones.
void rotary_embedding(const Output& out, const Tensor& x, const Tensor& positions,
                      const Tensor& text_lengths, const Tensor& cos_sin, int64_t short_rows,
                      int64_t head_size, bool neox) {
  const Rows inputs(x);
  const int64_t tokens = x.shape[0], width = x.width(), rotated = cos_sin.width();
  require(out.has_shape_of(x) && positions.has_shape({tokens}) &&
              text_lengths.has_shape({tokens}) && head_size > 0 && width % head_size == 0 &&
              rotated % 2 == 0 && rotated <= head_size,
          "rotary_embedding: shapes do not agree");
  const int32_t *position = positions.dense<int32_t>(), *length = text_lengths.dense<int32_t>();
  const auto row_of = [&](int64_t token) {
    return position[token] + (length[token] > short_rows ? short_rows : 0);
  };
  for (int64_t token = 0; token < tokens; token++)
    require(row_of(token) >= 0 && row_of(token) < cos_sin.rows(),
            "rotary_embedding: a position lies outside the table");
  float* results = out.dense<float>();
  const float* table = cos_sin.dense<float>();
  const int64_t rows_per_token = tokens ? x.rows() / tokens : 0;
  parallel_rows(x.rows(), width, [&](int64_t row) {
    std::vector<float> spare;
    const float* source = inputs.read(row, spare);
    const float* angles = table + row_of(row / rows_per_token) * rotated;
    float* target = results + row * width;
    for (int64_t head = 0; head < width; head += head_size) {
      for (int64_t i = head; i < head + head_size; i += 16)
        fetch_ahead(source + i), fetch_ahead(target + i);
      (neox ? rotate<true> : rotate<false>)(target + head, source + head, angles, rotated / 2);
      std::copy(source + head + rotated, source + head + head_size, target + head + rotated);
    }
  });
}
REGISTER_KERNEL(rotary_embedding, Gil::kKeep, Fusion::kPerToken);
