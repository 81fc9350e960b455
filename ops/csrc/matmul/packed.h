// A weight matrix [outputs, inputs] packed into panels of 32 outputs, in one byte tensor.
// It exists only in memory, and only the instruction set that packed it can read it.
//
// bfloat16 weights take 12 bits and lose nothing. The high bytes (sign and 7 exponent bits) of a
// panel's weights nearly all fall in a window of 8 neighbouring values for each sign, so they fit
// in a nibble. A pair of slices takes 64 bytes from each of three streams: the first slice's low
// bytes, the second's, and the nibbles of both. A pair with a weight outside the window is kept
// whole: the first slice's high bytes replace the nibbles, and the second's go to the panel's
// metadata.
#pragma once
#include "matmul/row_blocks.h"
#include "tensor.h"

// The position at which element `index` of a slice is stored, so that zip_first and zip_last put
// the elements back in order.
constexpr int zipped_slot(int index) {
  constexpr int kBytes = sizeof(Bytes), kHalf = kBytes / 2;
  return index / kBytes * kBytes + index % kHalf / 8 * 16 + index % kBytes / kHalf * 8 + index % 8;
}

// Reads a bfloat16 panel. Its metadata is the window's base (padded to 8 bytes), then a bit for
// each pair of slices, which is set if the pair is kept whole, then the high bytes that did not
// fit.
class CompactReader {
 public:
  using Each = KSlice<Bf16>;
  using Math = Each::Math;
  static constexpr int kStreams = 3, kStreamBytes = kSliceSize / 2;
  static constexpr int64_t metadata_bytes(int64_t slices) {
    return round_up(8 + ceil_div(slices, 16), 64);
  }

  // `streams` are at the slice `first`, which is a multiple of 128.
  CompactReader(Streams<kStreams> streams, const uint8_t* metadata, int64_t slices, int64_t first)
      : high_bytes_(metadata[0]),
        streams_(streams),
        whole_bits_(metadata + 8),
        spill_(metadata + metadata_bytes(slices)) {
    for (; first > 0; first -= 128, whole_bits_ += 8)
      spill_ += std::popcount(load<uint64_t>(whole_bits_)) * kSliceSize;
    prefetch<1024>(spill_);  // this usually covers the next panel's metadata too
  }

  auto upcoming() const { return streams_; }

  // Except at the end of a panel, each call must take a multiple of 128 slices.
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
          spill_ += kSliceSize;
        } else {
          use(zip(streams_[0],
                  [&](int offset) ALWAYS_INLINE { return high_bytes_(third(offset) & 15); }));
          use(zip(streams_[1],
                  [&](int offset) ALWAYS_INLINE { return high_bytes_(third(offset) >> 4); }));
        }
        streams_.next += kSliceSize;
      }
    }
  }

 private:
  ALWAYS_INLINE static KSlice<Bf16> zip(const uint8_t* low_bytes, const auto& high_bytes_at) {
    KSlice<Bf16> slice;
    UNROLLED_FOR (int v = 0; v < kPanelVectors / 2; v++) {
      const Bytes low = load<Bytes>(low_bytes + v * sizeof(Bytes)),
                  high = high_bytes_at(v * sizeof(Bytes));
      slice.pairs[2 * v] = zip_first(low, high);
      slice.pairs[2 * v + 1] = zip_last(low, high);
    }
    return slice;
  }

  HighBytes high_bytes_;
  Streams<kStreams> streams_;
  const uint8_t *whole_bits_, *spill_;
};

// float32 panels have no metadata.
struct FloatReader : InterleavedReader<KSlice<float>, kSliceSize * sizeof(float)> {
  FloatReader(Streams<kStreams> streams, const uint8_t*, int64_t, int64_t)
      : InterleavedReader{streams} {}
};

// The tensor holds this header, the offset of each panel's metadata as an int64, the streams, and
// the metadata.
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
  int64_t slices() const { return round_up(inputs, 8) / 2; }
  int columns(int64_t panel) const { return std::min<int64_t>(kPanel, outputs - panel * kPanel); }

  // Where a panel starts in the first stream.
  int64_t panel_offset(int64_t panel) const {
    const int64_t slice_bytes = is_bf16 ? CompactReader::kStreamBytes : FloatReader::kStreamBytes;
    return round_up(sizeof(Packed) + 8 * panels(), 64) + panel * slices() * slice_bytes;
  }
  int64_t stride() const { return stream_stride(panel_offset(panels()) - panel_offset(0)); }
  int64_t streams_end() const {
    return panel_offset(0) + (is_bf16 ? CompactReader::kStreams : FloatReader::kStreams) * stride();
  }

  template <class Reader>
  Reader panel(int64_t index, int64_t first_slice = 0) const {
    const auto* bytes = reinterpret_cast<const uint8_t*>(this);
    const auto* metadata = reinterpret_cast<const int64_t*>(this + 1);
    const uint8_t* start = bytes + panel_offset(index) + first_slice * Reader::kStreamBytes;
    return Reader({start, stride()}, bytes + metadata[index], slices(), first_slice);
  }

  // `multiply` on a range of a panel's chunks.
  template <class Reader>
  void multiply_range(MatrixView result, MatrixView work, const typename Reader::Math::Input* x,
                      int rows, int64_t index, ChunkRange range) const {
    const int64_t first = range.first * kChunkSlices;
    Reader source = panel<Reader>(index, first);
    multiply(result, work, x + range.first * rows * kChunk, rows, source,
             std::min(slices(), range.end * kChunkSlices) - first, range.start);
  }

  // Calls run.operator()<Reader>() with the type that reads these panels.
  void with_format(const auto& run) const {
    if (is_bf16)
      run.template operator()<CompactReader>();
    else
      run.template operator()<FloatReader>();
  }
};
