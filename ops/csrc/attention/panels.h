// Attention's products by matmul/product.h, for every cache but that of bytes.h. With an int8
// cache, queries and softmax weights are rounded to int16. segment.h has the interface.
#pragma once
#include "attention/kv_int8.h"
#include "attention/segment.h"
#include "powers.h"
#include "threads.h"

template <class Stored>
class PanelProducts {
  using Input = typename KSlice<Stored>::Math::Input;
  static constexpr int kAhead = PieceReader<Stored>::kAhead;
  static constexpr bool kIsInt8 = std::is_same_v<Stored, int8_t>;

 public:
  PanelProducts(const Output& cache, Geometry geometry, Int8Codec codec = {})
      : cache_{cache.dense<Stored>(), cache.shape[0], cache.shape[1], cache.width() / kPanel},
        codec_(codec),
        geometry_(geometry) {}

  void write(int block, int head, int token, const float* key, const float* value) const {
    if constexpr (kIsInt8) {
      float whole[2][Int8Codec::kMostFeatures];
      codec_.encode(whole, block, head, token, key, value);
      cache_.write(block, head, token, whole[0], whole[1], geometry_.padded);
    } else {
      cache_.write(block, head, token, key, value, geometry_.head_size);
    }
  }

  struct Buffers {
    float* scores;          // [row][kSegment]
    Input* narrow_weights;  // [row][kSegment], unless Input is float32
    Input* query;           // as `multiply` reads it
    float* query_steps;     // [row], for an int8 cache
  };

  Buffers buffers_for(int64_t rows) const {
    thread_local Scratch scratch;
    Buffers buffers;
    scratch.divide(Slice{buffers.scores, rows * kSegment},
                   Slice{buffers.narrow_weights, rows * kSegment},
                   Slice{buffers.query, rows * round_up(geometry_.padded, kChunk)},
                   Slice{buffers.query_steps, rows});
    return buffers;
  }

  void set_query(const Buffers& buffers, int rows, int row, const float* query, int head) const {
    if constexpr (kIsInt8) {
      float whole[Int8Codec::kMostFeatures];
      buffers.query_steps[row] = codec_.encode_query(whole, query, head, 32767);
      arrange_row(buffers.query, rows, row, whole, geometry_.padded, geometry_.padded);
    } else {
      arrange_row(buffers.query, rows, row, query, geometry_.head_size, geometry_.padded);
    }
  }

  void attend(const CacheSegment& segment, const Buffers& buffers, float* states) const {
    const int rows = segment.rows, blocks = segment.blocks, state_size = geometry_.state_size();
    // `run` is the number of blocks of values in one product. With few rows it is fastest to read
    // them in memory order, block by block. With many rows, long products gain more.
    const int run = rows <= 16 ? 1 : kSegmentBlocks;
    if constexpr (kIsInt8) codec_.prefetch(segment.table, blocks, segment.head);
    PieceReader<Stored> slices{list_pieces(segment, run), cache_.half_stride()};
    for (int block = 0; block < blocks; block++) {
      const MatrixView own{buffers.scores + block * kBlock, kSegment};
      multiply(own, own, buffers.query, rows, slices, geometry_.padded / 2);
    }

    // Softmax weights in float32 replace their scores. Narrower ones have an array of their own.
    Input* weights =
        sizeof(Input) < 4 ? buffers.narrow_weights : reinterpret_cast<Input*>(buffers.scores);
    for (int row = 0; row < rows; row++) {
      float *own = buffers.scores + row * kSegment, *state = states + row * state_size;
      if constexpr (kIsInt8) decode_scores(own, buffers.query_steps[row], segment);
      weigh(own, max_lanes(segment.mask(own, row, blocks * kBlock)), blocks * kBlock, state);
      if constexpr (kIsInt8)
        geometry_.step(state) = encode_weights(weights + row * kSegment, own, segment);
      else if constexpr (sizeof(Input) < 4)
        for (int i = 0; i < blocks * kBlock; i++)
          weights[row * kSegment + i] = narrow<Input>(own[i]);
    }
    for (int done = 0; done < segment.tokens; done += run * kBlock)
      for (int piece = 0; piece < cache_.pieces; piece++) {
        const MatrixView own{states + piece * kPanel, state_size};
        multiply_chunk(Sums{done ? own : MatrixView{}, own}, weights + done, rows, slices,
                       ceil_div(std::min(segment.tokens - done, run * kBlock), 2));
      }
    if constexpr (kIsInt8)
      for (int row = 0; row < rows; row++, states += state_size)
        for (int i = 0; i < geometry_.padded; i += kLanes)
          store(states + i, to_floats(load<Ints>(states + i)) * geometry_.step(states));
  }

  void decode(float* state, int head) const {
    if constexpr (kIsInt8) codec_.decode_values(state, head);
  }

 private:
  // Lists the segment's pieces in the order of their use, then the first ones of the next segment,
  // which are only prefetched.
  const Stored* const* list_pieces(const CacheSegment& segment, int run) const {
    thread_local std::vector<const Stored*> list;
    list.resize(2 * kSegmentBlocks * cache_.pieces + kAhead);
    const Stored** next = list.data();
    for (int block = 0; block < segment.blocks; block++)
      for (int piece = 0; piece < cache_.pieces; piece++)
        *next++ = cache_.keys(segment.table[block], segment.head, piece);
    for (int first = 0; first < segment.blocks; first += run)
      for (int piece = 0; piece < cache_.pieces; piece++)
        for (int block = first; block < std::min(segment.blocks, first + run); block++)
          *next++ = cache_.values(segment.table[block], segment.head, piece);
    for (int i = 0; i < kAhead; i++)
      *next++ = cache_.keys(segment.next_block, segment.head, i % cache_.pieces);
    return list.data();
  }

  // Turns scores into softmax weights in place, but leaves out the division by their sum.
  void weigh(float* scores, float peak, int width, float* state) const {
    const float scale = geometry_.scale;
    Floats total{};
    for (int i = 0; i < width; i += kLanes) {
      const Floats weight = exp_negative((load(scores + i) - peak) * scale);
      total += weight;
      store(scores + i, weight);
    }
    geometry_.peak(state) = peak;
    geometry_.mass(state) = sum_lanes(total);
  }

  void decode_scores(float* scores, float step, const CacheSegment& segment) const {
    for (int block = 0; block < segment.blocks; block++, scores += kBlock) {
      const float* scales = codec_.scales_of(segment.head, Int8Codec::kKeys, segment.table[block]);
      UNROLLED_FOR (int i = 0; i < kBlock; i += kLanes)
        store(scores + i, to_floats(load<Ints>(scores + i)) * (load(scales + i) * step));
    }
  }

  // Returns the factor that turns the product's integer sums into floats.
  // A masked token has a weight of zero, and its scale may be anything, even NaN.
  float encode_weights(int16_t* target, float* weights, const CacheSegment& segment) const {
    Floats largest{}, zero_if_finite{};
    for (int block = 0; block < segment.blocks; block++) {
      const float* scales =
          codec_.scales_of(segment.head, Int8Codec::kValues, segment.table[block]);
      UNROLLED_FOR (int i = 0; i < kBlock; i += kLanes) {
        const Floats weight = load(weights + block * kBlock + i);
        const Floats scaled = weight != 0.f ? weight * load(scales + i) : weight;
        largest = max_of(largest, scaled), zero_if_finite += scaled * 0.f;
        store(weights + block * kBlock + i, scaled);
      }
    }
    const float step = max_lanes(largest) / 32767 + 1e-30f, inverse = 1 / step;
    for (int i = 0; i < segment.blocks * kBlock; i += kLanes)
      store_whole(target + i, load(weights + i) * inverse);
    return (step + sum_lanes(zero_if_finite)) / kRotation;
  }

  const KvCache<Stored> cache_;
  const Int8Codec codec_;
  const Geometry geometry_;
};
