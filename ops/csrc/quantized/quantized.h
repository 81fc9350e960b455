// A weight matrix in 8 or 4 bits. ops/formats/integer.py reads the same tensors in torch.
//
// Each row is divided by `balance`, padded and rotated. Then each chunk of 256 inputs has a scale,
// and each weight a byte: weight = scale * (byte - 128). A slice holds four inputs of each column.
// int4 is a way to store those bytes: byte = low + step * nibble, in groups of 32 inputs.
//
//   codes   [4 streams][panel][unit][column][4], and a stream may end in padding.
//           A unit is one slice of int8, or two slices of int4.
//   groups  [panel][inputs / 64][column][step, low, step, low], empty for int8
//   scales  [panel][chunk][column]
#pragma once
#include "matmul/product.h"
#include "quantized/rounding.h"
#include "tensor.h"

constexpr int kUnitBytes = 4 * kPanel;
constexpr int kGroup = 32;

struct ByteMath {
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int kSteps = 1;
  static Ints accumulate(Floats a, Floats b, Ints sum) {
    return settled(dot_quads(Bytes(a), Bytes(b), sum));
  }
};

struct ByteSlice {
  using Math = ByteMath;
  Bytes quads[kPanelVectors];
  static ByteSlice at(const void* start, const void* = nullptr) {
    ByteSlice slice;
    UNROLLED_FOR (int v = 0; v < kPanelVectors; v++)
      slice.quads[v] = load<Bytes>(static_cast<const Bytes*>(start) + v);
    return slice;
  }
  Floats operand(int, int vector) const {
    return Floats(kSignedBytes ? quads[vector] ^ 128 : quads[vector]);
  }
};

using Int8Reader = InterleavedReader<ByteSlice, kUnitBytes>;

// A reader that expands int4 to bytes. Counts must be multiples of 16.
struct Int4Reader {
  using Each = ByteSlice;
  using Math = ByteMath;
  static constexpr int kStreams = Int8Reader::kStreams, kStreamBytes = Int8Reader::kStreamBytes / 2;
  Streams<kStreams> streams;
  const uint8_t* groups;

  auto upcoming() const { return streams; }
  ALWAYS_INLINE void each(int count, const auto& use) {
    for (; count > 0; count -= 16, groups += kUnitBytes) {
      prefetch<kUnitBytes>(groups + 8 * kUnitBytes);
      for (int shift = 0; shift < 32; shift += 16, streams.next += kUnitBytes) {
        streams.prefetch<kUnitBytes>();
        take_group(shift, use);
      }
    }
  }

 private:
  // No product exceeds 255, so one 16-bit multiplication scales two nibbles at once.
  ALWAYS_INLINE void take_group(int shift, const auto& use) const {
    Words steps[kPanelVectors], lows[kPanelVectors];
    UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) {
      const Words group = load<Words>(groups + v * sizeof(Words)) >> shift;
      const Words both = (group & 0xffff) | group << 16;
      steps[v] = both & 0x00ff00ff;
      lows[v] = (both & 0xff00ff00) | Words(Halves(both) >> 8);
    }
    UNROLLED_FOR (int stream = 0; stream < kStreams; stream++) {
      const ByteSlice packed = ByteSlice::at(streams[stream]);
      UNROLLED_FOR (int nibble = 0; nibble < 8; nibble += 4) {
        ByteSlice slice;
        UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) {
          const Words nibbles = Words(packed.quads[v]) >> nibble & 0x0f0f0f0f;
          slice.quads[v] = Bytes(Halves(nibbles) * Halves(steps[v])) + Bytes(lows[v]);
        }
        use(slice);
      }
    }
  }
};

// A view of the tensors above. Only quantize_weight, which takes them as Outputs, writes to it.
struct Quantized {
  uint8_t *codes, *groups;
  float* scales;
  const float* balance;
  int64_t stride, inputs, padded, chunks, panels, panel_bytes;  // panel_bytes is per stream

  Quantized(const Tensor& codes_, const Tensor& groups_, const Tensor& scales_,
            const Tensor& balance_, int64_t outputs)
      : codes(const_cast<uint8_t*>(codes_.dense<uint8_t>())),
        groups(groups_.has_shape({0}) ? nullptr : const_cast<uint8_t*>(groups_.dense<uint8_t>())),
        scales(const_cast<float*>(scales_.dense<float>())),
        balance(balance_.dense<float>()),
        stride(codes_.width()),
        inputs(balance_.width()),
        padded(round_up(inputs, kRotation)),
        chunks(ceil_div(inputs, kChunk)),
        panels(ceil_div(outputs, kPanel)),
        panel_bytes(padded / 4 * (groups ? Int4Reader::kStreamBytes : Int8Reader::kStreamBytes)) {
    require(inputs > 0 && balance_.rank == 1 && codes_.has_shape({Int8Reader::kStreams, stride}) &&
                stride >= panels * panel_bytes && scales_.has_shape({panels, chunks, kPanel}) &&
                (!groups || groups_.has_shape({panels, padded / kRotation, kPanel, 4})),
            "the tensors of a quantized weight do not agree");
  }

  int chunk_size(int64_t chunk) const { return std::min<int64_t>(kChunk, padded - chunk * kChunk); }
  uint8_t* codes_of(int64_t panel) const { return codes + panel * panel_bytes; }
  uint8_t* groups_of(int64_t panel) const {
    return groups + panel * padded / kRotation * kUnitBytes;
  }
  float* scales_of(int64_t panel, int64_t chunk) const {
    return scales + (panel * chunks + chunk) * kPanel;
  }
};
