// How the right-hand matrix of a product is stored and read. It is cut into panels of 32 columns.
// A panel is a series of slices along K: each holds two consecutive inputs of every column.
#pragma once
#include "simd.h"

constexpr int kPanel = 32;
constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kSliceSize = 2 * kPanel;  // elements

// Each Math type is one kind of multiply-accumulate. It consumes a slice in kSteps steps, each of
// which multiplies 4 bytes of Input with an operand vector. Outside a tile, operands and sums have
// the type Floats even when their bits are integers.
struct FloatMath {
  using Input = float;
  using Sum = Floats;
  static constexpr int kSteps = 2;
  static Floats operand(Words bf16_pairs, int step) {
    return Floats(step ? bf16_pairs & 0xffff0000 : bf16_pairs << 16);
  }
  static Floats accumulate(Floats a, Floats b, Floats sum) { return multiply_add(a, b, sum); }
};

struct Int16Math {
  using Input = int16_t;
  using Sum = Ints;
  static constexpr int kSteps = 1;
  static Ints accumulate(Floats a, Floats b, Ints sum) {
    return settled(dot_pairs(Shorts(a), Shorts(b), sum));
  }
};

#if defined(CORELM_TILES)
struct Bf16Math {  // tiles.h has its arithmetic
  using Input = Bf16;
  static Floats operand(Words bf16_pairs, int) { return Floats(bf16_pairs); }
};
#elif defined(CORELM_BF16_DOT)
struct Bf16Math {
  using Input = Bf16;
  using Sum = Floats;
  static constexpr int kSteps = 1;
  static Floats operand(Words bf16_pairs, int) { return Floats(bf16_pairs); }
  static Floats accumulate(Floats a, Floats b, Floats sum) {
    return dot_bf16_pairs(Words(a), Words(b), sum);
  }
};
#else
using Bf16Math = FloatMath;
#endif

// A slice in registers. float32 is stored [input][column], the others [column][input].
template <class Stored>
struct KSlice;

template <>
struct KSlice<Bf16> {
  using Math = Bf16Math;
  Words pairs[kPanelVectors];
  static constexpr int index(int column, int input) { return 2 * column + input; }
  static KSlice at(const void* first_half, const void* second_half) {
    constexpr int kHalf = kPanelVectors / 2;
    KSlice slice;
    UNROLLED_FOR (int v = 0; v < kHalf; v++) {
      slice.pairs[v] = load<Words>(static_cast<const Words*>(first_half) + v);
      slice.pairs[kHalf + v] = load<Words>(static_cast<const Words*>(second_half) + v);
    }
    return slice;
  }
  Floats operand(int step, int vector) const { return Math::operand(pairs[vector], step); }
  Floats exact(int input, int vector) const { return FloatMath::operand(pairs[vector], input); }
};

template <>
struct KSlice<float> {
  using Math = FloatMath;
  const float* inputs[2];
  static constexpr int index(int column, int input) { return input * kPanel + column; }
  static KSlice at(const void* first_half, const void* second_half) {
    return {static_cast<const float*>(first_half), static_cast<const float*>(second_half)};
  }
  Floats operand(int step, int vector) const { return load(inputs[step] + vector * kLanes); }
  Floats exact(int input, int vector) const { return operand(input, vector); }
};

template <>
struct KSlice<int8_t> {
  using Math = Int16Math;
  const int8_t* halves[2];
  static constexpr int index(int column, int input) { return 2 * column + input; }
  static KSlice at(const void* first_half, const void* second_half) {
    return {static_cast<const int8_t*>(first_half), static_cast<const int8_t*>(second_half)};
  }
  Floats operand(int, int vector) const {
    constexpr int kHalf = kPanelVectors / 2;
    return Floats(load_widened(halves[vector / kHalf] + vector % kHalf * 2 * kLanes));
  }
};

// Zen 4 reads memory up to a third faster when prefetches stop at its L2 cache. Zen 3 and 5 do not.
#ifdef __AVX512F__
inline const bool kPrefetchToL2 = __builtin_cpu_is("amdfam19h");
#else
constexpr bool kPrefetchToL2 = false;
#endif

// Several sequential prefetch streams, `stride` apart, that are read in step. A core's prefetchers
// reach a third more bandwidth this way than on one, and twice as much as on scattered pages.
template <int Count>
struct Streams {
  const uint8_t* next;
  int64_t stride;
  const uint8_t* operator[](int stream) const { return next + stream * stride; }

  template <int Bytes = 64>
  ALWAYS_INLINE void prefetch(int64_t distance = 1024) const {
    kPrefetchToL2 ? fetch<Bytes, 2>(distance) : fetch<Bytes, 3>(distance);
  }
  template <int Bytes = 64>
  ALWAYS_INLINE void prefetch_to_l2(int64_t distance = 1024) const {
    fetch<Bytes, 2>(distance);
  }

 private:
  template <int Bytes, int Locality>
  ALWAYS_INLINE void fetch(int64_t distance) const {
    UNROLLED_FOR (int stream = 0; stream < Count; stream++)
      UNROLLED_FOR (int offset = 0; offset < Bytes; offset += 64)
        __builtin_prefetch((*this)[stream] + distance + offset, 0, Locality);
  }
};

template <int Bytes>
ALWAYS_INLINE inline void prefetch(const void* start) {
  Streams<1>{static_cast<const uint8_t*>(start), 0}.prefetch<Bytes>(0);
}

// The distance between streams of this size. The padding puts them in different cache sets.
constexpr int64_t stream_stride(int64_t bytes) { return round_up(bytes, 4096) + 21 * 64; }

// Every reader of a panel has:
//   Each and Math      the type of its slices, and their arithmetic
//   each(count, use)   calls `use` on each of the next `count` slices
//   upcoming()         the Streams at the first slice not yet read
//   kStreamBytes       how far each stream advances for one slice
// This one finds its slices round-robin in four streams, so counts must be multiples of four.
template <class AnySlice, int SliceBytes>
struct InterleavedReader {
  using Each = AnySlice;
  using Math = typename Each::Math;
  static constexpr int kStreams = 4, kStreamBytes = SliceBytes / kStreams;
  Streams<kStreams> streams;

  static int64_t offset_of(int64_t slice, int64_t stride) {
    return slice % kStreams * stride + slice / kStreams * SliceBytes;
  }
  auto upcoming() const { return streams; }
  ALWAYS_INLINE void each(int count, const auto& use) {
    for (; count > 0; count -= kStreams, streams.next += SliceBytes) {
      streams.template prefetch<SliceBytes>();
      UNROLLED_FOR (int stream = 0; stream < kStreams; stream++)
        use(AnySlice::at(streams[stream], streams[stream] + SliceBytes / 2));
    }
  }
};
