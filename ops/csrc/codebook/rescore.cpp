// The lower four bits of a head that we have quantized (ops/formats/scanned_head.py).
#include "codebook/codebook.h"
#include "head/rescoring.h"
#include "registry.h"

namespace {

// One row of x, quantized. Its inputs are split as a row's bytes split them into nibbles.
struct Input {
  std::vector<int8_t> low, high;   // padded with zeros to whole chunks
  std::vector<float> steps, sums;  // [chunk]

  void set(const float* x, const float* balance, int64_t inputs) {
    const int64_t padded = round_up(inputs, kRotation), chunks = ceil_div(padded, kChunk);
    std::vector<float> whole(padded);
    low.resize(chunks * kChunk / 2), high.resize(low.size());
    steps.resize(chunks), sums.resize(chunks);
    quantize_input(whole.data(), steps.data(), x, balance, inputs);
    for (int64_t i = 0; i < padded; i++) {
      const float value = whole[i] == whole[i] ? whole[i] : 0;  // its step is NaN instead
      (i % 8 < 4 ? low : high)[i / 8 * 4 + i % 4] = int32_t(std::clamp(value, -127.f, 127.f));
      sums[i / kChunk] += value;
    }
  }

  // `scales` steps by a panel for each chunk.
  float correction(const uint8_t* fine, int64_t bytes, const Bf16* scales) const {
    float total = 0;
    for (int64_t chunk = 0, i = 0; i < bytes; chunk++) {
      Ints dots{};
      for (; i < std::min(bytes, (chunk + 1) * kChunk / 2); i += sizeof(Bytes)) {
        Bytes codes{};
        if (i + int64_t(sizeof codes) <= bytes) [[likely]]
          codes = load<Bytes>(fine + i);
        else
          std::memcpy(&codes, fine + i, bytes - i);
        // With nibbles, no pair of products can overflow.
        dots = dot_quads(codes & 15, load<Bytes>(&low[i]), dots);
        dots = dot_quads(Bytes(Words(codes) >> 4) & 15, load<Bytes>(&high[i]), dots);
      }
      const float dot = sum_lanes(to_floats(dots));
      total += (dot - 7.5f * sums[chunk]) / 4 * (widen(scales[chunk * kPanel]) * steps[chunk]);
    }
    return total;
  }
};

class FineCodes : public LowerBits {
 public:
  FineCodes(const Tensor& x, const Tensor& fine, const Tensor& scales, const Tensor& balance,
            const Tensor& centre)
      : rows_(x.rows()),
        inputs_(x.width()),
        row_bytes_(fine.width()),
        chunks_(ceil_div(inputs_, kChunk)),
        codes_(fine.dense<uint8_t>()),
        scales_(scales.dense<Bf16>()),
        balance_(balance.dense<float>()),
        centre_(centre.dense<float>()) {}

  float set_row(int64_t row, const float* x) override {
    rows_[row].set(x, balance_, inputs_);
    double shift = 0;
    for (int64_t i = 0; i < inputs_; i++) shift += double(x[i]) * centre_[i];
    return shift;
  }

  void add(int64_t row, std::span<const int32_t> tokens, float* logits) const override {
    for (const int32_t id : tokens) {
      for (int64_t at = 0; at < row_bytes_; at += 64) prefetch<64>(codes_ + id * row_bytes_ + at);
      for (int64_t chunk = 0; chunk < chunks_; chunk++) prefetch<1>(scales_of(id) + chunk * kPanel);
    }
    for (const int32_t id : tokens)
      logits[id] += rows_[row].correction(codes_ + id * row_bytes_, row_bytes_, scales_of(id));
  }

 private:
  const Bf16* scales_of(int64_t id) const {
    return scales_ + id / kPanel * chunks_ * kPanel + id % kPanel;
  }

  std::vector<Input> rows_;
  const int64_t inputs_, row_bytes_, chunks_;
  const uint8_t* const codes_;
  const Bf16* const scales_;
  const float *const balance_, *const centre_;
};

}  // namespace

// `scales` are laid out as in codebook.h.
void rescore_logits(const Output& logits, const Tensor& x, const Tensor& fine, const Tensor& scales,
                    const Tensor& balance, const Tensor& centre, const Tensor& wanted,
                    const Tensor& required, int64_t least, int64_t most, float margin) {
  const int64_t inputs = x.width(), vocabulary = logits.width();
  require(balance.has_shape({inputs}) && centre.has_shape({inputs}) &&
              fine.has_shape({vocabulary, round_up(inputs, kRotation) / 2}) &&
              scales.has_shape({ceil_div(vocabulary, kPanel), ceil_div(inputs, kChunk), kPanel}),
          "rescore_logits: shapes do not agree");
  FineCodes lower(x, fine, scales, balance, centre);
  rescore(logits, x, lower, wanted, required, least, most, margin);
}
REGISTER_KERNEL(rescore_logits, Gil::kRelease);
