// Every kernel. Results come first and must be contiguous; activations are float32 with any
// strides; indices are int32. Each op's `forward_native` is the specification.
#pragma once
#include "tensor.h"

void rms_norm(const Tensor& out, const Tensor& x, const Tensor& weight, float eps);
void add_rms_norm(const Tensor& out, const Tensor& sum, const Tensor& x, const Tensor& residual,
                  const Tensor& weight, float eps);
// A gate of shape [0] means none.
void rms_norm_gated(const Tensor& out, const Tensor& x, const Tensor& gate, const Tensor& weight,
                    float eps, int64_t group_size, bool norm_before_gate);
void rotary_embedding(const Tensor& out, const Tensor& x, const Tensor& positions,
                      const Tensor& cos_sin, int64_t head_size, bool neox);
void silu_and_mul(const Tensor& out, const Tensor& x);
void sigmoid_and_mul(const Tensor& out, const Tensor& x, const Tensor& gate);

// The most bytes that pack_weight can write. It returns how many it did, for the tests.
int64_t packed_capacity(const Tensor& weight);
int64_t pack_weight(const Tensor& packed, const Tensor& weight);
void unpack_rows(const Tensor& out, const Tensor& packed, const Tensor& ids);
// An empty bias means none.
void linear(const Tensor& out, const Tensor& x, const Tensor& packed, const Tensor& bias);

// codes, groups, scales and balance are one weight, as quantized.h lays it out.
void quantize_weight(const Tensor& codes, const Tensor& groups, const Tensor& scales,
                     const Tensor& balance, const Tensor& weight, const Tensor& centre);
void integer_linear(const Tensor& out, const Tensor& x, const Tensor& codes, const Tensor& groups,
                    const Tensor& scales, const Tensor& balance, const Tensor& bias);

// Only an int8 cache has scales and a balance (kv_int8.h).
void paged_attention(const Tensor& out, const Tensor& cache, const Tensor& scales,
                     const Tensor& balance, const Tensor& query, const Tensor& key,
                     const Tensor& value, const Tensor& positions, const Tensor& starts,
                     const Tensor& block_tables, float scale);

void causal_conv1d(const Tensor& out, const Tensor& states, const Tensor& x, const Tensor& weight,
                   const Tensor& positions, const Tensor& starts, const Tensor& slots,
                   const Tensor& snapshots);
void gated_delta_rule(const Tensor& out, const Tensor& states, const Tensor& query,
                      const Tensor& key, const Tensor& value, const Tensor& a, const Tensor& b,
                      const Tensor& rates, const Tensor& dt_bias, const Tensor& positions,
                      const Tensor& starts, const Tensor& slots, const Tensor& snapshots);

int64_t sketch_capacity(const Tensor& packed);
void sketch_weight(const Tensor& sketch, const Tensor& packed);
// `allowed` is empty, or has a bit for each row and token. Other tokens count as minus infinity.
void top_logits(const Tensor& values, const Tensor& ids, const Tensor& x, const Tensor& packed,
                const Tensor& sketch, const Tensor& allowed);
