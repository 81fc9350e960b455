// Linear on a weight in blocks. Each group of a row of x is rounded to int8 with its own scale.
// A group's dot products are exact, and the groups are added in order, so a row's bits do not
// depend on the other rows.
#include <functional>

#include "blocks/layout.h"
#include "matmul/matrix.h"
#include "registry.h"

namespace {

constexpr int kGroupTileRows =
    kTileRows == 12 ? 6 : 4;  // integer and float sums share the registers
constexpr int kUndecodedRows = kPanelVectors == 2 ? 4 : 2;  // up to so many use levels as they come

// What the product needs of one chunk of one row of x, by group.
struct GroupTerms {
  float steps[kChunkGroups], sums[kChunkGroups];  // sums are of the rounded values
  int32_t minus_whole[kChunkGroups], minus_halves[kChunkGroups][2];  // they cancel an offset
};

// Rounds each group as to_steps does (quantized/rounding.h). A lane stands for half a group.
void round_chunk(int8_t* whole, GroupTerms& terms, const float* x) {
  constexpr int kHalf = kGroupInputs / 2;
  for (int first = 0; first < kChunkGroups;
       first += kLanes / 2, x += kLanes * kHalf, whole += kLanes * kHalf) {
    Ints sizes[kLanes] = {};
    UNROLLED_FOR (int i = 0; i < kLanes * kHalf; i += kLanes)
      sizes[i / kHalf] = larger_size(sizes[i / kHalf], Ints(abs_of(load(x + i))));
    UNROLLED_FOR (int i = 0; i < kLanes * kHalf; i += 16) fetch_ahead(x + i);
    const Floats of_halves = Floats(reduce_each(sizes, larger_size));
    const Floats largest = Floats(larger_size(Ints(of_halves), Ints(partner(of_halves, 1))));
    const Floats steps = largest / 127 + 1e-30f + largest * 0, inverses = 1 / steps;
    Floats sums[kLanes] = {};
    UNROLLED_FOR (int i = 0; i < kLanes * kHalf; i += kLanes) {
      const Floats values = rounded(load(x + i) * inverses[i / kHalf]);
      sums[i / kHalf] += values, store_whole(whole + i, values);
    }
    const Floats halves = reduce_each(sums, std::plus{}),
                 scaled = steps * (halves + partner(halves, 1));
    const Ints minus = __builtin_convertvector(steps == steps ? -halves : Floats{}, Ints);
    store(terms.minus_halves[first], minus);
    UNROLLED_FOR (int lane = 0; lane < kLanes; lane += 2) {
      const int group = first + lane / 2;
      terms.steps[group] = steps[lane], terms.sums[group] = scaled[lane];
      terms.minus_whole[group] = minus[lane] + minus[lane + 1];
    }
  }
}

// One chunk of a block of rows, times one chunk of a panel.
struct ChunkProduct {
  const int8_t* x;          // [row][kChunk]
  const GroupTerms* terms;  // [row]
  Sums sums;
  int rows, groups;
  Streams<kCodeStreams> codes;
  const uint8_t* upper;
  Bytes table;
  ChunkScales scales;
};

// Adds the dot products of `Count` slices from `first`.
template <int LevelBits, int Count, int Rows, int Vectors>
ALWAYS_INLINE inline void add_dots(Ints (&dots)[Rows][Vectors], const int8_t* x, int first,
                                   const auto& levels) {
  const auto add = [&](auto& sums, int slice, const auto& operand, const auto& dot) ALWAYS_INLINE {
    Bytes operands[Vectors];
    UNROLLED_FOR (int v = 0; v < Vectors; v++) operands[v] = operand(levels(slice, v));
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      const auto quad = Bytes(load<uint32_t>(x + row * kChunk + 4 * slice) - Words{});
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        sums[row][v] = in_register(dot(operands[v], quad, sums[row][v]));
    }
  };
#ifdef CORELM_QUAD_DOT
  UNROLLED_FOR (int slice = 0; slice < Count; slice++)
    add(dots, first + slice, std::identity{}, dot_quads);
#else
  // Sums are fastest in 16 bits, which hold a run of so many slices. Bytes go as two nibbles.
  constexpr int kRun = std::min(Count, 8 >> LevelBits % 4), kPlanes = LevelBits == 8 ? 2 : 1;
  UNROLLED_FOR (int plane = 0; plane < kPlanes; plane++)
    UNROLLED_FOR (int start = 0; start < Count; start += kRun) {
      const auto nibble = [&](Bytes all) ALWAYS_INLINE {
        return kPlanes == 1 ? all : Bytes(Words(all) >> 4 * plane) & 15;
      };
      // Without this, GCC keeps the operands of one plane for the next, and spills them.
      if (kPlanes > 1) asm volatile("" ::: "memory");
      Ints pairs[Rows][Vectors] = {};
      UNROLLED_FOR (int slice = 0; slice < kRun; slice++)
        add(pairs, first + start + slice, nibble, dot_byte_pairs);
      const Shorts factors = (Shorts{} + 1) << 4 * plane;
      UNROLLED_FOR (int row = 0; row < Rows; row++)
        UNROLLED_FOR (int v = 0; v < Vectors; v++)
          dots[row][v] = dot_pairs(Shorts(pairs[row][v]), factors, dots[row][v]);
    }
#endif
}

// Rows from `top`, and vectors from `left`. levels(slice, vector) reads the current group, and
// next_group() moves on.
template <class Codes, int Rows, int Vectors>
ALWAYS_INLINE inline void multiply_groups(const ChunkProduct& chunk, int top, int left,
                                          const auto& levels, const auto& next_group) {
  constexpr int kOffset = GroupReader<Codes>::kOffset;
  constexpr int kParts = Codes::kSecond == Second::kHalfScale ? 2 : 1,
                kCount = kGroupSlices / kParts;
  const int8_t* x = chunk.x + top * kChunk;
  const GroupTerms* terms = chunk.terms + top;
  const Sums ends = chunk.sums;
  Floats sums[Rows][Vectors];
  UNROLLED_FOR (int row = 0; row < Rows; row++)
    UNROLLED_FOR (int v = 0; v < Vectors; v++)
      sums[row][v] = ends.first(top + row, (left + v) * kLanes);
  for (int group = 0, count = chunk.groups; group < count;
       group++, x += kGroupInputs, next_group()) {
    const Scales* scales = chunk.scales.of[group] + left;
    UNROLLED_FOR (int part = 0; part < kParts; part++) {
      Ints dots[Rows][Vectors];
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        const GroupTerms& own = terms[row];
        const Ints minus =
            (kParts == 1 ? own.minus_whole[group] : own.minus_halves[group][part]) - Ints{};
        UNROLLED_FOR (int v = 0; v < Vectors; v++)
          dots[row][v] = kOffset ? in_register(minus) * kOffset : Ints{};
      }
      add_dots<Codes::kLevelBits, kCount>(dots, x, part * kCount, levels);
      UNROLLED_FOR (int row = 0; row < Rows; row++)
        UNROLLED_FOR (int v = 0; v < Vectors; v++) {
          const Floats scale =
              (part ? scales[v].second : scales[v].first) * terms[row].steps[group];
          sums[row][v] = multiply_add(to_floats(dots[row][v]), scale, sums[row][v]);
          if (Codes::kSecond == Second::kAddend)
            sums[row][v] =
                multiply_add(scales[v].second, splat(terms[row].sums[group]), sums[row][v]);
        }
    }
  }
  UNROLLED_FOR (int row = 0; row < Rows; row++)
    UNROLLED_FOR (int v = 0; v < Vectors; v++)
      ends.save(top + row, (left + v) * kLanes, sums[row][v]);
}

// With few rows, memory is the limit, so each slice is used as it is decoded.
template <class Codes, int Rows>
void multiply_as_decoded(const ChunkProduct& chunk) {
  constexpr int kVectors = Rows == 1 ? std::min(kPanelVectors, 4) : 2;
  for (int left = 0; left < kPanelVectors; left += kVectors) {
    GroupReader<Codes> reader{chunk.codes, chunk.upper, chunk.table};
    reader.streams.next += left * sizeof(Words), reader.upper += left * sizeof(Words);
    multiply_groups<Codes, Rows, kVectors>(chunk, 0, left, reader, [&]() ALWAYS_INLINE {
      if (left == 0) {
        reader.streams.template prefetch<stream_bytes(Codes::kBits)>(2048);
        prefetch<upper_bytes(Codes::kBits)>(reader.upper + 24 * upper_bytes(Codes::kBits));
      }
      reader.next();
    });
  }
}

// One tile times a micro-panel of decoded levels, [slice][2]. It prefetches part of the next chunk.
template <class Codes, int Rows>
__attribute__((noinline)) void multiply_micro_panel(const ChunkProduct& chunk, int top, int left,
                                                    const Bytes* decoded,
                                                    Streams<kCodeStreams> ahead, int ahead_step) {
  const auto levels = [&](int slice, int v) ALWAYS_INLINE { return decoded[2 * slice + v]; };
  multiply_groups<Codes, Rows, 2>(chunk, top, left, levels, [&]() ALWAYS_INLINE {
    ahead.prefetch<stream_bytes(Codes::kBits) / 2>(0), ahead.next += ahead_step;
    decoded += 2 * kGroupSlices;
  });
}

// With many rows, arithmetic is the limit, so the chunk is decoded once for all of them.
template <class Codes>
void multiply_after_decoding(const ChunkProduct& chunk) {
  Bytes decoded[kMicroPanels][kChunkGroups * kGroupSlices * 2];
  GroupReader<Codes> reader{chunk.codes, chunk.upper, chunk.table};
  for (int group = 0; group < chunk.groups; group++, reader.next()) {
    prefetch<upper_bytes(Codes::kBits)>(reader.upper + 12 * upper_bytes(Codes::kBits));
    UNROLLED_FOR (int slice = 0; slice < kGroupSlices; slice++)
      UNROLLED_FOR (int v = 0; v < kPanelVectors; v++)
        decoded[v / 2][2 * (group * kGroupSlices + slice) + v % 2] = reader(slice, v);
  }
  const int tiles = ceil_div(chunk.rows, kGroupTileRows);
  const int taller = chunk.rows % tiles, least = chunk.rows / tiles;
  const int ahead_step = ceil_div(stream_bytes(Codes::kBits), tiles * kMicroPanels);
  for (int micro_panel = 0; micro_panel < kMicroPanels; micro_panel++)
    for (int tile = 0, row = 0; tile < tiles; tile++) {
      const int height = least + (tile < taller);
      with_rows<kGroupTileRows, (kGroupTileRows + 1) / 2>(height, [&]<int Rows>() {
        multiply_micro_panel<Codes, Rows>(chunk, row, 2 * micro_panel, decoded[micro_panel],
                                          reader.streams, ahead_step);
      });
      row += height;
      reader.streams.next += chunk.groups * ahead_step;
    }
}

template <class Codes>
void multiply_codes(const ChunkProduct& chunk) {
  if (chunk.rows > kUndecodedRows) return multiply_after_decoding<Codes>(chunk);
  with_rows<kUndecodedRows>(chunk.rows,
                            [&]<int Rows>() { multiply_as_decoded<Codes, Rows>(chunk); });
}

// What a segment's type decides.
struct Routines {
  ScaleReader read_scales;
  void (*multiply)(const ChunkProduct&);
  Bytes table;
};

class BlockMatrix : public Matrix {
 public:
  BlockMatrix(BlockLayout layout, const Tensor& codes, const Tensor& side, const Tensor& order)
      : Matrix(layout.outputs, layout.inputs, kChunk + sizeof(GroupTerms)),
        segments_(std::move(layout.segments)),
        codes_{codes.dense<uint8_t>(), codes.width()},
        code_bytes_(layout.code_bytes),
        side_(side.dense<uint8_t>()),
        order_(order.width() ? checked_ids(order, inputs) : nullptr) {
    require(!order_ || order.width() == inputs, "blocks: the order must have every input");
    for (const Segment& segment : segments_)
      with_block_type(segment.type, [&]<class Type>() {
        static const Routines own{scale_reader(Type::kId), multiply_codes<typename Type::Codes>,
                                  level_table<Type>()};
        routines_.push_back(&own);
      });
  }

  void set_row(InputBlock x, int row, const float* source) const override {
    for (int64_t start = 0; start < inputs; start += kChunk) {
      alignas(64) float gathered[kChunk];
      const bool is_gathered = order_ || start + kChunk > inputs;
      for (int64_t i = start; is_gathered && i < start + kChunk; i++)
        gathered[i - start] = i < inputs ? source[order_ ? order_[i] : i] : 0;
      round_chunk(x.inputs<int8_t>(start / kChunk) + row * kChunk, terms(x, start / kChunk)[row],
                  is_gathered ? gathered : source + start);
    }
  }

  void multiply(MatrixView result, MatrixView work, InputBlock x, int64_t panel,
                ChunkRange range) const override {
    ChunkProduct chunk;
    chunk.rows = x.rows;
    for (size_t index = 0; index < segments_.size(); index++) {
      const Segment& segment = segments_[index];
      if (panel < segment.first_panel() || panel >= segment.end_panel()) continue;
      const bool is_first = segment.first_row <= panel * kPanel;
      const bool is_last =
          index + 1 == segments_.size() || segments_[index + 1].first_panel() > panel;
      chunk.table = routines_[index]->table;
      for (int64_t at = range.first; at < range.end; at++) {
        const uint8_t* side = side_ + segment.side_at(panel, at);
        const int64_t side_size = segment.scale_bytes + kChunkGroups * upper_bytes(segment.bits);
        for (int line = 0; line < segment.scale_bytes; line += 64)
          prefetch<64>(side + 3 * side_size + line);
        routines_[index]->read_scales(chunk.scales, side);
        chunk.x = x.inputs<int8_t>(at), chunk.terms = terms(x, at);
        chunk.sums = {at > range.first || !is_first ? work : range.start,
                      at + 1 < range.end || !is_last ? work : result};
        chunk.groups = segment.groups_in(at), chunk.upper = side + segment.scale_bytes;
        chunk.codes = {codes_.next + segment.codes_at(panel, at), codes_.stride};
        routines_[index]->multiply(chunk);
      }
    }
  }

  WeightStreams streams() const override {
    return {codes_.next, kCodeStreams, codes_.stride, code_bytes_};
  }

 private:
  GroupTerms* terms(InputBlock x, int64_t chunk) const {
    return x.terms<GroupTerms>(ceil_div(inputs, kChunk)) + chunk * x.rows;
  }

  const std::vector<Segment> segments_;
  std::vector<const Routines*> routines_;
  const Streams<kCodeStreams> codes_;
  const int64_t code_bytes_;  // of each stream
  const uint8_t* const side_;
  const int32_t* const order_;
};

}  // namespace

std::unique_ptr<Matrix> block_matrix(const Tensor& codes, const Tensor& side,
                                     const Tensor& segments, const Tensor& order) {
  return std::make_unique<BlockMatrix>(BlockLayout(codes, side, segments), codes, side, order);
}

// Column j of the weight meets input order[j]. An empty order means j itself.
void block_linear(const Output& out, const Tensor& x, const Tensor& codes, const Tensor& side,
                  const Tensor& segments, const Tensor& order, const Tensor& bias) {
  apply_matrix(out, x, *block_matrix(codes, side, segments, order), bias);
}
REGISTER_KERNEL(block_linear, Gil::kRelease, Fusion::kAfterPerToken);
