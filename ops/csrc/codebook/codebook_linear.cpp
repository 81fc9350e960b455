// Linear on a codebook weight. Its dot products are exact integers, and its chunks are added in
// order without fused arithmetic, so the result has the same bits on every instruction set.
#include "codebook/codebook.h"
#include "matmul/matrix.h"
#include "quantized/matrix_unit.h"
#include "registry.h"

namespace {

constexpr int kBlockSlices = kRotation / 4;
constexpr int kChunkBlocks = kChunk / kRotation;

// The quantization parameters of one chunk of one row of x.
struct InputTerms {
  float step;
  int32_t starts[kChunkBlocks];  // they cancel kLevelOffset
};

// How the products of one block of 64 inputs are added to a chunk's total. `set_start` takes the
// sums of the first two and of the last two inputs of every slice of a block.
#ifdef CORELM_QUAD_DOT
struct BlockSum {
  static void set_start(InputTerms& terms, int block, int first, int last) {
    terms.starts[0] = (block ? terms.starts[0] : 0) - kLevelOffset * (first + last);
  }
  static Ints first_total(const InputTerms& terms) { return terms.starts[0] - Ints{}; }
  static Ints begin(const InputTerms&, int, Ints total) { return total; }
  static Ints add(Bytes levels, Bytes x, Ints sum) { return dot_quads(levels, x, sum); }
  static Ints end(Ints sum, Ints) { return sum; }
};
#else
// Without VNNI, widening each product to 32 bits would take as long as the product. So a block is
// added up in 16 bits, where partial sums may wrap. quantize_input ensures that the total fits.
struct BlockSum {
  static void set_start(InputTerms& terms, int block, int first, int last) {
    terms.starts[block] = uint16_t(-kLevelOffset * first) | uint32_t(-kLevelOffset * last) << 16;
  }
  static Ints first_total(const InputTerms&) { return Ints{}; }
  static Ints begin(const InputTerms& terms, int block, Ints) {
    return terms.starts[block] - Ints{};
  }
  static Ints add(Bytes levels, Bytes x, Ints sum) { return dot_byte_pairs(levels, x, sum); }
  static Ints end(Ints sum, Ints total) { return dot_pairs(Shorts(sum), Shorts{} + 1, total); }
};
#endif

// One chunk of a block of rows, times one chunk of a panel.
struct ChunkProduct {
  const int8_t* x;          // [row][kChunk]
  const InputTerms* terms;  // [row]
  const Bf16* scales;       // [column]
  Sums sums;
  int blocks;
};

template <int Bits>
struct Decoder {
  Bytes tables[2] = {};

  explicit Decoder(const int8_t* levels) {
    for (unsigned i = 0; i < sizeof(Bytes); i++)
      for (int half = 0; half < 1 << (Bits - 4); half++)
        tables[half][i] = levels[16 * half + i % 16] + kLevelOffset;
  }

  // The levels of one vector of a slice, in the block that `streams` start.
  ALWAYS_INLINE Bytes operator()(Streams<Bits> streams, int slice, int vector) const {
    const int offset = slice / 8 * kCodeUnitBytes + vector * sizeof(Bytes), field = slice % 8;
    const Words words = load<Words>(streams[field / 2] + offset);
    const Bytes nibbles = Bytes(words >> field % 2 * 4) & 15;
    if constexpr (Bits == 4) return look_up(tables[0], nibbles);
    const auto fifth = SignedBytes(load<Words>(streams[kNibbleStreams] + offset) << (7 - field));
    return fifth < 0 ? look_up(tables[1], nibbles) : look_up(tables[0], nibbles);
  }
};

inline Floats load_scales(const Bf16* scales) {
  using Narrow = Bf16 __attribute__((vector_size(2 * kLanes)));
  return Floats(__builtin_convertvector(load<Narrow>(scales), Words) << 16);
}

// Rows from `top`, and vectors from column `left`. levels(slice, vector) reads the current block,
// and next_block() moves on.
template <int Rows, int Vectors>
ALWAYS_INLINE inline void multiply_blocks(const ChunkProduct& chunk, int top, int left,
                                          const auto& levels, const auto& next_block) {
  const int8_t* x = chunk.x + top * kChunk;
  const InputTerms* terms = chunk.terms + top;
  Ints totals[Rows][Vectors];
  UNROLLED_FOR (int row = 0; row < Rows; row++)
    UNROLLED_FOR (int v = 0; v < Vectors; v++) totals[row][v] = BlockSum::first_total(terms[row]);
  for (int block = 0; block < chunk.blocks; block++, x += kRotation, next_block()) {
    Ints sums[Rows][Vectors];
    UNROLLED_FOR (int row = 0; row < Rows; row++)
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        sums[row][v] = BlockSum::begin(terms[row], block, totals[row][v]);
    UNROLLED_FOR (int slice = 0; slice < kBlockSlices; slice++)
      outer_product<Rows, Vectors>(
          [&](int row) ALWAYS_INLINE {
            return Bytes(load<uint32_t>(x + row * kChunk + 4 * slice) - Words{});
          },
          [&](int v) ALWAYS_INLINE { return levels(slice, v); },
          [&](int row, int v, Bytes quad, Bytes weights) ALWAYS_INLINE {
            sums[row][v] = settled(BlockSum::add(weights, quad, sums[row][v]));
          });
    UNROLLED_FOR (int row = 0; row < Rows; row++)
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        totals[row][v] = BlockSum::end(sums[row][v], totals[row][v]);
  }
  const Sums sums = chunk.sums;
  UNROLLED_FOR (int v = 0; v < Vectors; v++) {
    const int column = left + v * kLanes;
    const Floats scales = load_scales(chunk.scales + column);
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      const Floats part = to_floats(totals[row][v]) * (scales * terms[row].step);
      sums.save(top + row, column, sums.first(top + row, column) + part);
    }
  }
}

constexpr int kBlockBytes = kRotation / kUnitInputs * kCodeUnitBytes;  // in each stream

// Up to this many rows, storing the decoded levels would cost more than it saves.
constexpr int kFewRows = std::max(kDirectRows, 5);

// Uses each slice as it is decoded. If the sums of a whole panel would leave no registers for the
// lookup tables, it takes one micro-panel of columns at a time.
template <int Rows, int Bits>
void multiply_as_decoded(const ChunkProduct& chunk, const Decoder<Bits> decode,
                         const Streams<Bits> start) {
  constexpr int kVectors = Rows == 1 || (Rows == 2 && Bits == 4) ? std::min(kPanelVectors, 4) : 2;
  constexpr int kPartBytes = kVectors * sizeof(Bytes);
  for (int first = 0; first < kPanelVectors; first += kVectors) {
    Streams<Bits> streams{start.next + first * sizeof(Bytes), start.stride};
    const auto levels = [&](int slice, int vector) ALWAYS_INLINE {
      if (slice % 8 == 0 && vector == 0)
        streams.template prefetch<kPartBytes>(1024 + slice / 8 * kCodeUnitBytes);
      return decode(streams, slice, vector);
    };
    multiply_blocks<Rows, kVectors>(chunk, 0, first * kLanes, levels,
                                    [&] { streams.next += kBlockBytes; });
  }
}

using Shape = TileShape<int8_t>;

// One tile times a micro-panel of levels, [slice][vector]. It prefetches part of the next chunk.
template <int Rows>
__attribute__((noinline)) void multiply_micro_panel(const ChunkProduct& chunk, int top, int left,
                                                    const Bytes* micro_panel,
                                                    Streams<kNibbleStreams> ahead, int ahead_step) {
  const auto levels = [&](int slice, int vector) ALWAYS_INLINE {
    if (slice % 8 == 0 && vector == 0) ahead.prefetch(0), ahead.next += ahead_step;
    return micro_panel[Shape::kVectors * slice + vector];
  };
  multiply_blocks<Rows, Shape::kVectors>(chunk, top, left, levels,
                                         [&] { micro_panel += Shape::kVectors * kBlockSlices; });
}

// With many rows, arithmetic is the limit, so the chunk is decoded once for all of them.
template <int Bits>
void multiply_after_decoding(const ChunkProduct& chunk, int rows, const Decoder<Bits> decode,
                             Streams<Bits> streams) {
  constexpr int kVectors = Shape::kVectors;
  Bytes micro_panels[Shape::kPerPanel][kChunkBlocks * kBlockSlices * kVectors];
  for (int block = 0; block < chunk.blocks; block++, streams.next += kBlockBytes)
    UNROLLED_FOR (int slice = 0; slice < kBlockSlices; slice++)
      UNROLLED_FOR (int v = 0; v < kPanelVectors; v++)
        micro_panels[v / kVectors][kVectors * (block * kBlockSlices + slice) + v % kVectors] =
            decode(streams, slice, v);

  if constexpr (Bits == 5) prefetch<kChunkBlocks * kBlockBytes>(streams[kNibbleStreams]);
  const int tiles = ceil_div(rows, Shape::kRows), taller = rows % tiles, least = rows / tiles;
  const int ahead_step = std::min<int>(64, ceil_div(kBlockBytes / 2, tiles * Shape::kPerPanel));
  for (int micro_panel = 0; micro_panel < Shape::kPerPanel; micro_panel++)
    for (int tile = 0, row = 0; tile < tiles; tile++) {
      const int height = least + (tile < taller);
      const int left = micro_panel * kVectors * kLanes;
      with_rows<Shape::kRows>(height, [&]<int Rows>() {
        multiply_micro_panel<Rows>(chunk, row, left, micro_panels[micro_panel],
                                   {streams.next, streams.stride}, ahead_step);
      });
      row += height;
      streams.next += 2 * chunk.blocks * ahead_step;
    }
}

#ifdef CORELM_MATRIX_UNIT
template <int Bits>
void multiply_as_matrices(const ChunkProduct& chunk, int rows, const Decoder<Bits> decode,
                          Streams<Bits> streams) {
  DecodedChunk decoded;
  for (int block = 0; block < chunk.blocks; block++, streams.next += kBlockBytes) {
    streams.template prefetch<kBlockBytes>();
    UNROLLED_FOR (int slice = 0; slice < kBlockSlices; slice++)
      UNROLLED_FOR (int v = 0; v < kPanelVectors; v++)
        decoded[block * kBlockSlices + slice][v] = decode(streams, slice, v);
  }
  Floats scales[kPanelVectors];
  UNROLLED_FOR (int v = 0; v < kPanelVectors; v++)
    scales[v] = load_scales(chunk.scales + v * kLanes);
  const auto finish = [scales, terms = chunk.terms, sums = chunk.sums](int row,
                                                                       const int32_t* dots) {
    const Ints start = BlockSum::first_total(terms[row]);
    const float step = terms[row].step;
    UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) {
      const Floats part = to_floats(load<Ints>(dots + v * kLanes) + start) * (scales[v] * step);
      sums.save(row, v * kLanes, sums.first(row, v * kLanes) + part);
    }
  };
  multiply_on_matrix_unit(chunk.x, rows, decoded, chunk.blocks * kBlockSlices, streams,
                          kChunkBlocks * kBlockBytes, finish);
}
#endif

template <int Bits>
ALWAYS_INLINE inline void multiply_codes(const ChunkProduct& chunk, int rows,
                                         const Decoder<Bits>& decode, Streams<Bits> streams) {
#ifdef CORELM_MATRIX_UNIT
  if (rows >= MatrixUnit::kLeastRows) return multiply_as_matrices(chunk, rows, decode, streams);
#endif
  if (rows > kFewRows) return multiply_after_decoding(chunk, rows, decode, streams);
  with_rows<kFewRows>(rows, [&]<int Rows>() { multiply_as_decoded<Rows>(chunk, decode, streams); });
}

template <int Bits>
class CodebookMatrix : public Matrix {
 public:
  CodebookMatrix(int64_t outputs, const CodeLayout& layout, const Tensor& panels,
                 const Tensor& scales, const Tensor& levels, const Tensor& balance)
      : Matrix(outputs, balance.width(), kChunk + sizeof(InputTerms)),
        layout_(layout),
        codes_(panels.dense<uint8_t>()),
        scales_(scales.dense<Bf16>()),
        balance_(balance.dense<float>()),
        decode_(levels.dense<int8_t>()) {}

  void set_row(InputBlock x, int row, const float* source) const override {
    thread_local Scratch scratch;
    float *whole, *steps;
    scratch.divide(Slice(whole, layout_.padded), Slice(steps, layout_.chunks()));
    quantize_input(whole, steps, source, balance_, inputs);
    for (int64_t block = 0; block < layout_.padded / kRotation; block++, whole += kRotation) {
      const int64_t chunk = block / kChunkBlocks, place = block % kChunkBlocks;
      int8_t* bytes = x.inputs<int8_t>(chunk) + row * kChunk + place * kRotation;
      Floats sums{};
      UNROLLED_FOR (int i = 0; i < kRotation; i += kLanes)
        sums += load(whole + i), store_whole(bytes + i, load(whole + i));
      const Ints halves = __builtin_convertvector(sum_halves(sums), Ints);
      InputTerms& own = terms(x, chunk)[row];
      own.step = steps[chunk];
      BlockSum::set_start(own, place, int16_t(halves[0]), int16_t(halves[2]));
    }
  }

  void multiply(MatrixView result, MatrixView work, InputBlock x, int64_t panel,
                ChunkRange range) const override {
    Streams<Bits> streams{codes_ + layout_.offset(panel), layout_.stride};
    streams.next += range.first * kChunkBlocks * kBlockBytes;
    for (int64_t index = range.first; index < range.end;
         index++, streams.next += kChunkBlocks * kBlockBytes) {
      const ChunkProduct chunk{x.inputs<int8_t>(index), terms(x, index),
                               scales_ + (panel * layout_.chunks() + index) * kPanel,
                               range.sums(index, work, result),
                               layout_.chunk_size(index) / kRotation};
      prefetch<64>(chunk.scales + 4 * kPanel);
      multiply_codes(chunk, x.rows, decode_, streams);
    }
  }

  WeightStreams streams() const override {
    return {codes_, Bits, layout_.stride, layout_.offset(layout_.panels)};
  }

 private:
  InputTerms* terms(InputBlock x, int64_t chunk) const {
    return x.terms<InputTerms>(layout_.chunks()) + chunk * x.rows;
  }

  const CodeLayout layout_;
  const uint8_t* const codes_;
  const Bf16* const scales_;
  const float* const balance_;
  const Decoder<Bits> decode_;
};

}  // namespace

std::unique_ptr<Matrix> codebook_matrix(int64_t outputs, const Tensor& panels, const Tensor& scales,
                                        const Tensor& levels, const Tensor& balance) {
  const CodeLayout layout(panels, outputs, balance.width());
  require(scales.has_shape({layout.panels, layout.chunks(), kPanel}) &&
              levels.has_shape({1 << layout.bits}) && balance.rank == 1,
          "the tensors of a codebook weight do not agree");
  if (layout.bits == 4)
    return std::make_unique<CodebookMatrix<4>>(outputs, layout, panels, scales, levels, balance);
  return std::make_unique<CodebookMatrix<5>>(outputs, layout, panels, scales, levels, balance);
}

void codebook_linear(const Output& out, const Tensor& x, const Tensor& panels, const Tensor& scales,
                     const Tensor& levels, const Tensor& balance, const Tensor& bias) {
  apply_matrix(out, x, *codebook_matrix(out.width(), panels, scales, levels, balance), bias);
}
REGISTER_KERNEL(codebook_linear, Gil::kRelease, Fusion::kAfterPerToken);
