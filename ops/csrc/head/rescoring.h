// The second half of a quantized head. Its logits come from the upper four bits of its weights, and
// the lower bits are then added for the tokens that matter. ops/formats/rescoring.py says which.
#pragma once
#include <span>

#include "tensor.h"

// A format's lower bits. Threads call it for different rows, or different tokens, at once.
class LowerBits {
 public:
  // Prepares a row of x. Returns a term that all of its logits lack.
  virtual float set_row(int64_t row, const float* x) = 0;
  // The tokens' weights lie scattered in memory, so it should prefetch them.
  virtual void add(int64_t row, std::span<const int32_t> tokens, float* logits) const = 0;
};

// `wanted` and `required` are each empty, or a bitmask [rows][panels].
void rescore(const Output& logits, const Tensor& x, LowerBits& lower, const Tensor& wanted,
             const Tensor& required, int64_t least, int64_t most, float margin);
