// Vector helpers written once for every instruction set. The build names the set's header.
// It also forbids the compiler to fuse or reorder arithmetic, so sums run in source order.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include CORELM_ISA_HEADER

#define ALWAYS_INLINE __attribute__((always_inline))
#define UNROLLED_FOR(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)

// Whether dot_quads takes its first bytes as signed, like its second.
#ifdef CORELM_SIGNED_BYTES
constexpr bool kSignedBytes = true;
#else
constexpr bool kSignedBytes = false;
#endif

using Bf16 = uint16_t;
constexpr int kLaneBits = std::countr_zero(unsigned(kLanes));

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

template <class Vector = Floats>
inline Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
inline void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

// Unlike memcpy, this store cannot alias a pointer or an integer, so those stay in registers.
inline void store(float* target, Floats vector) {
  using Unaligned [[gnu::aligned(4)]] = Floats;
  *reinterpret_cast<Unaligned*>(target) = vector;
}

// Loads `count` lanes, or a whole vector if `count` is larger. The other lanes are zero.
inline Floats load_some(const float* source, int64_t count) {
  if (count >= kLanes) return load(source);
  Floats vector{};
  for (int lane = 0; lane < count; lane++) vector[lane] = source[lane];
  return vector;
}

inline void store_some(float* target, Floats vector, int64_t count) {
  if (count >= kLanes) return store(target, vector);
  for (int lane = 0; lane < count; lane++) target[lane] = vector[lane];
}

// For a loop over activations, which in prefill outgrow the L2 cache. The CPU's own prefetching
// starts anew at each page, and falls behind.
ALWAYS_INLINE inline void fetch_ahead(const float* place) { __builtin_prefetch(place + 512); }

// Forces the value into a register here. Otherwise GCC defers additions and spills registers.
inline Ints in_register(Ints value) {
#ifdef __x86_64__
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
  return value;
}

// The same for a sum of dot products. AVX-VNNI's stay in order without it, and it would make GCC
// copy sums between registers, of which a tile has none to spare.
inline Ints settled(Ints sum) {
#ifdef __AVXVNNI__
  return sum;
#else
  return in_register(sum);
#endif
}

inline Floats splat(float value) { return value - Floats{}; }

// b if either is NaN. Where one is a constant, GCC would compare and blend.
inline Floats max_of(Floats a, Floats b) {
#ifdef __AVX2__
  asm("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "vm"(b));
  return a;
#else
  return a > b ? a : b;
#endif
}

inline Floats abs_of(Floats values) { return Floats(Words(values) & 0x7fffffff); }

// Rounds to the nearest integer, for magnitudes below 2^22.
inline Floats rounded(Floats values) { return (values + 0x1.8p23f) - 0x1.8p23f; }

// Stores values rounded to integers, which must fit.
template <class Integer>
inline void store_whole(Integer* target, Floats values) {
#ifdef __AVX512F__
  if constexpr (sizeof(Integer) == 1)
    return _mm512_mask_cvtepi32_storeu_epi8(target, 0xffff, __m512i(values + 0x1.8p23f));
#endif
  typedef Integer Narrow __attribute__((vector_size(sizeof(Integer) * kLanes)));
  // GCC converts lane by lane unless each conversion at most halves the width.
  using Half = int16_t __attribute__((vector_size(2 * kLanes)));
  const Half halved = __builtin_convertvector(Ints(values + 0x1.8p23f), Half);
  store(target, __builtin_convertvector(halved, Narrow));
}

inline Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

inline Ints lane_numbers() {
  Ints numbers;
  UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) numbers[lane] = lane;
  return numbers;
}

// Swaps each lane with the lane whose number differs from its own in `bit`.
ALWAYS_INLINE inline Floats partner(Floats values, int bit) {
  return __builtin_shuffle(values, lane_numbers() ^ bit);
}

inline float sum_lanes(Floats values) {
  UNROLLED_FOR (int level = 0; level < kLaneBits; level++) values += partner(values, 1 << level);
  return values[0];
}

inline float max_lanes(Floats values) {
  UNROLLED_FOR (int level = 0; level < kLaneBits; level++)
    values = max_of(values, partner(values, 1 << level));
  return values[0];
}

// Lane i of the result combines all lanes of parts[i]. Count is a power of two, up to kLanes.
template <class Vector, int Count>
ALWAYS_INLINE inline Vector reduce_each(Vector (&parts)[Count], const auto& combine) {
  UNROLLED_FOR (int level = 0; level < kLaneBits; level++)
    UNROLLED_FOR (int i = 0; i <= (Count - 1) >> (level + 1); i++) {
      const Ints is_odd = (lane_numbers() & 1 << level) != 0;
      const Vector even = parts[2 * i], odd = Count >> level > 1 ? parts[2 * i + 1] : even;
      parts[i] =
          combine(is_odd ? odd : even, Vector(partner(Floats(is_odd ? even : odd), 1 << level)));
    }
  return parts[0];
}

// A size is the bits of a float that has no sign. As integers they compare sooner, and NaN's are
// the largest.
inline Ints larger_size(Ints a, Ints b) { return a > b ? a : b; }

inline float largest_size(Ints sizes) {
  UNROLLED_FOR (int level = 0; level < kLaneBits; level++)
    sizes = larger_size(sizes, Ints(partner(Floats(sizes), 1 << level)));
  return Floats(sizes)[0];
}

inline float sum_of_squares(const float* x, int64_t count) {
  Floats squares{};
  for (int64_t i = 0; i < count; i += kLanes) {
    fetch_ahead(x + i);
    const Floats values = load_some(x + i, count - i);
    squares = multiply_add(values, values, squares);
  }
  return sum_lanes(squares);
}

// out = combine(a, b), a vector at a time.
ALWAYS_INLINE inline void map_pairs(float* out, const float* a, const float* b, int64_t count,
                                    const auto& combine) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    fetch_ahead(a + i), fetch_ahead(b + i), fetch_ahead(out + i);
    store(out + i, combine(load(a + i), load(b + i)));
  }
  for (; i < count; i++) out[i] = combine(a[i], b[i]);
}

inline float widen(Bf16 value) { return std::bit_cast<float>(uint32_t(value) << 16); }
inline float widen(float value) { return value; }

// Converts to a storage type. bfloat16 is rounded to nearest, ties to even, as torch does it.
// For an integer type, the value must already be a whole number.
template <class Stored>
inline Stored narrow(float value) {
  if constexpr (!std::is_same_v<Stored, Bf16>) {
    return Stored(value);
  } else {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}
