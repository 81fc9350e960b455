// A matrix of blocks (types.h) in the kernels' layout. It holds the same bits, in another order.
//
// The matrix is a stack of segments, each of one type. A segment has its own copy of every panel
// that it reaches into, with scales of zero in the columns of its neighbours.
//
// A unit is a word for each column of a panel. Field f of a word's byte j belongs to input 4 f + j,
// so one field of a unit is a slice. A group's nibbles fill one unit in each of four streams, and
// its bytes two. Fifth and sixth bits fill one or two more units, which lie with the scales.
//
//   segments  [segment][type, outputs, inputs] int32
//   codes     [4 streams][segment][panel][group][unit], and a stream may end in padding
//   side      [segment][panel][chunk]: the chunk's ScaleBytes, then [group][unit] of upper bits
#pragma once
#include "blocks/types.h"
#include "tensor.h"

constexpr int kBlockUnitBytes = 4 * kPanel;
constexpr int kCodeStreams = 4;
constexpr int kGroupSlices = kGroupInputs / 4;

// The bytes of one group of a panel: in each stream, and beside the scales.
constexpr int stream_bytes(int bits) { return (bits == 8 ? 2 : 1) * kBlockUnitBytes; }
constexpr int upper_bytes(int bits) { return bits % 4 * kBlockUnitBytes; }

struct ChunkScales {
  Scales of[kChunkGroups][kPanelVectors];
};

// Decodes the scales of a chunk of a panel. Those past the matrix's last group mean nothing.
using ScaleReader = void (*)(ChunkScales& scales, const uint8_t* side);
ScaleReader scale_reader(int type);

struct Segment {
  int type, bits, scale_bytes;  // those of a chunk of a panel
  int64_t first_row, rows, groups;
  int64_t code_offset, side_offset;

  int64_t first_panel() const { return first_row / kPanel; }
  int64_t end_panel() const { return ceil_div(first_row + rows, kPanel); }
  int groups_in(int64_t chunk) const {
    return std::min<int64_t>(kChunkGroups, groups - chunk * kChunkGroups);
  }
  int64_t codes_at(int64_t panel, int64_t chunk = 0) const {
    const int64_t before = (panel - first_panel()) * groups + chunk * kChunkGroups;
    return code_offset + before * stream_bytes(bits);
  }
  int64_t side_at(int64_t panel, int64_t chunk = 0) const {
    const int64_t panels = panel - first_panel(), chunks = ceil_div(groups, kChunkGroups);
    return side_offset + (panels * chunks + chunk) * scale_bytes +
           (panels * groups + chunk * kChunkGroups) * upper_bytes(bits);
  }
};

struct BlockLayout {
  std::vector<Segment> segments;
  int64_t outputs = 0, inputs = 0, code_bytes = 0, side_bytes = 0;  // code_bytes is per stream

  explicit BlockLayout(const Tensor& table) {
    require(table.rank == 2 && table.rows() > 0 && table.width() == 3, "blocks: bad segments");
    const int32_t* entry = table.dense<int32_t>();
    inputs = entry[2];
    for (int64_t index = 0; index < table.rows(); index++, entry += 3) {
      Segment own{entry[0],   0,         0, outputs, entry[1], ceil_div(inputs, kGroupInputs),
                  code_bytes, side_bytes};
      const bool is_known = with_block_type(own.type, [&]<class Type>() {
        own.bits = Type::Codes::kBits;
        own.scale_bytes = kChunk / Type::kInputs * Type::kScaleBytes * kPanel;
      });
      require(is_known && own.rows > 0 && inputs > 0 && entry[2] == inputs, "blocks: bad segments");
      outputs += own.rows;
      code_bytes = own.codes_at(own.end_panel()), side_bytes = own.side_at(own.end_panel());
      segments.push_back(own);
    }
  }

  BlockLayout(const Tensor& codes, const Tensor& side, const Tensor& table) : BlockLayout(table) {
    require(
        codes.has_shape({kCodeStreams, stream_stride(code_bytes)}) && side.has_shape({side_bytes}),
        "the tensors of a weight in blocks do not agree");
  }
};

// One group of a panel. Its levels are what dot_quads takes.
template <class Codes>
struct GroupReader {
  // The difference between these levels and the weights' own.
  static constexpr int kOffset = kSignedBytes && Codes::kLevelBits == 8 ? 0 : Codes::kOffset;
  Streams<kCodeStreams> streams;
  const uint8_t* upper;
  Bytes table;

  ALWAYS_INLINE Bytes operator()(int slice, int vector) const {
    const int at = vector * sizeof(Words);
    if constexpr (Codes::kBits == 8) {
      const Bytes bytes = load<Bytes>(streams[slice / 2] + slice % 2 * kBlockUnitBytes + at);
      return kSignedBytes ? bytes ^ 128 : bytes;
    }
    const Words low = load<Words>(streams[slice / 2] + at) >> slice % 2 * 4 & 0x0f0f0f0f;
    if constexpr (Codes::kHasTable) return look_up(table, Bytes(low));
    constexpr int kMore = Codes::kBits % 4;
    if constexpr (kMore == 0) return Bytes(low);
    const Words fields = load<Words>(upper + slice * kMore / 8 * kBlockUnitBytes + at);
    const int shift = slice * kMore % 8 - 4;
    const Words placed = shift < 0 ? fields << -shift : fields >> shift;
    return Bytes(low | (placed & 0x10101010u * ((1 << kMore) - 1)));
  }

  ALWAYS_INLINE void next() {
    streams.next += stream_bytes(Codes::kBits), upper += upper_bytes(Codes::kBits);
  }
};

// A type's table, repeated for look_up.
template <class Type>
Bytes level_table() {
  Bytes table{};
  if constexpr (Type::Codes::kHasTable)
    for (unsigned i = 0; i < sizeof(Bytes); i++)
      table[i] = Type::kTable[i % 16] + GroupReader<typename Type::Codes>::kOffset;
  return table;
}
