// The gated delta rule. The columns of a head's state are independent, so it is stored and computed
// in tiles: [tiles, key_size, kTileColumns]. A tile stays in the L1 cache for all of a sequence's
// tokens. Prefill runs the same recurrence as decode, token by token, so the bits are the same.
#include "layout.h"
#include "powers.h"
#include "registry.h"
#include "threads.h"

namespace {

constexpr int kTileColumns = 2 * kLanes;

struct Pair {
  Floats low, high;
};

// The tile's product with a key.
Pair predict(const float* tile, const float* key, int64_t key_size) {
  Pair sum{};
  for (int64_t i = 0; i < key_size; i++, tile += kTileColumns)
    sum = {multiply_add(load(tile), splat(key[i]), sum.low),
           multiply_add(load(tile + kLanes), splat(key[i]), sum.high)};
  return sum;
}

// to = from * decay + key x correction. Returns its product with the query. The same pass
// computes `predicted` for the next key or, after the last token, prefetches the next tile.
template <bool Last>
Pair update(float* to, const float* from, float decay, Pair correction, const float* query,
            const float* key, int64_t key_size, Pair& predicted) {
  const float* next_key = key + 2 * key_size;
  Pair result{}, next{};
  for (int64_t i = 0; i < key_size; i++, from += kTileColumns, to += kTileColumns) {
    const Floats low = multiply_add(splat(key[i]), correction.low, load(from) * decay);
    const Floats high = multiply_add(splat(key[i]), correction.high, load(from + kLanes) * decay);
    store(to, low);
    store(to + kLanes, high);
    result = {multiply_add(low, splat(query[i]), result.low),
              multiply_add(high, splat(query[i]), result.high)};
    if constexpr (Last) {
      for (int line = 0; line < kTileColumns; line += 16)
        __builtin_prefetch(from + key_size * kTileColumns + line);
    } else {
      next = {multiply_add(low, splat(next_key[i]), next.low),
              multiply_add(high, splat(next_key[i]), next.high)};
    }
  }
  predicted = next;
  return result;
}

void scale_to_length(float* out, const float* x, int64_t size, float length) {
  const float scale = length / std::sqrt(sum_of_squares(x, size) + 1e-6f);
  for (int64_t i = 0; i < size; i++) out[i] = x[i] * scale;
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

void gated_delta_rule(const Output& out, const Output& states, const Tensor& query,
                      const Tensor& key, const Tensor& value, const Tensor& a, const Tensor& b,
                      const Tensor& rates, const Tensor& dt_bias, const Tensor& positions,
                      const Tensor& starts, const Tensor& slots, const Tensor& snapshots) {
  require(key.rank == 3 && value.rank == 3 && states.rank == 4, "gated_delta_rule: wrong ranks");
  const int64_t tokens = key.shape[0], key_heads = key.shape[1], key_size = key.shape[2];
  const int64_t heads = value.shape[1], value_size = value.shape[2];
  const int64_t width = round_up(value_size, 32);
  require(query.has_shape_of(key) && out.has_shape_of(value) && value.shape[0] == tokens &&
              key_heads > 0 && heads % key_heads == 0 && a.has_shape({tokens, heads}) &&
              b.has_shape_of(a) && rates.has_shape({heads}) && dt_bias.has_shape({heads}) &&
              states.has_shape({states.shape[0], heads, key_size, width}),
          "gated_delta_rule: shapes do not agree");
  const auto spans = checked_spans(tokens, states.shape[0], positions, starts, slots, snapshots);
  const Rows queries(query), keys(key), values(value), decay_inputs(a), beta_inputs(b);
  float *results = out.dense<float>(), *memory = states.dense<float>();
  const float *rate = rates.dense<float>(), *bias = dt_bias.dense<float>();
  const int32_t* snapshot = snapshots.dense<int32_t>();

  // Each head's inputs are gathered in token order. `units` holds the normalized query and key,
  // and `targets` holds the value, the decay and beta.
  thread_local Scratch key_scratch, value_scratch;
  const int64_t value_step = width + 16;
  float* const units = key_scratch.floats(key_heads * tokens * 2 * key_size);
  float* const targets = value_scratch.floats(heads * tokens * value_step);
  const int64_t group = heads / key_heads;
  parallel_rows(key_heads * tokens, 2 * key_size + group * width, [&](int64_t index) {
    const int64_t token = index / key_heads, key_head = index % key_heads;
    std::vector<float> spare;
    float* unit = units + (key_head * tokens + token) * 2 * key_size;
    scale_to_length(unit, queries.read(index, spare), key_size, 1 / std::sqrt(float(key_size)));
    scale_to_length(unit + key_size, keys.read(index, spare), key_size, 1);
    for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
      float* target = targets + (head * tokens + token) * value_step;
      std::copy_n(values.read(token * heads + head, spare), value_size, target);
      std::fill(target + value_size, target + width, 0.f);
      const float time = softplus(decay_inputs.read(token, spare)[head] + bias[head]);
      target[width] = exp_negative(splat(rate[head] * time))[0];
      target[width + 1] = sigmoid(splat(beta_inputs.read(token, spare)[head]))[0];
    }
  });

  const int64_t tiles = ceil_div(value_size, kTileColumns), tile_size = key_size * kTileColumns;
  parallel_for(spans.size() * heads * tiles, [&](int64_t task) {
    const StateSpan& span = spans[task / tiles / heads];
    const int64_t head = task / tiles % heads, column = task % tiles * kTileColumns;
    const auto tile_in = [&](int64_t slot) {
      return memory + ((slot * heads + head) * width + column) * key_size;
    };
    float* const tile = tile_in(span.target);
    const float* from = span.source < 0 ? tile : tile_in(span.source);
    if (span.source < 0) std::fill_n(tile, tile_size, 0.f);
    const float* unit = units + (head / group * tokens + span.first) * 2 * key_size;
    Pair predicted = predict(from, unit + key_size, key_size);
    for (int64_t row = span.first; row < span.end; row++, unit += 2 * key_size, from = tile) {
      const float* target = targets + (head * tokens + row) * value_step;
      const float decay = target[width], beta = target[width + 1];
      const Pair correction{(load(target + column) - predicted.low * decay) * beta,
                            (load(target + column + kLanes) - predicted.high * decay) * beta};
      const Pair result =
          (row + 1 == span.end ? update<true> : update<false>)(tile, from, decay, correction, unit,
                                                               unit + key_size, key_size,
                                                               predicted);
      float* place = results + (row * heads + head) * value_size + column;
      store_some(place, result.low, value_size - column);
      store_some(place + kLanes, result.high, value_size - column - kLanes);
      if (snapshot[row] >= 0) std::copy_n(tile, tile_size, tile_in(snapshot[row]));
    }
  });
}
REGISTER_KERNEL(gated_delta_rule, Gil::kRelease);
