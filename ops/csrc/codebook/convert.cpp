// Between a codebook weight's rows, as they are stored, and its panels (codebook.h).
#include "codebook/codebook.h"
#include "registry.h"
#include "threads.h"

namespace {

// Calls visit(offset in panels, is a fifth bit, offset in its plane's row) for each word of a row.
void for_each_word(const CodeLayout& layout, int64_t row, const auto& visit) {
  int64_t offset = layout.offset(row / kPanel) + row % kPanel * 4;
  for (int64_t unit = 0; unit < layout.padded / kUnitInputs; unit++, offset += kCodeUnitBytes) {
    UNROLLED_FOR (int stream = 0; stream < kNibbleStreams; stream++)
      visit(offset + stream * layout.stride, false, 4 * (kNibbleStreams * unit + stream));
    if (layout.bits == 5) visit(offset + kNibbleStreams * layout.stride, true, 4 * unit);
  }
}

void require_planes(const CodeLayout& layout, const Tensor& nibbles, const Tensor& fifth_bits) {
  const int64_t rows = nibbles.rows();
  require(nibbles.has_shape({rows, layout.padded / 2}) &&
              fifth_bits.has_shape({rows, (layout.bits - 4) * layout.padded / 8}),
          "a codebook weight's planes do not agree");
}

}  // namespace

// With 4 bits, `fifth_bits` has no columns.
void codes_to_panels(const Output& panels, const Tensor& nibbles, const Tensor& fifth_bits) {
  const int64_t outputs = nibbles.rows();
  const CodeLayout layout(panels, outputs, 2 * nibbles.width());
  require_planes(layout, nibbles, fifth_bits);
  uint8_t* target = panels.dense<uint8_t>();
  const uint8_t* planes[] = {nibbles.dense<uint8_t>(), fifth_bits.dense<uint8_t>()};
  const int64_t widths[] = {nibbles.width(), fifth_bits.width()};
  parallel_for(layout.panels, [&](int64_t panel) {
    for (int64_t row = panel * kPanel; row < std::min(outputs, (panel + 1) * kPanel); row++)
      for_each_word(layout, row, [&](int64_t offset, bool plane, int64_t in_row) {
        std::memcpy(target + offset, planes[plane] + row * widths[plane] + in_row, 4);
      });
  });
}
REGISTER_HELPER(codes_to_panels, Gil::kRelease);

// The rows `ids` of a scanned head, with the bits of ScannedHead.rows
// (ops/formats/scanned_head.py).
void restore_rows(const Output& out, const Tensor& panels, const Tensor& fine, const Tensor& scales,
                  const Tensor& levels, const Tensor& balance, const Tensor& centre,
                  const Tensor& ids) {
  const int64_t inputs = out.width();
  const CodeLayout layout(panels, fine.rows(), inputs);
  require(layout.bits == 4 && out.has_shape({ids.width(), inputs}) && levels.has_shape({16}) &&
              fine.width() == layout.padded / 2 && balance.has_shape({inputs}) &&
              scales.has_shape({layout.panels, layout.chunks(), kPanel}) &&
              centre.has_shape({inputs}),
          "restore_rows: shapes do not agree");
  const int32_t* id = checked_ids(ids, fine.rows());
  const uint8_t *upper = panels.dense<uint8_t>(), *lower = fine.dense<uint8_t>();
  const int8_t* level = levels.dense<int8_t>();
  const Bf16* all_scales = scales.dense<Bf16>();
  const float *factor = balance.dense<float>(), *middle = centre.dense<float>();
  float* results = out.dense<float>();
  parallel_for(ids.width(), [&](int64_t row) {
    std::vector<float> values(layout.padded);
    const uint8_t* own = lower + id[row] * fine.width();
    for_each_word(layout, id[row], [&](int64_t offset, bool, int64_t in_row) {
      for (int i = 0; i < 8; i++) {
        const auto code = [&](const uint8_t* word) { return word[i % 4] >> i / 4 * 4 & 15; };
        values[2 * in_row + i] = level[code(upper + offset)] + (code(own + in_row) - 7.5f) / 4;
      }
    });
    rotate(values.data(), layout.padded);
    const Bf16* scale = all_scales + id[row] / kPanel * layout.chunks() * kPanel + id[row] % kPanel;
    for (int64_t i = 0; i < inputs; i++)
      results[row * inputs + i] =
          values[i] * widen(scale[i / kChunk * kPanel]) * factor[i] + middle[i];
  });
}
REGISTER_KERNEL(restore_rows, Gil::kKeep);

// Each row of out is the rotation of (row - centre) * factors.
void rotate_rows(const Output& out, const Tensor& weight, const Tensor& centre,
                 const Tensor& factors) {
  const int64_t rows = weight.rows(), inputs = weight.width(), padded = round_up(inputs, kRotation);
  require(
      out.has_shape({rows, padded}) && centre.has_shape({inputs}) && factors.has_shape({inputs}),
      "rotate_rows: shapes do not agree");
  float* results = out.dense<float>();
  const float *middle = centre.dense<float>(), *factor = factors.dense<float>();
  const auto run = [&](const auto* source) {
    parallel_rows(rows, inputs, [&](int64_t row) {
      fill_rotated(results + row * padded, inputs, [&](int64_t i) {
        return (widen(source[row * inputs + i]) - middle[i]) * factor[i];
      });
    });
  };
  if (weight.holds<Bf16>())
    run(weight.dense<Bf16>());
  else
    run(weight.dense<float>());
}
REGISTER_HELPER(rotate_rows, Gil::kRelease);
