// Attention's products for an int8 cache, where one instruction multiplies unsigned by signed
// bytes. Queries are rounded to int8. Softmax weights, times their values' scales, are rounded to
// uint8 with a scale for each row and segment. segment.h has the interface.
//
// A block's keys, and its values, come in pieces of [8 steps][32 columns][4 inputs], ordered as in
// kv_cache.h. A piece of keys has 32 features as inputs and the tokens as columns, and its bytes
// have 128 added. A piece of values has the tokens as inputs and 32 features as columns.
#pragma once
#include <array>

#include "attention/kv_int8.h"
#include "attention/segment.h"
#include "threads.h"

class ByteProducts {
  static constexpr int kSteps = 8, kStepBytes = 4 * kPanel, kPieceBytes = kSteps * kStepBytes;
  static constexpr int kQueryBytes = Int8Codec::kMostFeatures;
  // A tile is up to kRows rows by the columns of two pieces.
  static constexpr int kRows = 6, kVectors = 2 * kPanelVectors;
  static constexpr int kAhead = 3;  // pairs of pieces that are being prefetched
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
    for_each_tile(segment.rows, [&]<int Rows>(int top) {
      alignas(64) float scores[Rows][kSegment];
      score<Rows>(scores, segment, buffers, top, pairs);
      weigh(scores[0], Rows, segment, buffers, top, states + top * geometry_.state_size());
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

  // Adds the products of rows of x, `Stride` apart, with `count` pairs of pieces.
  template <int Stride, bool XIsSigned, int Rows>
  ALWAYS_INLINE static void add_dots(Ints (&sums)[Rows][kVectors], const uint8_t* x,
                                     const Pair* pairs, int count, bool prefetches) {
    for (const Pair* end = pairs + count; pairs < end; pairs++) {
      const Pair own = *pairs, ahead = pairs[kAhead];
#pragma GCC unroll 2
      for (int at = 0; at < kPieceBytes; at += kStepBytes, x += 4) {
        if (prefetches) prefetch<kStepBytes>(ahead[0] + at), prefetch<kStepBytes>(ahead[1] + at);
        Bytes columns[kVectors];
        UNROLLED_FOR (int v = 0; v < kVectors; v++)
          columns[v] = load<Bytes>(own[v / kPanelVectors] + at + v % kPanelVectors * sizeof(Bytes));
        UNROLLED_FOR (int row = 0; row < Rows; row++) {
          const auto quad = Bytes(load<uint32_t>(x + row * Stride) - Words{});
          UNROLLED_FOR (int v = 0; v < kVectors; v++)
            sums[row][v] = in_register(XIsSigned ? dot_quads(columns[v], quad, sums[row][v])
                                                 : dot_quads(quad, columns[v], sums[row][v]));
        }
      }
    }
  }

  // The scores of a tile's rows, but for the queries' steps.
  template <int Rows>
  __attribute__((noinline)) void score(float (*scores)[kSegment], const CacheSegment& segment,
                                       const Buffers& buffers, int top, const Pair* keys) const {
    for (int block = 0; block < segment.blocks; block += 2, keys += pieces_) {
      Ints sums[Rows][kVectors];
      UNROLLED_FOR (int row = 0; row < Rows; row++)
        UNROLLED_FOR (int v = 0; v < kVectors; v++)
          sums[row][v] = buffers.offsets[top + row] - Ints{};
      add_dots<kQueryBytes, true>(sums, buffers.queries + top * kQueryBytes, keys, pieces_, !top);
      UNROLLED_FOR (int v = 0; v < kVectors; v++) {
        const int own = segment.table[std::min(block + v / kPanelVectors, segment.blocks - 1)];
        const Floats scale = load(codec_.scales_of(segment.head, Int8Codec::kKeys, own) +
                                  v % kPanelVectors * kLanes);
        UNROLLED_FOR (int row = 0; row < Rows; row++)
          store(scores[row] + block * kBlock + v * kLanes, to_floats(sums[row][v]) * scale);
      }
    }
  }

  // 2^(x * factor) for x <= 0, to 4 parts in a million. It is 0 below 2^-100, and NaN stays NaN.
  static Floats power_of_two(Floats x, Floats factor) {
    constexpr float kShift = 0x1.8p23f + 127;
    const Floats shifted = multiply_add(x, factor, splat(kShift));
    const Floats rest = multiply_add(x, factor, kShift - shifted);
    Floats series = splat(9.5700966e-3f);
    UNROLLED_FOR (float term : {5.5917860e-2f, 2.4024745e-1f, 6.9312182e-1f, 9.9999926e-1f})
      series = multiply_add(series, rest, splat(term));
    return shifted < kShift - 100 ? Floats{} : series * Floats(Words(shifted) << 23);
  }

  // From a tile's scores to its weights, and the ends of its states. Each pass covers all rows,
  // so that one row's reduction overlaps with the next row's work.
  __attribute__((noinline)) void weigh(float* scores, int rows, const CacheSegment& segment,
                                       const Buffers& buffers, int top, float* states) const {
    const int blocks = segment.blocks;
    const float* scales[kSegmentBlocks];
    for (int block = 0; block < blocks; block++)
      scales[block] = codec_.scales_of(segment.head, Int8Codec::kValues, segment.table[block]);
    float peaks[kRows], inverses[kRows];
    for (int row = 0; row < rows; row++)
      peaks[row] = segment.mask(scores + row * kSegment, top + row);
    for (int row = 0; row < rows; row++) {
      const float query_step = buffers.steps[top + row], peak = peaks[row];
      const Floats factor = splat(query_step * geometry_.scale * 1.44269504f);
      float *own = scores + row * kSegment, *state = states + row * geometry_.state_size();
      Floats total{};
      Ints sizes{};
      for (int block = 0; block < blocks; block++)
        UNROLLED_FOR (int i = 0; i < kBlock; i += kLanes, own += kLanes) {
          // A masked token has a weight of zero, and its scale may be anything, even NaN.
          const Floats weight = power_of_two(load(own) - peak, factor);
          const Floats scaled = weight != 0.f ? weight * load(scales[block] + i) : Floats{};
          total += weight, sizes = larger_size(sizes, Ints(abs_of(scaled)));
          store(own, scaled);
        }
      const float step = largest_size(sizes) * (1.f / 255) + 1e-35f;
      inverses[row] = 1 / step, geometry_.step(state) = step / kRotation;
      geometry_.peak(state) = peak == -FLT_MAX ? peak : peak * query_step;
      geometry_.mass(state) = sum_lanes(total);
    }
    for (int row = 0; row < rows; row++) {
      uint8_t* weights = buffers.weights + (top + row) * kSegment;
      const Floats inverse = splat(inverses[row]);
      for (int i = 0; i < blocks * kBlock; i += kLanes)
        store_whole(weights + i, load(scores + row * kSegment + i) * inverse);
    }
  }

  template <int Rows>
  __attribute__((noinline)) void add_values(float* states, int blocks, const uint8_t* weights,
                                            int top, int left, const Pair* values) const {
    Ints sums[Rows][kVectors] = {};
    add_dots<kSegment, false>(sums, weights + top * kSegment, values, blocks, !top);
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      float* state = states + (top + row) * geometry_.state_size();
      const float step = geometry_.step(state);
      UNROLLED_FOR (int v = 0; v < kVectors; v++)
        store(state + left + v * kLanes, to_floats(sums[row][v]) * step);
    }
  }

  uint8_t* const data_;
  const int pieces_;
  const int64_t half_bytes_;
  const Int8Codec codec_;
  const Geometry geometry_;
};
