// Attention's products for an int8 cache, where one instruction multiplies unsigned by signed
// bytes. Queries are rounded to int8. Softmax weights, times their values' scales, are rounded to
// uint8 with a scale for each row and segment. segment.h has the interface.
//
// A block's keys, and its values, come in pieces of [8 steps][32 columns][4 inputs], ordered as in
// kv_cache.h. A piece of keys has 32 features as inputs and the tokens as columns, and its bytes
// have 128 added. A piece of values has the tokens as inputs and 32 features as columns.
#pragma once
#include <array>
#include <functional>

#include "attention/kv_int8.h"
#include "attention/segment.h"
#include "threads.h"

class ByteProducts {
  static constexpr int kSteps = 8, kStepBytes = 4 * kPanel, kPieceBytes = kSteps * kStepBytes;
  static constexpr int kQueryBytes = Int8Codec::kMostFeatures;
  // A tile is up to kRows rows by the columns of two pieces. Its sums may not all fit in registers,
  // so a pass takes kPass of its vectors.
  static constexpr int kRows = 6, kVectors = 2 * kPanelVectors;
  template <int Rows>
  static constexpr int kPass = Rows <= 2 || kTileRows >= 2 * kRows ? 4 : 2;
  static constexpr int kAhead = 3;              // pairs of pieces that are being prefetched
  static constexpr int kTogether = kLanes / 2;  // vectors of a softmax
  using Pair = std::array<const uint8_t*, 2>;

 public:
  ByteProducts(const Output& cache, Geometry geometry, Int8Codec codec)
      : data_(reinterpret_cast<uint8_t*>(cache.dense<int8_t>())),
        pieces_(geometry.padded / kPanel),
        half_bytes_(cache.shape[0] * pieces_ / 2 * kPieceBytes),
        codec_(codec),
        geometry_(geometry) {}

  void write(int block, int head, int token, const float* key, const float* value) const {
    float whole[2][Int8Codec::kMostFeatures];
    codec_.encode(whole, block, head, token, key, value);
    for (int index = 0; index < pieces_; index++) {
      uint8_t* keys = piece(head, Int8Codec::kKeys, block, index) + 4 * token;
      uint8_t* values = piece(head, Int8Codec::kValues, block, index) + token / 4 * kStepBytes;
      uint8_t key_bytes[kPanel];
      UNROLLED_FOR (int i = 0; i < kPanel; i += kLanes) {
        store_whole(key_bytes + i, load(whole[0] + index * kPanel + i) + 128);
        // Later tokens of the four are dropped. Reading a fresh page would cost a second fault.
        const int shift = token % 4 * 8;
        const Words earlier = shift ? load<Words>(values + 4 * i) & ~(~0u << shift) : Words{};
        const Words own = Words(load(whole[1] + index * kPanel + i) + 0x1.8p23f) & 255;
        store(values + 4 * i, earlier | own << shift);
      }
      UNROLLED_FOR (int step = 0; step < kSteps; step++)
        std::memcpy(keys + step * kStepBytes, key_bytes + 4 * step, 4);
    }
  }

  struct Buffers {
    uint8_t* queries;  // [row][kQueryBytes], signed
    uint8_t* weights;  // [row][kSegment]
    float* steps;      // [row], of the queries
    int32_t* offsets;  // [row], which cancel the 128 in the keys
  };

  Buffers buffers_for(int64_t rows) const {
    thread_local Scratch scratch;
    Buffers buffers;
    scratch.divide(Slice{buffers.queries, rows * kQueryBytes},
                   Slice{buffers.weights, rows * kSegment}, Slice{buffers.steps, rows},
                   Slice{buffers.offsets, rows});
    return buffers;
  }

  void set_query(const Buffers& buffers, int, int row, const float* query, int head) const {
    float whole[Int8Codec::kMostFeatures];
    const float step = buffers.steps[row] = codec_.encode_query(whole, query, head, 127);
    Floats sum{};
    for (int i = 0; i < geometry_.padded; i += kLanes)
      sum += load(whole + i), store_whole(buffers.queries + row * kQueryBytes + i, load(whole + i));
    buffers.offsets[row] = step == step ? int32_t(-128 * sum_lanes(sum)) : 0;
  }

  void attend(const CacheSegment& segment, const Buffers& buffers, float* states) const {
    codec_.prefetch(segment.table, segment.blocks, segment.head);
    Pair pairs[kSegmentBlocks * kQueryBytes / kPanel + kAhead];
    const Pair* values = list_pairs(pairs, segment);
    Floats value_scales[kSegment / kLanes];
    for (int block = 0; block < kSegmentBlocks; block++) {
      const int own = segment.table[std::min(block, segment.blocks - 1)];
      std::memcpy(value_scales + block * kPanelVectors,
                  codec_.scales_of(segment.head, Int8Codec::kValues, own), kBlock * sizeof(float));
    }
    for_each_tile(segment.rows, [&]<int Rows>(int top) {
      alignas(64) float scores[Rows][kSegment];
      score<Rows>(scores, segment, buffers, top, pairs);
      weigh(scores[0], Rows, segment, value_scales, buffers, top,
            states + top * geometry_.state_size());
    });
    for (int left = 0; left < geometry_.padded; left += 2 * kPanel, values += segment.blocks)
      for_each_tile(segment.rows, [&]<int Rows>(int top) {
        add_values<Rows>(states, segment.blocks, buffers.weights, top, left, values);
      });
  }

  void decode(float* state, int head) const { codec_.decode_values(state, head); }

 private:
  uint8_t* piece(int64_t head, int part, int64_t block, int index) const {
    return data_ + (4 * head + 2 * part + index % 2) * half_bytes_ +
           (block * pieces_ / 2 + index / 2) * kPieceBytes;
  }

  // Lists the pieces in the order of their use, and returns the first values. Keys are taken two
  // blocks at a time, and an odd one twice. The last pairs are only prefetched.
  const Pair* list_pairs(Pair* next, const CacheSegment& segment) const {
    const auto at = [&](int part, int block, int index) {
      return piece(segment.head, part, segment.table[std::min(block, segment.blocks - 1)], index);
    };
    for (int block = 0; block < segment.blocks; block += 2)
      for (int index = 0; index < pieces_; index++)
        *next++ = {at(Int8Codec::kKeys, block, index), at(Int8Codec::kKeys, block + 1, index)};
    const Pair* values = next;
    for (int index = 0; index < pieces_; index += 2)
      for (int block = 0; block < segment.blocks; block++)
        *next++ = {at(Int8Codec::kValues, block, index), at(Int8Codec::kValues, block, index + 1)};
    for (int index = 0; index < 2 * kAhead; index++)
      next[index / 2][index % 2] =
          piece(segment.head, Int8Codec::kKeys, segment.next_block, index % pieces_);
    return values;
  }

  ALWAYS_INLINE static void for_each_tile(int rows, const auto& run) {
    const int tiles = ceil_div(rows, kRows), taller = rows % tiles, least = rows / tiles;
    for (int tile = 0, top = 0; tile < tiles; top += least + (tile++ < taller))
      with_rows<kRows>(least + (tile < taller),
                       [&]<int Rows>() { run.template operator()<Rows>(top); });
  }

  // Adds the products of rows of x, `Stride` apart, with `count` pairs of pieces, from their
  // vector `first` on.
  template <int Stride, bool XIsSigned, int Rows>
  ALWAYS_INLINE static void add_dots(Ints (&sums)[Rows][kPass<Rows>], int first, const uint8_t* x,
                                     const Pair* pairs, int count, bool prefetches) {
    for (const Pair* end = pairs + count; pairs < end; pairs++) {
      const Pair ahead = pairs[kAhead];
      const uint8_t* own[kPass<Rows>];
      UNROLLED_FOR (int v = 0; v < kPass<Rows>; v++)
        own[v] =
            (*pairs)[(first + v) / kPanelVectors] + (first + v) % kPanelVectors * sizeof(Bytes);
#pragma GCC unroll 2
      for (int at = 0; at < kPieceBytes; at += kStepBytes, x += 4) {
        if (prefetches) prefetch<kStepBytes>(ahead[0] + at), prefetch<kStepBytes>(ahead[1] + at);
        Bytes columns[kPass<Rows>];
        UNROLLED_FOR (int v = 0; v < kPass<Rows>; v++) columns[v] = load<Bytes>(own[v] + at);
        UNROLLED_FOR (int row = 0; row < Rows; row++) {
          const auto quad = Bytes(load<uint32_t>(x + row * Stride) - Words{});
          UNROLLED_FOR (int v = 0; v < kPass<Rows>; v++)
            sums[row][v] = settled(XIsSigned ? dot_quads(columns[v], quad, sums[row][v])
                                             : dot_quads(quad, columns[v], sums[row][v]));
        }
      }
    }
  }

  // The scores of a tile's rows, but for the queries' steps.
  template <int Rows>
  __attribute__((noinline)) void score(float (*scores)[kSegment], const CacheSegment& segment,
                                       const Buffers& buffers, int top, const Pair* keys) const {
    const uint8_t* queries = buffers.queries + top * kQueryBytes;
    for (int block = 0; block < segment.blocks; block += 2, keys += pieces_)
      UNROLLED_FOR (int first = 0; first < kVectors; first += kPass<Rows>) {
        Ints sums[Rows][kPass<Rows>];
        UNROLLED_FOR (int row = 0; row < Rows; row++)
          UNROLLED_FOR (int v = 0; v < kPass<Rows>; v++)
            sums[row][v] = buffers.offsets[top + row] - Ints{};
        add_dots<kQueryBytes, true>(sums, first, queries, keys, pieces_, !top && !first);
        UNROLLED_FOR (int v = first; v < first + kPass<Rows>; v++) {
          const int own = segment.table[std::min(block + v / kPanelVectors, segment.blocks - 1)];
          const Floats scale = load(codec_.scales_of(segment.head, Int8Codec::kKeys, own) +
                                    v % kPanelVectors * kLanes);
          UNROLLED_FOR (int row = 0; row < Rows; row++)
            store(scores[row] + block * kBlock + v * kLanes,
                  to_floats(sums[row][v - first]) * scale);
        }
      }
  }

  // From a tile's scores to its weights, and the ends of its states. The rows are reduced together,
  // each to one lane, since a single row's reduction would leave the core waiting.
  __attribute__((noinline)) void weigh(float* scores, int rows, const CacheSegment& segment,
                                       const Floats* value_scales, const Buffers& buffers, int top,
                                       float* state) const {
    constexpr int kReduced = std::bit_ceil(unsigned(kRows));
    Floats largest[kReduced], totals[kReduced];
    Words sizes[kReduced];  // unsigned, so that NaN of either sign is the largest
    UNROLLED_FOR (int row = 0; row < kReduced; row++)  // `= {}` would be a slow memset
      largest[row] = totals[row] = splat(1), sizes[row] = Words(splat(1));
    const auto larger = [](Words a, Words b) { return a > b ? a : b; };
    for (int row = 0; row < rows; row++)
      largest[row] = segment.mask(scores + row * kSegment, top + row, kSegment);
    const Floats peaks = reduce_each(largest, [](Floats a, Floats b) { return max_of(a, b); });
    for (int row = 0; row < rows; row++) {
      const Floats factor = splat(buffers.steps[top + row] * geometry_.scale * 1.44269504f);
      Floats total{};
      Words size{};
      for (int first = 0; first < kSegment / kLanes; first += kTogether) {
        float* own = scores + row * kSegment + first * kLanes;
        Floats powers[kTogether];
        UNROLLED_FOR (int v = 0; v < kTogether; v++)
          powers[v] = load(own + v * kLanes) - peaks[row];
        powers_of_two(powers, factor);
        UNROLLED_FOR (int v = 0; v < kTogether; v++) {
          // A masked token has a weight of zero, and its scale may be anything, even NaN.
          const Floats scaled = powers[v] != 0.f ? powers[v] * value_scales[first + v] : Floats{};
          total += powers[v], size = larger(size, Words(scaled));
          store(own + v * kLanes, scaled);
        }
      }
      totals[row] = total, sizes[row] = size;
    }
    const Floats steps = Floats(reduce_each(sizes, larger)) * (1.f / 255) + 1e-35f;
    const Floats masses = reduce_each(totals, std::plus{}), inverses = 1 / steps;
    for (int row = 0; row < rows; row++, scores += kSegment, state += geometry_.state_size()) {
      const float peak = peaks[row];
      geometry_.peak(state) = peak == -FLT_MAX ? peak : peak * buffers.steps[top + row];
      geometry_.mass(state) = masses[row], geometry_.step(state) = steps[row] / kRotation;
      uint8_t* weights = buffers.weights + (top + row) * kSegment;
      const Floats inverse = splat(inverses[row]), shift = splat(0x1.8p23f);
      UNROLLED_FOR (int i = 0; i < kSegment; i += 2 * kLanes)
        store_low_bytes(weights + i, multiply_add(load(scores + i), inverse, shift),
                        multiply_add(load(scores + i + kLanes), inverse, shift));
    }
  }

  // x = 2^(x * factor) for x <= 0, to 3 parts in a million. It is 0 below 2^-100, and NaN stays
  // NaN. Each stage covers all vectors, since the core cannot look far enough ahead to overlap
  // them.
  ALWAYS_INLINE static void powers_of_two(Floats (&x)[kTogether], Floats factor) {
    constexpr float kShift = 0x1.8p23f + 127;
    Floats shifted[kTogether], series[kTogether];
    const auto stage = [](Floats(&results)[kTogether], const auto& compute) ALWAYS_INLINE {
      UNROLLED_FOR (int v = 0; v < kTogether; v++)
        results[v] = Floats(in_register(Ints(compute(v))));
    };
    stage(shifted, [&](int v) { return multiply_add(x[v], factor, splat(kShift)); });
    stage(x, [&](int v) { return multiply_add(x[v], factor, kShift - shifted[v]); });
    stage(series, [&](int) { return splat(9.5700966e-3f); });
    UNROLLED_FOR (float term : {5.5917860e-2f, 2.4024745e-1f, 6.9312182e-1f, 9.9999926e-1f})
      stage(series, [&](int v) { return multiply_add(series[v], x[v], splat(term)); });
    stage(x, [&](int v) {
      return shifted[v] < kShift - 100 ? Floats{} : series[v] * Floats(Words(shifted[v]) << 23);
    });
  }

  // The lowest byte of each lane of two vectors.
  ALWAYS_INLINE static void store_low_bytes(uint8_t* target, Floats first, Floats second) {
    using Narrow = uint8_t __attribute__((vector_size(2 * kLanes)));
    Halves evens;
    UNROLLED_FOR (int lane = 0; lane < kLanes; lane++)
      evens[lane] = 2 * lane, evens[kLanes + lane] = 2 * (kLanes + lane);
    const Halves halves = __builtin_shuffle(Halves(first), Halves(second), evens);
    store(target, __builtin_convertvector(halves, Narrow));
  }

  template <int Rows>
  __attribute__((noinline)) void add_values(float* states, int blocks, const uint8_t* weights,
                                            int top, int left, const Pair* values) const {
    UNROLLED_FOR (int first = 0; first < kVectors; first += kPass<Rows>) {
      Ints sums[Rows][kPass<Rows>] = {};
      add_dots<kSegment, false>(sums, first, weights + top * kSegment, values, blocks,
                                !top && !first);
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        float* state = states + (top + row) * geometry_.state_size();
        const float step = geometry_.step(state);
        UNROLLED_FOR (int v = 0; v < kPass<Rows>; v++)
          store(state + left + (first + v) * kLanes, to_floats(sums[row][v]) * step);
      }
    }
  }

  uint8_t* const data_;
  const int pieces_;
  const int64_t half_bytes_;
  const Int8Codec codec_;
  const Geometry geometry_;
};
