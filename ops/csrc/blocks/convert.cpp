// From blocks as they are stored to the kernels' layout (layout.h), and from that to rows.
#include "blocks/layout.h"
#include "registry.h"
#include "threads.h"

namespace {

template <class Type>
__attribute__((flatten)) void read_scales(ChunkScales& scales, const uint8_t* side) {
#pragma GCC unroll 4
  for (int v = 0; v < kPanelVectors; v++) {
    Scales own[kChunkGroups];  // a store could change `side`, for all that the compiler knows
    UNROLLED_FOR (int group = 0; group < kChunkGroups; group++)
      own[group] = Type::scales({side, v * kLanes}, group);
    UNROLLED_FOR (int group = 0; group < kChunkGroups; group++) {
      scales.of[group][v].first = own[group].first;
      if (Type::Codes::kSecond != Second::kNone) scales.of[group][v].second = own[group].second;
    }
  }
}

// Deals `Width` bits of each of a group's codes, from bit `low`, to one word in each of some units.
template <int Width>
void put_fields(const uint8_t* codes, int low, const auto& unit_at) {
  constexpr int kFields = 8 / Width;
  UNROLLED_FOR (int unit = 0; unit < Width; unit++) {
    uint32_t word = 0;
    UNROLLED_FOR (int field = 0; field < kFields; field++) {
      const uint32_t slice = load<uint32_t>(codes + 4 * (unit * kFields + field));
      word |= (slice >> low & 0x01010101u * ((1 << Width) - 1)) << field * Width;
    }
    store(unit_at(unit), word);
  }
}

template <class Type>
void pack_column(uint8_t* codes, int64_t stride, uint8_t* side, const Segment& segment,
                 int64_t panel, int column, const uint8_t* blocks) {
  constexpr int kBits = Type::Codes::kBits, kBlockGroups = Type::kInputs / kGroupInputs;
  for (int64_t chunk = 0; chunk * kChunkGroups < segment.groups; chunk++) {
    uint8_t* scales = side + segment.side_at(panel, chunk);
    uint8_t* upper = scales + segment.scale_bytes + 4 * column;
    uint8_t* words = codes + segment.codes_at(panel, chunk) + 4 * column;
    for (int group = 0; group < segment.groups_in(chunk); group++) {
      const uint8_t* block = blocks + (chunk * kChunkGroups + group) / kBlockGroups * Type::kBytes;
      for (int i = 0; i < Type::kScaleBytes && group % kBlockGroups == 0; i++) {
        const int at = group / kBlockGroups * Type::kScaleBytes + i;
        scales[ScaleBytes::offset(at, column)] = block[Type::kScalesAt + i];
      }
      uint8_t own[kGroupInputs];
      for (int half = 0; half < kGroupInputs; half += 16)  // so that the compiler vectorizes it
        for (int i = 0; i < 16; i++)
          own[half + i] = Type::code(block, group % kBlockGroups, half + i);
      put_fields<kBits == 8 ? 8 : 4>(own, 0, [&](int unit) {
        return words +
               (kBits == 8 ? unit / 2 * stride + unit % 2 * kBlockUnitBytes : unit * stride);
      });
      if constexpr (kBits % 4)
        put_fields<kBits % 4>(own, 4, [&](int unit) { return upper + unit * kBlockUnitBytes; });
      words += stream_bytes(kBits), upper += upper_bytes(kBits);
    }
  }
}

template <class Codes>
void read_row(float* row, int64_t inputs, Streams<kCodeStreams> codes, const uint8_t* side,
              const Segment& segment, Bytes table, int64_t id) {
  const int64_t panel = id / kPanel;
  const int vector = id % kPanel / kLanes, lane = id % kLanes;
  for (int64_t chunk = 0, input = 0; input < inputs; chunk++) {
    const uint8_t* own_side = side + segment.side_at(panel, chunk);
    ChunkScales scales;
    scale_reader(segment.type)(scales, own_side);
    GroupReader<Codes> reader{{codes.next + segment.codes_at(panel, chunk), codes.stride},
                              own_side + segment.scale_bytes,
                              table};
    for (int group = 0; group < segment.groups_in(chunk); group++, reader.next())
#pragma GCC unroll 1
      for (int slice = 0; slice < kGroupSlices; slice++) {
        const uint32_t levels = Words(reader(slice, vector))[lane];
        const Scales& own = scales.of[group][vector];
        const bool is_second = Codes::kSecond == Second::kHalfScale && slice >= kGroupSlices / 2;
        for (int j = 0; j < 4 && input < inputs; j++, input++) {
          const uint8_t byte = levels >> 8 * j;
          const int level = (kSignedBytes ? int8_t(byte) : byte) - reader.kOffset;
          row[input] = (is_second ? own.second : own.first)[lane] * level;
          if (Codes::kSecond == Second::kAddend) row[input] += own.second[lane];
        }
      }
  }
}

}  // namespace

ScaleReader scale_reader(int type) {
  ScaleReader reader = nullptr;
  with_block_type(type, [&]<class Type>() { reader = read_scales<Type>; });
  return reader;
}

int64_t block_stream_bytes(const Tensor& segments) {
  return stream_stride(BlockLayout(segments).code_bytes);
}
REGISTER_HELPER(block_stream_bytes, Gil::kKeep);

int64_t block_side_bytes(const Tensor& segments) { return BlockLayout(segments).side_bytes; }
REGISTER_HELPER(block_side_bytes, Gil::kKeep);

// Fills one segment from its `blocks`, [outputs][bytes]. `codes` and `side` must start as zeros.
void pack_blocks(const Output& codes, const Output& side, const Tensor& segments, int64_t index,
                 const Tensor& blocks) {
  const BlockLayout layout(codes, side, segments);
  require(index >= 0 && index < segments.rows(), "pack_blocks: there is no such segment");
  const Segment& segment = layout.segments[index];
  uint8_t *code_bytes = codes.dense<uint8_t>(), *side_bytes = side.dense<uint8_t>();
  const uint8_t* source = blocks.dense<uint8_t>();
  with_block_type(segment.type, [&]<class Type>() {
    require(blocks.has_shape({segment.rows, ceil_div(layout.inputs, Type::kInputs) * Type::kBytes}),
            "pack_blocks: the blocks do not have the segment's shape");
#pragma omp parallel for schedule(static)
    for (int64_t row = 0; row < segment.rows; row++) {
      const int64_t output = segment.first_row + row;
      pack_column<Type>(code_bytes, codes.width(), side_bytes, segment, output / kPanel,
                        output % kPanel, source + row * blocks.width());
    }
  });
}
REGISTER_HELPER(pack_blocks, Gil::kRelease);

void block_rows(const Output& out, const Tensor& codes, const Tensor& side, const Tensor& segments,
                const Tensor& order, const Tensor& ids) {
  const BlockLayout layout(codes, side, segments);
  require(out.has_shape({ids.width(), layout.inputs}), "block_rows: shapes do not agree");
  require(order.has_shape({0}), "block_rows: a table's inputs must be in order");
  const int32_t* id = checked_ids(ids, layout.outputs);
  const Streams<kCodeStreams> streams{codes.dense<uint8_t>(), codes.width()};
  const uint8_t* side_bytes = side.dense<uint8_t>();
  float* rows = out.dense<float>();
  parallel_for(ids.width(), [&](int64_t i) {
    const Segment& own =
        std::ranges::upper_bound(layout.segments, id[i], {}, &Segment::first_row)[-1];
    with_block_type(own.type, [&]<class Type>() {
      read_row<typename Type::Codes>(rows + i * layout.inputs, layout.inputs, streams, side_bytes,
                                     own, level_table<Type>(), id[i]);
    });
  });
}
REGISTER_KERNEL(block_rows, Gil::kRelease);

// The same from blocks as they are stored, [rows][bytes], for a table that stays in its file. Each
// row is first packed, as a matrix of that one row, which `segments` describes.
void stored_block_rows(const Output& out, const Tensor& blocks, const Tensor& segments,
                       const Tensor& ids) {
  const BlockLayout layout(segments);
  require(layout.outputs == 1 && out.has_shape({ids.width(), layout.inputs}),
          "stored_block_rows: shapes do not agree");
  const Segment& own = layout.segments[0];
  const int32_t* id = checked_ids(ids, blocks.rows());
  const uint8_t* source = blocks.dense<uint8_t>();
  float* rows = out.dense<float>();
  with_block_type(own.type, [&]<class Type>() {
    require(blocks.width() == ceil_div(layout.inputs, Type::kInputs) * Type::kBytes,
            "stored_block_rows: a row has the wrong length");
    parallel_for(ids.width(), [&](int64_t i) {
      thread_local std::vector<uint8_t> packed;
      const int64_t stride = layout.code_bytes;
      packed.resize(kCodeStreams * stride + layout.side_bytes);
      uint8_t *codes = packed.data(), *side = codes + kCodeStreams * stride;
      pack_column<Type>(codes, stride, side, own, 0, 0, source + id[i] * blocks.width());
      read_row<typename Type::Codes>(rows + i * layout.inputs, layout.inputs, {codes, stride}, side,
                                     own, level_table<Type>(), 0);
    });
  });
}
REGISTER_KERNEL(stored_block_rows, Gil::kRelease);
