// What an int8 cache adds to attention. A key or value is divided by its head's per-feature
// factors (the balance), rotated, and quantized with a scale of its own. Queries and softmax
// weights are quantized to int16 for their products with the cache.
#pragma once
#include "attention/kv_cache.h"
#include "quantized/rounding.h"
#include "tensor.h"

struct Int8Codec {
  static constexpr int kMostFeatures = 512;  // so that a dot product with a query fits in int32
  enum Part { kKeys, kValues };
  float* scales;         // [head][part][block][token]
  const float* balance;  // [head][part][feature]
  int64_t blocks, head_size, padded;

  static Int8Codec of(const Tensor& cache, const Output& scales, const Tensor& balance,
                      int64_t head_size) {
    const int64_t blocks = cache.shape[0], kv_heads = cache.shape[1];
    require(scales.has_shape({kv_heads, 2, blocks, kBlock}) &&
                balance.has_shape({kv_heads, 2, head_size}) && head_size <= kMostFeatures,
            "paged_attention: an int8 cache needs scales, a balance, and heads up to 512 wide");
    return {scales.dense<float>(), balance.dense<float>(), blocks, head_size, cache.width()};
  }

  float* scales_of(int64_t head, int part, int64_t block) const {
    return scales + ((2 * head + part) * blocks + block) * kBlock;
  }
  const float* balance_of(int64_t head, int part) const {
    return balance + (2 * head + part) * head_size;
  }

  void write(const KvCache<int8_t>& cache, int64_t block, int64_t head, int token, const float* key,
             const float* value) const {
    float steps[2][kMostFeatures];
    for (const Part part : {kKeys, kValues}) {
      const float *source = part == kKeys ? key : value, *factors = balance_of(head, part);
      fill_rotated(steps[part], head_size, [&](int64_t i) { return source[i] / factors[i]; });
      scales_of(head, part, block)[token] = to_steps(steps[part], padded, 127);
    }
    cache.write(block, head, token, steps[kKeys], steps[kValues], padded);
  }

  void prefetch(const int32_t* table, int count, int64_t head) const {
    for (int block = 0; block < count; block++)
      Streams<2>{reinterpret_cast<const uint8_t*>(scales_of(head, kKeys, table[block])),
                 blocks * kBlock * int64_t(sizeof(float))}
          .prefetch<kBlock * sizeof(float)>(0);
  }

  // Both encoders return the factor that turns their product's integer sums into floats.
  float encode_query(float* target, const float* query, int64_t head) const {
    const float* factors = balance_of(head, kKeys);
    fill_rotated(target, head_size, [&](int64_t i) { return query[i] * factors[i]; });
    return to_steps(target, padded, 32767) / kRotation;
  }

  // A masked token has a weight of zero, and its scale may be anything, even NaN.
  float encode_weights(int16_t* target, float* weights, const int32_t* table, int count,
                       int64_t head) const {
    Floats largest{}, zero_if_finite{};
    for (int block = 0; block < count; block++)
      UNROLLED_FOR (int i = 0; i < kBlock; i += kLanes) {
        const Floats weight = load(weights + block * kBlock + i);
        const Floats scale = load(scales_of(head, kValues, table[block]) + i);
        const Floats scaled = weight != 0.f ? weight * scale : weight;
        largest = max_of(largest, scaled), zero_if_finite += scaled * 0.f;
        store(weights + block * kBlock + i, scaled);
      }
    const float step = max_lanes(largest) / 32767 + 1e-30f, inverse = 1 / step;
    for (int i = 0; i < count * kBlock; i += kLanes)
      store_whole(target + i, load(weights + i) * inverse);
    return (step + sum_lanes(zero_if_finite)) / kRotation;
  }

  void decode_scores(float* scores, float step, const int32_t* table, int count,
                     int64_t head) const {
    for (int block = 0; block < count; block++, scores += kBlock)
      UNROLLED_FOR (int i = 0; i < kBlock; i += kLanes) {
        const Floats scale = load(scales_of(head, kKeys, table[block]) + i);
        store(scores + i, to_floats(load<Ints>(scores + i)) * (scale * step));
      }
  }

  void decode_values(float* values, int64_t head) const {
    rotate(values, padded);
    const float* factors = balance_of(head, kValues);
    for (int64_t i = 0; i < head_size; i++) values[i] *= factors[i];
  }
};
