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

  // Calls use(i, weights) for each vector of what a row's lower bits add to its upper ones.
  ALWAYS_INLINE static void each(const uint8_t* row, int64_t inputs, const auto& use) {
    using Narrow = uint8_t __attribute__((vector_size(kLanes)));
    using Half = uint16_t __attribute__((vector_size(2 * kLanes)));
    for (int64_t start = 0; start < inputs; start += kChunk, row += kChunkBytes)
      UNROLLED_FOR (int span = 0; span < kChunk / 16; span++) {
        const Floats scale = scale_of(row, span);
        UNROLLED_FOR (int at = 16 * span; at < 16 * span + 16; at += kLanes) {
          const Half halves =
              __builtin_convertvector(load<Narrow>(row + kScaleBytes + at % kRun), Half);
          const Ints fields = __builtin_convertvector(halves, Ints) >> at / kRun * kBits;
          use(start + at, scale * to_floats((fields & ((1 << kBits) - 1)) - (1 << (kBits - 1))));
        }
      }
  }

  // Of 16 inputs.
  ALWAYS_INLINE static Floats scale_of(const uint8_t* chunk, int span) {
    const auto float16 = [&](int at) { return from_float16(load<uint16_t>(chunk + at) + Words{}); };
    return kBits == 2 ? float16(16) * float(int8_t(chunk[span])) : float16(span / 2 * 2);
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
        rounded_(x.rows() * padded_) {}

  // It is rounded as the scan rounds it.
  float set_row(int64_t row, const float* x) override {
    float* own = rounded_.data() + row * padded_;
    std::copy_n(x, inputs_, own);
    for (int64_t start = 0; start < inputs_; start += kGroupInputs) {
      const float step = to_steps(own + start, kGroupInputs, 127);
      for (int i = 0; i < kGroupInputs; i++) own[start + i] *= step;
    }
    return 0;
  }

  void add(int64_t row, std::span<const int32_t> tokens, float* logits) const override {
    for (const int32_t id : tokens)
      for (int64_t at = 0; at < row_bytes_ + 63; at += 64)
        prefetch<64>(bytes_ + id * row_bytes_ + at);
    const float* x = rounded_.data() + row * padded_;
    for (const int32_t id : tokens) {
      Floats sums[4] = {};
      Lower<Whole>::each(
          bytes_ + id * row_bytes_, inputs_, [&](int64_t i, Floats weights) ALWAYS_INLINE {
            sums[0] = multiply_add(weights, load(x + i), sums[0]);
            std::swap(sums[0], sums[1]), std::swap(sums[1], sums[2]), std::swap(sums[2], sums[3]);
          });
      logits[id] += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
  }

 private:
  const int64_t inputs_, padded_, row_bytes_;
  const uint8_t* const bytes_;
  std::vector<float> rounded_;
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
      float* row = values + index * inputs;
      Lower<Whole>::each(bytes + id[index] * lower.width(), inputs, [&](int64_t i, Floats weights) {
        if (i < inputs) store_some(row + i, load_some(row + i, inputs - i) + weights, inputs - i);
      });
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
