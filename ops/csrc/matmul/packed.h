// A weight matrix [outputs, inputs] packed into panels of 32 outputs, in one byte tensor.
// It exists only in memory, and only the instruction set that packed it can read it.
//
// bfloat16 weights take 12 bits and lose nothing. The high bytes (sign and 7 exponent bits) of a
// panel's weights nearly all fall in a window of 8 neighbouring values for each sign, so they fit
// in a nibble. A pair of lines takes 64 bytes from each of three streams: the first line's low
// bytes, the second's, and the nibbles of both. A pair with a weight outside the window is kept
// whole: the first line's high bytes replace the nibbles, and the second's go to the panel's notes.
#pragma once
#include "matmul/row_blocks.h"
#include "tensor.h"

// The position at which element `index` of a line is stored, so that zip_first and zip_last put
// the elements back in order.
constexpr int zipped_slot(int index) {
  constexpr int kBytes = sizeof(Bytes), kHalf = kBytes / 2;
  return index / kBytes * kBytes + index % kHalf / 8 * 16 + index % kBytes / kHalf * 8 + index % 8;
}

// Reads a bfloat16 panel. Its notes are the window's base (padded to 8 bytes), then a bit for each
// pair of lines, which is set if the pair is kept whole, then the high bytes that did not fit.
class CompactLines {
 public:
  using Each = Line<Bf16>;
  using Math = Each::Math;
  static constexpr int kStreams = 3, kStreamBytes = kLineSize / 2;
  static constexpr int64_t notes_bytes(int64_t lines) {
    return round_up(8 + ceil_div(lines, 16), 64);
  }

  // `streams` are at the line `first`, which is a multiple of 128.
  CompactLines(Streams<kStreams> streams, const uint8_t* notes, int64_t lines, int64_t first)
      : high_bytes_(notes[0]),
        streams_(streams),
        whole_bits_(notes + 8),
        spill_(notes + notes_bytes(lines)) {
    for (; first > 0; first -= 128, whole_bits_ += 8)
      spill_ += std::popcount(load<uint64_t>(whole_bits_)) * kLineSize;
    prefetch<1024>(spill_);  // this usually covers the next panel's notes too
  }

  auto upcoming() const { return streams_; }

  // Every call but a panel's last must take a multiple of 128 lines.
  ALWAYS_INLINE void each(int count, const auto& use) {
    for (; count > 0; count -= 128, whole_bits_ += 8) {
      uint64_t whole = load<uint64_t>(whole_bits_);
      for (int left = std::min(count, 128); left > 0; left -= 2, whole >>= 1) {
        streams_.prefetch();
        const auto third = [&](int offset)
                               ALWAYS_INLINE { return load<Bytes>(streams_[2] + offset); };
        if (whole & 1) [[unlikely]] {
          use(zip(streams_[0], third));
          use(zip(streams_[1],
                  [&](int offset) ALWAYS_INLINE { return load<Bytes>(spill_ + offset); }));
          spill_ += kLineSize;
        } else {
          use(zip(streams_[0],
                  [&](int offset) ALWAYS_INLINE { return high_bytes_(third(offset) & 15); }));
          use(zip(streams_[1],
                  [&](int offset) ALWAYS_INLINE { return high_bytes_(third(offset) >> 4); }));
        }
        streams_.next += kLineSize;
      }
    }
  }

 private:
  ALWAYS_INLINE static Line<Bf16> zip(const uint8_t* low_bytes, const auto& high_bytes_at) {
    Line<Bf16> line;
    UNROLLED_FOR (int v = 0; v < kPanelVectors / 2; v++) {
      const Bytes low = load<Bytes>(low_bytes + v * sizeof(Bytes)),
                  high = high_bytes_at(v * sizeof(Bytes));
      line.pairs[2 * v] = zip_first(low, high);
      line.pairs[2 * v + 1] = zip_last(low, high);
    }
    return line;
  }

  HighBytes high_bytes_;
  Streams<kStreams> streams_;
  const uint8_t *whole_bits_, *spill_;
};

// float32 panels have no notes.
struct FloatLines : DealtLines<Line<float>, kLineSize * sizeof(float)> {
  FloatLines(Streams<kStreams> streams, const uint8_t*, int64_t, int64_t) : DealtLines{streams} {}
};

// The tensor holds this header, the offset of each panel's notes as an int64, the streams, and
// the notes.
struct Packed {
  static constexpr int64_t kMagic = 0x636f72656c6d00 + kLanes;
  int64_t magic, outputs, inputs, is_bf16;

  static const Packed& of(const Tensor& tensor) {
    const auto* packed = reinterpret_cast<const Packed*>(tensor.dense<uint8_t>());
    require(tensor.width() >= int64_t(sizeof(Packed)) && packed->magic == kMagic,
            "expected a weight packed for this instruction set");
    return *packed;
  }

  int64_t panels() const { return ceil_div(outputs, kPanel); }
  int64_t lines() const { return round_up(inputs, 8) / 2; }
  int columns(int64_t panel) const { return std::min<int64_t>(kPanel, outputs - panel * kPanel); }

  // Where a panel starts in the first stream.
  int64_t panel_offset(int64_t panel) const {
    const int64_t line_bytes = is_bf16 ? CompactLines::kStreamBytes : FloatLines::kStreamBytes;
    return round_up(sizeof(Packed) + 8 * panels(), 64) + panel * lines() * line_bytes;
  }
  int64_t stride() const { return stream_stride(panel_offset(panels()) - panel_offset(0)); }
  int64_t streams_end() const {
    return panel_offset(0) + (is_bf16 ? CompactLines::kStreams : FloatLines::kStreams) * stride();
  }

  template <class Lines>
  Lines panel(int64_t index, int64_t first_line = 0) const {
    const auto* bytes = reinterpret_cast<const uint8_t*>(this);
    const auto* notes = reinterpret_cast<const int64_t*>(this + 1);
    const uint8_t* start = bytes + panel_offset(index) + first_line * Lines::kStreamBytes;
    return Lines({start, stride()}, bytes + notes[index], lines(), first_line);
  }

  // `multiply` on a range of a panel's chunks.
  template <class Lines>
  void multiply_range(Grid result, Grid work, const typename Lines::Math::Input* x, int rows,
                      int64_t index, ChunkRange range) const {
    const int64_t first = range.first * kChunkLines;
    Lines source = panel<Lines>(index, first);
    multiply(result, work, x + range.first * rows * kChunk, rows, source,
             std::min(lines(), range.end * kChunkLines) - first);
  }

  // Calls run.operator()<Lines>() with the type that reads these panels.
  void with_format(const auto& run) const {
    if (is_bf16)
      run.template operator()<CompactLines>();
    else
      run.template operator()<FloatLines>();
  }
};
