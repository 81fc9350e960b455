// The random numbers of a draw, as ops/sampler.py specifies them: SplitMix64 of a key plus the id.
#pragma once
#include "simd.h"

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

// All but SplitMix64's last step, which leaves the top 31 bits as they are.
template <class Bits>
inline Bits scramble(Bits state) {
  state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
  return (state ^ state >> 27) * 0x94D049BB133111EB;
}

inline uint64_t mix(uint64_t value) {
  const uint64_t bits = scramble((value + 1) * kGolden);
  return bits ^ bits >> 31;
}

inline double gumbel(uint64_t key, int32_t id) {
  return -std::log(-std::log(((mix(key + id) >> 12) + 0.5) * 0x1p-52));
}

// For consecutive ids, lower bounds on exp(-gumbel). That is -log(u), which is at least 1 - u.
class NoiseBounds {
 public:
  NoiseBounds(uint64_t key, int32_t first_id) {
    for (int i = 0; i < kLanes / 2; i++) even_[i] = (key + first_id + 2 * i + 1) * kGolden;
  }

  Floats next() {
    const Longs tops = scramble(even_) >> 32 | (scramble(even_ + kGolden) & ~0ull << 32);
    even_ += kLanes * kGolden;
    return to_floats(Ints(~Words(tops) >> 8)) * 0x1p-24f + 1e-30f;
  }

 private:
  using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
  Longs even_;  // the states of the even lanes
};
