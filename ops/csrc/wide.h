// Several vectors that go through each operation together. Within a long chain of dependent
// operations, a core cannot look far enough ahead to overlap one vector with the next.
#pragma once
#include <functional>

#include "simd.h"

struct Wide {
  static constexpr int kParts = 4, kSize = kParts * kLanes;
  Floats parts[kParts];
};

inline Floats part_of(const Wide& values, int part) { return values.parts[part]; }
inline Floats part_of(Floats values, int) { return values; }
inline Floats part_of(float value, int) { return splat(value); }

// One operation, on Floats or on each part of a Wide. A float stands for a vector of it.
template <class... Operands>
ALWAYS_INLINE inline auto stage(const auto& operation, const Operands&... operands) {
  if constexpr ((std::is_same_v<Operands, Wide> || ...)) {
    Wide result;
    UNROLLED_FOR (int part = 0; part < Wide::kParts; part++)
      result.parts[part] = Floats(in_register(Ints(operation(part_of(operands, part)...))));
    return result;
  } else {
    return operation(part_of(operands, 0)...);
  }
}

template <class... Operands>
concept AnyWide = (std::is_same_v<Operands, Wide> || ...);

#define WIDE_OPERATOR(symbol, Operation)                              \
  template <class A, class B>                                         \
    requires AnyWide<A, B>                                            \
  ALWAYS_INLINE inline Wide operator symbol(const A& a, const B& b) { \
    return stage(Operation{}, a, b);                                  \
  }
WIDE_OPERATOR(+, std::plus<>)
WIDE_OPERATOR(-, std::minus<>)
WIDE_OPERATOR(*, std::multiplies<>)
WIDE_OPERATOR(/, std::divides<>)

// a * b + sum
ALWAYS_INLINE inline auto fused(const auto& a, const auto& b, const auto& sum) {
  return stage([](auto... each) { return multiply_add(each...); }, a, b, sum);
}

// As load_some and store_some.
ALWAYS_INLINE inline Wide load_wide(const float* source, int64_t count) {
  Wide values;
  UNROLLED_FOR (int i = 0; i < Wide::kSize; i += kLanes) {
    fetch_ahead(source + i);
    values.parts[i / kLanes] = load_some(source + i, count - i);
  }
  return values;
}

ALWAYS_INLINE inline void store_wide(float* target, const Wide& values, int64_t count) {
  UNROLLED_FOR (int i = 0; i < Wide::kSize; i += kLanes) {
    fetch_ahead(target + i);
    store_some(target + i, values.parts[i / kLanes], count - i);
  }
}

// out = compute(inputs...), each of `count` floats. `out` may be an input.
ALWAYS_INLINE inline void map_wide(float* out, int64_t count, const auto& compute,
                                   const auto*... inputs) {
  int64_t i = 0;
  for (; i + Wide::kSize <= count; i += Wide::kSize)
    store_wide(out + i, compute(load_wide(inputs + i, Wide::kSize)...), Wide::kSize);
  if (i < count) store_wide(out + i, compute(load_wide(inputs + i, count - i)...), count - i);
}
