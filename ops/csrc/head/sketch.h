// The head's weight in int8, with bounds on the rounding error. head.cpp defines w, s, q and e.
#pragma once
#include "matmul/packed.h"

using SketchReader = InterleavedReader<KSlice<int8_t>, kSliceSize>;

struct SketchHeader {
  float scale[kPanel];  // s
  float error[kPanel];  // at least |e|
  float norm[kPanel];   // at least |w| and |s q|
};

// A view of the sketch's bytes: the streams of slices, then a header for each panel.
// Only sketch_weight, which takes them as an Output, writes to it.
struct Sketch {
  uint8_t* data;
  int64_t slices, stride;

  Sketch(const uint8_t* data, const Packed& weight)
      : data(const_cast<uint8_t*>(data)),
        slices(weight.slices()),
        stride(stream_stride(weight.panels() * slices * SketchReader::kStreamBytes)) {}
  int64_t header_offset(int64_t panel) const {
    return SketchReader::kStreams * stride + panel * sizeof(SketchHeader);
  }
  SketchHeader& header(int64_t panel) const {
    return *reinterpret_cast<SketchHeader*>(data + header_offset(panel));
  }
  uint8_t* slice(int64_t panel, int64_t index) const {
    return data + SketchReader::offset_of(panel * slices + index, stride);
  }
};

// The size of a packed weight's sketch, in bytes.
inline int64_t sketch_capacity(const Tensor& packed) {
  const Packed& weight = Packed::of(packed);
  return Sketch(nullptr, weight).header_offset(weight.panels());
}

// An upper bound on a norm, given its sum of squares. It allows for rounding and underflow there.
inline float safe_norm(double squares) { return std::sqrt(squares) * 1.002 + 1e-15; }
