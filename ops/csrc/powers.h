// Exponentials and the activations made of them. Each takes Floats or a Wide.
#pragma once
#include "wide.h"

// Coefficients are from the highest power down.
template <class Vector, size_t Count>
ALWAYS_INLINE inline Vector polynomial(const Vector& x, const float (&coefficients)[Count]) {
  Vector sum = fused(coefficients[0], x, coefficients[1]);
  UNROLLED_FOR (size_t i = 2; i < Count; i++) sum = fused(sum, x, coefficients[i]);
  return sum;
}

// e^x for x <= 0, to 2 units in the last place. It is exactly 0 below -80, which keeps slow
// denormal numbers out of later products. NaN stays NaN.
template <class Vector>
ALWAYS_INLINE inline Vector exp_negative(const Vector& x) {
  constexpr float kSeries[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  const Vector shifted = fused(x, 1.44269504f, 0x1.8p23f), twos = shifted - 0x1.8p23f;
  const Vector rest = fused(twos, -1.42860677e-6f, fused(twos, -0.693145751953125f, x));
  const auto finish = [](Floats x, Floats series, Floats shifted) {
    return x < -80.f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
  };
  return stage(finish, x, polynomial(rest, kSeries), shifted);
}

// 2^x for x <= 0, to 2e-7 of itself, or if IsRough to 8e-5. It stops falling at 2^-90, for the same
// reason. NaN stays NaN.
template <bool IsRough = false, class Vector>
ALWAYS_INLINE inline Vector exp2_negative(const Vector& power) {
  constexpr float kRough[] = {0.0551718693f, 0.242611634f, 0.693261f, 0.999928044f};
  constexpr float kFine[] = {0.00132764874f, 0.0096755467f, 0.0555071328f,
                             0.240221196f,   0.693146967f,  1.00000007f};
  constexpr float kShift = 0x1.8p23f + 127;  // leaves a float's exponent in the low bits
  const Vector x = stage(max_of, -90.f, power), shifted = x + kShift, rest = x - (shifted - kShift);
  return stage([](Floats series, Floats shifted) { return series * Floats(Words(shifted) << 23); },
               IsRough ? polynomial(rest, kRough) : polynomial(rest, kFine), shifted);
}

template <class Vector>
ALWAYS_INLINE inline Vector sigmoid(const Vector& x) {
  const Vector decay = exp_negative(stage([](Floats x) { return -abs_of(x); }, x));
  const auto numerator = [](Floats x, Floats decay) { return x < 0.f ? decay : splat(1); };
  return stage(numerator, x, decay) / (1.f + decay);
}

template <class Vector>
ALWAYS_INLINE inline Vector silu(const Vector& x) {
  return x * sigmoid(x);
}

// The usual approximation by tanh, which is 2 sigmoid(2 x) - 1.
template <class Vector>
ALWAYS_INLINE inline Vector gelu(const Vector& x) {
  return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
}

// out = x * Activation(gate). `out` may be x.
template <Wide Activation(const Wide&)>
void apply_gate(float* out, const float* x, const float* gate, int64_t count) {
  const auto gated = [](const Wide& gate, const Wide& x)
                         ALWAYS_INLINE { return Activation(gate) * x; };
  map_wide(out, count, gated, gate, x);
}
