// 2^x, for kernels in which exp_negative would be much of the time.
#pragma once
#include "simd.h"

// Coefficients are from the highest power down.
template <size_t Count>
ALWAYS_INLINE inline Floats polynomial(Floats x, const float (&coefficients)[Count]) {
  Floats sum = splat(coefficients[0]);
  UNROLLED_FOR (size_t i = 1; i < Count; i++) sum = multiply_add(sum, x, splat(coefficients[i]));
  return sum;
}

// For x <= 0, to 2e-7 of itself, or if IsRough to 8e-5. It stops falling at 2^-90, which keeps slow
// denormal numbers out of later products. NaN stays NaN.
template <bool IsRough = false>
ALWAYS_INLINE inline Floats exp2_negative(Floats x) {
  constexpr float kRough[] = {0.0551718693f, 0.242611634f, 0.693261f, 0.999928044f};
  constexpr float kFine[] = {0.00132764874f, 0.0096755467f, 0.0555071328f,
                             0.240221196f,   0.693146967f,  1.00000007f};
  constexpr float kShift = 0x1.8p23f + 127;  // leaves a float's exponent in the low bits
  x = max_of(splat(-90), x);
  const Floats shifted = x + kShift, rest = x - (shifted - kShift);
  return (IsRough ? polynomial(rest, kRough) : polynomial(rest, kFine)) *
         Floats(Words(shifted) << 23);
}
