// What an int8 cache adds to attention. A key or value is divided by its head's per-feature
// factors (the balance), rotated, and quantized with a scale of its own.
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

  // Stores one token's scales, and leaves its key and value in `whole`.
  void encode(float (&whole)[2][kMostFeatures], int64_t block, int64_t head, int token,
              const float* key, const float* value) const {
    for (const Part part : {kKeys, kValues}) {
      const float *source = part == kKeys ? key : value, *factors = balance_of(head, part);
      fill_rotated(whole[part], head_size, [&](int64_t i) { return source[i] / factors[i]; });
      scales_of(head, part, block)[token] = to_steps(whole[part], padded, 127);
    }
  }

  void prefetch(const int32_t* table, int count, int64_t head) const {
    for (int block = 0; block < count; block++)
      Streams<2>{reinterpret_cast<const uint8_t*>(scales_of(head, kKeys, table[block])),
                 blocks * kBlock * int64_t(sizeof(float))}
          .prefetch<kBlock * sizeof(float)>(0);
  }

  // Returns the factor that, with a key's scale, turns their integer dot product into a score.
  float encode_query(float* whole, const float* query, int64_t head, float most) const {
    fill_rotated(whole, query, balance_of(head, kKeys), head_size);
    return to_steps(whole, padded, most) / kRotation;
  }

  void decode_values(float* values, int64_t head) const {
    rotate(values, padded);
    const float* factors = balance_of(head, kValues);
    for (int64_t i = 0; i < head_size; i++) values[i] *= factors[i];
  }
};
