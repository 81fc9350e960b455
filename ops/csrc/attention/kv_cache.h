// The layout of one layer's paged KV cache. It is stored in the panels of matmul/panel.h, so
// attention reads it the way that linear reads weights.
//
// A block's keys are one panel, with tokens as columns. Its values are one panel for each 32
// features, with tokens as inputs. Both therefore come in pieces of 16 slices. The order is
// [head][keys, values][half of a slice][block][piece], so neighbouring blocks make two long
// streams.
#pragma once
#include "matmul/panel.h"

constexpr int kBlock = kPanel;  // tokens
constexpr int kPieceSlices = kPanel / 2;
constexpr int kHalfSlice = kSliceSize / 2;

template <class Stored>
struct KvCache {
  Stored* data;
  int64_t blocks, kv_heads;
  int64_t pieces;  // of keys, and of values, for one head in one block

  // The distance from a slice's first half to its second.
  int64_t half_stride() const { return blocks * pieces * kPieceSlices * kHalfSlice; }

  Stored* keys(int64_t block, int64_t head, int64_t piece) const {
    return data + head * 4 * half_stride() + (block * pieces + piece) * kPieceSlices * kHalfSlice;
  }
  Stored* values(int64_t block, int64_t head, int64_t piece) const {
    return keys(block, head, piece) + 2 * half_stride();
  }

  // A block may hold anything before it is written, NaN included. Products read whole slices, so
  // the padding is zeroed, and so is the next token's value where it shares this token's slice.
  void write(int64_t block, int64_t head, int token, const float* key, const float* value,
             int64_t head_size) const {
    const auto place = [&](int column, int input) {
      const int index = KSlice<Stored>::index(column, input);
      return index / kHalfSlice * half_stride() + index % kHalfSlice;
    };
    for (int64_t piece = 0; piece < pieces; piece++) {
      Stored key_part[kPanel] = {}, value_part[kPanel] = {};
      for (int i = 0; i < std::min<int64_t>(kPanel, head_size - piece * kPanel); i++) {
        key_part[i] = narrow<Stored>(key[piece * kPanel + i]);
        value_part[i] = narrow<Stored>(value[piece * kPanel + i]);
      }
      Stored* key_slice = keys(block, head, piece);
      for (int i = 0; i < kPanel; i += 2, key_slice += kHalfSlice) {
        key_slice[place(token, 0)] = key_part[i];
        key_slice[place(token, 1)] = key_part[i + 1];
      }
      Stored* value_slice = values(block, head, piece) + token / 2 * kHalfSlice;
      if constexpr (sizeof(Stored) == 4) {
        std::copy_n(value_part, kPanel, value_slice + place(0, token % 2));
        if (token % 2 == 0) std::fill_n(value_slice + place(0, 1), kPanel, 0.f);
      } else {
        for (int half = 0; half < 2; half++)
          interleave(value_slice + half * half_stride(), value_part + half * kPanel / 2, token % 2);
      }
    }
  }

 private:
  // Writes one token's values to half a slice, where two tokens alternate. Writing the first token
  // of the two also zeroes the second.
  static void interleave(Stored* half_slice, const Stored* values, bool are_second) {
    using Bits = std::make_unsigned_t<Stored>;
    using Pair = std::conditional_t<sizeof(Stored) == 1, uint16_t, uint32_t>;
    typedef Bits Singles __attribute__((vector_size(sizeof(Bits) * kPanel / 2)));
    typedef Pair Pairs __attribute__((vector_size(sizeof(Pair) * kPanel / 2)));
    Singles singles;
    Pairs pairs{};
    std::memcpy(&singles, values, sizeof singles);
    // Reading a fresh page before writing it would cost a second page fault.
    if (are_second) std::memcpy(&pairs, half_slice, sizeof pairs);
    const Pairs wide = __builtin_convertvector(singles, Pairs);
    pairs = (pairs & Bits(~0)) | wide << 8 * sizeof(Bits) * are_second;
    std::memcpy(half_slice, &pairs, sizeof pairs);
  }
};

// A panel reader that follows a list of pieces. For prefetching, the list must have kAhead more
// entries than are read.
template <class Stored>
struct PieceReader {
  using Each = KSlice<Stored>;
  using Math = typename Each::Math;
  static constexpr int kStreamBytes = kHalfSlice * sizeof(Stored);
  static constexpr int kAhead = std::max<int>(1, 4 / sizeof(Stored));  // pieces, 4 KiB together
  const Stored* const* next;
  int64_t half_stride;

  Streams<2> upcoming() const {
    return {reinterpret_cast<const uint8_t*>(*next), half_stride * int64_t(sizeof(Stored))};
  }

  // Each call starts at a new piece.
  ALWAYS_INLINE void each(int count, const auto& use) {
    for (; count > 0; count -= kPieceSlices) {
      Streams<2> halves = upcoming();
      const int64_t ahead = (next[kAhead] - *next) * sizeof(Stored);
      next++;
      for (int slice = std::min(count, kPieceSlices); slice > 0;
           slice--, halves.next += kStreamBytes) {
        halves.prefetch<kStreamBytes>(ahead);
        use(KSlice<Stored>::at(halves[0], halves[1]));
      }
    }
  }
};
