// The lower bits of a head in Q6_K or Q8_0, whose scan reads UpperBits (types.h).
//
//   lower  [token][chunk]: the chunk's scale bytes, and then its bits in runs of `kRun` bytes.
//          Field f of byte j belongs to input f * kRun + j.
#include "blocks/types.h"
#include "head/rescoring.h"
#include "quantized/rounding.h"
#include "registry.h"
#include "threads.h"

namespace {

template <class Whole>
struct Lower {
  static constexpr int kBits = UpperBits<Whole>::kLowerBits, kRun = kChunk * kBits / 8;
  static constexpr int kScaleBytes = kChunk / Whole::kInputs * Whole::kScaleBytes;
  static constexpr int kChunkBytes = kScaleBytes + kRun;

  static void pack(uint8_t* row, const uint8_t* blocks, int64_t inputs) {
    for (int64_t start = 0; start < inputs; start += kGroupInputs) {
      const uint8_t* block = blocks + start / Whole::kInputs * Whole::kBytes;
      uint8_t* chunk = row + start / kChunk * kChunkBytes;
      const int at = start % kChunk, group = at % Whole::kInputs / kGroupInputs;
      std::memcpy(chunk + at / Whole::kInputs * Whole::kScaleBytes, block + Whole::kScalesAt,
                  Whole::kScaleBytes);
      uint8_t own[kGroupInputs];
      for (int i = 0; i < kGroupInputs; i++) own[i] = Whole::code(block, group, i) % (1 << kBits);
      for (int i = 0; i < kGroupInputs; i++)
        chunk[kScaleBytes + at % kRun + i] |= own[i] << at / kRun * kBits;
    }
  }

  static constexpr int kSpans = kBits == 2 ? 16 : 8;  // of a chunk, each with its scale
  static constexpr int kHalfRange = 1 << (kBits - 1);
  using SpanScales = float[16];

  ALWAYS_INLINE static void read_scales(SpanScales& scales, const uint8_t* chunk) {
    if constexpr (kBits == 2) {
      const float unit = from_float16(load<uint16_t>(chunk + 16) + Words{})[0];
      for (int span = 0; span < kSpans; span++) scales[span] = unit * int8_t(chunk[span]);
    } else {  // it reads on into the bits, which is harmless
      UNROLLED_FOR (int span = 0; span < kSpans; span += kLanes)
        store(scales + span, load_float16(chunk + 2 * span));
    }
  }

  // The lower bits of a vector's worth of inputs, from input `at` of the chunk.
  ALWAYS_INLINE static Bytes levels(const uint8_t* chunk, int at) {
    const Words fields = load<Words>(chunk + kScaleBytes + at % kRun) >> at / kRun * kBits;
    return Bytes(fields & 0x01010101u * ((1 << kBits) - 1));
  }

  // Adds what a row's lower bits add to its upper ones.
  static void add_to_row(float* weights, const uint8_t* row, int64_t inputs) {
    for (int64_t start = 0; start < inputs; start += kChunk, row += kChunkBytes) {
      SpanScales scales;
      read_scales(scales, row);
      uint8_t own[kChunk];
      for (int at = 0; at < kChunk; at += sizeof(Bytes)) store(own + at, levels(row, at));
      for (int at = 0; at < std::min<int64_t>(kChunk, inputs - start); at++)
        weights[start + at] += scales[at * kSpans / kChunk] * (own[at] - kHalfRange);
    }
  }
};

template <class Run>
void with_lower(const Tensor& lower, int64_t type, int64_t inputs, const Run& run) {
  const auto checked = [&]<class Whole>(Whole) {
    require(type == Whole::kId && lower.rank == 2 &&
                lower.width() == ceil_div(inputs, kChunk) * Lower<Whole>::kChunkBytes,
            "a head's lower bits do not have its type and shape");
    run.template operator()<Whole>();
  };
  type == Q6_K::kId ? checked(Q6_K{}) : checked(Q8_0{});
}

template <class Whole>
class BlockLowerBits : public LowerBits {
 public:
  BlockLowerBits(const Tensor& x, const Tensor& lower)
      : inputs_(x.width()),
        padded_(round_up(inputs_, kChunk)),
        row_bytes_(lower.width()),
        bytes_(lower.dense<uint8_t>()),
        x_(x.rows() * padded_ / sizeof(Bytes)) {}

  // It is rounded as the scan rounds it.
  float set_row(int64_t row, const float* x) override {
    RoundedInputs* own = x_.data() + row * padded_ / sizeof(Bytes);
    for (int64_t start = 0; start < inputs_; start += kGroupInputs) {
      float whole[kGroupInputs] = {};
      std::copy_n(x + start, std::min<int64_t>(kGroupInputs, inputs_ - start), whole);
      const float step = to_steps(whole, kGroupInputs, 127);
      for (int i = 0; i < kGroupInputs; i++) {
        RoundedInputs& some = own[(start + i) / sizeof(Bytes)];
        const int at = (start + i) % sizeof(Bytes), value = step == step ? whole[i] : 0;
        some.whole[at] = value, some.steps[at / 4] = step;
        some.offsets[at / 4] -= Own::kHalfRange * value;
      }
    }
    return 0;
  }

  void add(int64_t row, std::span<const int32_t> tokens, float* logits) const override {
    constexpr size_t kAhead = 4;  // tokens
    for (size_t index = 0; index < tokens.size() + kAhead; index++) {
      for (int64_t at = 0; index < tokens.size() && at < row_bytes_ + 63; at += 64)
        prefetch<64>(bytes_ + tokens[index] * row_bytes_ + at);
      if (index < kAhead) continue;
      const int32_t id = tokens[index - kAhead];
      const RoundedInputs* x = x_.data() + row * padded_ / sizeof(Bytes);
      const uint8_t* chunk = bytes_ + id * row_bytes_;
      Floats sum{};
      for (int64_t start = 0; start < inputs_; start += kChunk, chunk += Own::kChunkBytes) {
        typename Own::SpanScales scales = {};
        Own::read_scales(scales, chunk);
        UNROLLED_FOR (int at = 0; at < kChunk; at += sizeof(Bytes), x++) {
          constexpr int kSpan = kChunk / Own::kSpans;
          const Floats scale = __builtin_shuffle(load(scales + at / kSpan / kLanes * kLanes),
                                                 (at + 4 * lane_numbers()) / kSpan % kLanes);
          const Ints dots = dot_quads(Own::levels(chunk, at), x->whole, x->offsets);
          sum = multiply_add(to_floats(dots), scale * x->steps, sum);
        }
      }
      logits[id] += sum_lanes(sum);
    }
  }

 private:
  using Own = Lower<Whole>;
  // Four inputs for each lane. An offset cancels half of the lower bits' range.
  struct RoundedInputs {
    Bytes whole;
    Ints offsets;
    Floats steps;
  };

  const int64_t inputs_, padded_, row_bytes_;
  const uint8_t* const bytes_;
  std::vector<RoundedInputs> x_;
};

}  // namespace

int64_t lower_chunk_bytes(int64_t type) {
  return type == Q6_K::kId ? Lower<Q6_K>::kChunkBytes : Lower<Q8_0>::kChunkBytes;
}
REGISTER_HELPER(lower_chunk_bytes, Gil::kKeep);

// `lower` must start as zeros.
void pack_lower_bits(const Output& lower, const Tensor& blocks, int64_t type, int64_t inputs) {
  uint8_t* target = lower.dense<uint8_t>();
  const uint8_t* source = blocks.dense<uint8_t>();
  with_lower(lower, type, inputs, [&]<class Whole>() {
    require(blocks.has_shape({lower.rows(), ceil_div(inputs, Whole::kInputs) * Whole::kBytes}),
            "pack_lower_bits: shapes do not agree");
    parallel_rows(lower.rows(), inputs, [&](int64_t row) {
      Lower<Whole>::pack(target + row * lower.width(), source + row * blocks.width(), inputs);
    });
  });
}
REGISTER_HELPER(pack_lower_bits, Gil::kRelease);

// Completes the `rows` that block_rows has read from the upper bits. The sums are exact.
void add_lower_bits(const Output& rows, const Tensor& lower, int64_t type, const Tensor& ids) {
  const int64_t inputs = rows.width();
  require(rows.has_shape({ids.width(), inputs}), "add_lower_bits: shapes do not agree");
  const int32_t* id = checked_ids(ids, lower.rows());
  const uint8_t* bytes = lower.dense<uint8_t>();
  float* values = rows.dense<float>();
  with_lower(lower, type, inputs, [&]<class Whole>() {
    parallel_rows(ids.width(), inputs, [&](int64_t index) {
      Lower<Whole>::add_to_row(values + index * inputs, bytes + id[index] * lower.width(), inputs);
    });
  });
}
REGISTER_KERNEL(add_lower_bits, Gil::kRelease);

void rescore_blocks(const Output& logits, const Tensor& x, const Tensor& lower, int64_t type,
                    const Tensor& wanted, const Tensor& required, int64_t least, int64_t most,
                    float margin) {
  require(lower.rows() == logits.width(), "rescore_blocks: shapes do not agree");
  with_lower(lower, type, x.width(), [&]<class Whole>() {
    BlockLowerBits<Whole> bits(x, lower);
    rescore(logits, x, bits, wanted, required, least, most, margin);
  });
}
REGISTER_KERNEL(rescore_blocks, Gil::kRelease);
