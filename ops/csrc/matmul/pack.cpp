// Writing the format of packed.h, and reading rows back from it.
#include <array>
#include <numeric>
#include <utility>

#include "matmul/packed.h"
#include "registry.h"
#include "threads.h"

namespace {

Packed describe(const Tensor& weight) {
  require(weight.rank == 2 && weight.shape[0] > 0 && weight.shape[1] > 0, "a weight is a matrix");
  return {Packed::kMagic, weight.shape[0], weight.shape[1], weight.holds<Bf16>()};
}

int64_t metadata_capacity(const Packed& packed) {
  return CompactReader::metadata_bytes(packed.slices()) + packed.slices() / 2 * kSliceSize;
}

// Transposes a panel's rows into slices. Padding columns repeat the last row, so they compress too.
template <class Stored>
void gather_slices(Stored* slices, const Stored* weight, const Packed& packed, int64_t panel) {
  const int64_t pairs = packed.inputs / 2;
  std::fill(slices + pairs * kSliceSize, slices + packed.slices() * kSliceSize, Stored{});
  for (int64_t start = 0; start <= pairs; start += 64)
    for (int column = 0; column < kPanel; column++) {
      const Stored* row =
          weight + std::min(panel * kPanel + column, packed.outputs - 1) * packed.inputs;
      for (int64_t slice = start; slice < std::min(start + 64, pairs); slice++)
        UNROLLED_FOR (int input = 0; input < 2; input++)
          slices[slice * kSliceSize + KSlice<Stored>::index(column, input)] =
              row[2 * slice + input];
      if (packed.inputs % 2)
        slices[pairs * kSliceSize + KSlice<Stored>::index(column, 0)] = row[2 * pairs];
    }
}

// Chooses the window of high bytes that covers most of a sample. Any choice is lossless.
uint8_t choose_base(const Bf16* weights, int64_t count) {
  std::array<int, 128> seen{};
  for (int64_t i = 0; i < count; i += 5) seen[weights[i] >> 8 & 127]++;
  int best = 0, most = 0;
  for (int base = 0; base <= 120; base++) {
    const int held = std::accumulate(&seen[base], &seen[base] + 8, 0);
    if (held > most) best = base, most = held;
  }
  return best;
}

// Splits a slice into its low and its high bytes, in the order of `zipped_slot`.
void split_slice(const Bf16* slice, uint8_t* __restrict low, uint8_t* __restrict high) {
  Bf16 ordered[kSliceSize];
  UNROLLED_FOR (int i = 0; i < kSliceSize; i += 8)
    std::copy_n(slice + i, 8, ordered + zipped_slot(i));
  for (int i = 0; i < kSliceSize; i++) low[i] = ordered[i], high[i] = ordered[i] >> 8;
}

// Returns false if a weight lies outside the window.
bool to_nibbles(uint8_t* __restrict target, const uint8_t (&high)[2][kSliceSize], uint8_t base) {
  uint8_t offsets_seen = 0;
  for (int i = 0; i < kSliceSize; i++) {
    const uint8_t first = (high[0][i] & 127) - base, second = (high[1][i] & 127) - base;
    target[i] = first | (high[0][i] >> 7 << 3) | second << 4 | (high[1][i] & 128);
    offsets_seen |= first | second;
  }
  return offsets_seen < 8;
}

// Both overloads write a panel's part of the streams, and return how many bytes of `metadata` it
// needs.
int64_t encode_panel(uint8_t* streams, int64_t stride, uint8_t* metadata, const Bf16* slices,
                     int64_t count) {
  uint8_t* spill = std::fill_n(metadata, CompactReader::metadata_bytes(count), 0);
  const uint8_t base = metadata[0] = choose_base(slices, count * kSliceSize);
  for (int64_t pair = 0; pair < count / 2; pair++, streams += kSliceSize) {
    uint8_t high[2][kSliceSize];
    for (int i = 0; i < 2; i++)
      split_slice(slices + (2 * pair + i) * kSliceSize, streams + i * stride, high[i]);
    if (to_nibbles(streams + 2 * stride, high, base)) continue;
    metadata[8 + pair / 8] |= 1 << pair % 8;
    std::copy_n(high[0], kSliceSize, streams + 2 * stride);
    spill = std::copy_n(high[1], kSliceSize, spill);
  }
  return spill - metadata;
}

int64_t encode_panel(uint8_t* streams, int64_t stride, uint8_t*, const float* slices,
                     int64_t count) {
  for (int64_t slice = 0; slice < count; slice++)
    std::memcpy(streams + FloatReader::offset_of(slice, stride), slices + slice * kSliceSize,
                kSliceSize * sizeof(float));
  return 0;
}

template <class Stored>
int64_t pack_panels(uint8_t* target, const Stored* weight, const Packed& packed) {
  auto* offsets = reinterpret_cast<int64_t*>(target + sizeof(Packed));
  int64_t end = packed.streams_end();
#pragma omp parallel
  {
    std::vector<Stored> slices(packed.slices() * kSliceSize);
    std::vector<uint8_t> metadata(metadata_capacity(packed));
#pragma omp for schedule(static)
    for (int64_t panel = 0; panel < packed.panels(); panel++) {
      gather_slices(slices.data(), weight, packed, panel);
      const int64_t size = encode_panel(target + packed.panel_offset(panel), packed.stride(),
                                        metadata.data(), slices.data(), packed.slices());
#pragma omp critical
      offsets[panel] = std::exchange(end, end + size);
      std::memcpy(target + offsets[panel], metadata.data(), size);
    }
  }
  return end;
}

}  // namespace

// The most bytes that pack_weight can write.
int64_t packed_capacity(const Tensor& weight) {
  const Packed packed = describe(weight);
  return packed.streams_end() + (packed.is_bf16 ? packed.panels() * metadata_capacity(packed) : 0);
}
REGISTER_HELPER(packed_capacity, Gil::kKeep);

// Returns how many bytes it wrote, which the tests check.
int64_t pack_weight(const Output& packed, const Tensor& weight) {
  require(packed.has_shape({packed_capacity(weight)}),
          "pack_weight: the buffer has the wrong size");
  const Packed header = describe(weight);
  uint8_t* target = packed.dense<uint8_t>();
  store(target, header);
  if (header.is_bf16) return pack_panels(target, weight.dense<Bf16>(), header);
  return pack_panels(target, weight.dense<float>(), header);
}
REGISTER_HELPER(pack_weight, Gil::kRelease);

void unpack_rows(const Output& out, const Tensor& packed, const Tensor& ids) {
  const Packed& weight = Packed::of(packed);
  const int64_t count = ids.width();
  require(ids.rank == 1 && out.has_shape({count, weight.inputs}),
          "unpack_rows: shapes do not agree");
  const int32_t* id = checked_ids(ids, weight.outputs);
  float* results = out.dense<float>();
  weight.with_format([&]<class Reader>() {
    parallel_for(count, [&](int64_t i) {
      const int column = id[i] % kPanel;
      float *next = results + i * weight.inputs, *end = next + weight.inputs;
      weight.panel<Reader>(id[i] / kPanel).each(weight.slices(), [&](const auto& slice) {
        for (int input = 0; input < 2 && next < end; input++)
          *next++ = slice.exact(input, column / kLanes)[column % kLanes];
      });
    });
  });
}
REGISTER_KERNEL(unpack_rows, Gil::kRelease);

// The same for a table that is not packed.
void copy_rows(const Output& out, const Tensor& table, const Tensor& ids) {
  const int64_t width = table.width();
  require(out.has_shape({ids.width(), width}), "copy_rows: shapes do not agree");
  const int32_t* id = checked_ids(ids, table.rows());
  float* results = out.dense<float>();
  const auto run = [&](const auto* source) {
    parallel_rows(ids.width(), width, [&](int64_t row) {
      for (int64_t i = 0; i < width; i++)
        results[row * width + i] = widen(source[id[row] * width + i]);
    });
  };
  if (table.holds<Bf16>())
    run(table.dense<Bf16>());
  else
    run(table.dense<float>());
}
REGISTER_KERNEL(copy_rows, Gil::kKeep);
