// Linear on a quantized weight. Each chunk of a row of x is rounded to int8 in steps of its own,
// so a row's bits do not depend on the other rows.
#include "kernels.h"
#include "quantized.h"
#include "row_blocks.h"

namespace {

struct ChunkTerms {
  float step;
  int32_t offset;                       // undoes the 128 in each weight's byte
  int16_t group_sums[kChunk / kGroup];  // only for a lone row
};

void quantize_row(const RowBlocks<int8_t>& blocks, int64_t row, ChunkTerms* terms, int64_t rows,
                  const float* x, const Quantized& weight) {
  thread_local Scratch scratch;
  float* steps = scratch.floats(weight.padded);
  fill_rotated(steps, weight.inputs, [&](int64_t i) { return x[i] * weight.balance[i]; });
  for (int64_t chunk = 0; chunk < weight.chunks; chunk++) {
    float* own = steps + chunk * kChunk;
    const float step = to_steps<true>(own, weight.chunk_size(chunk), 127);
    Floats sum{};
    for (int i = 0; i < weight.chunk_size(chunk); i += kLanes) sum += load(own + i);
    ChunkTerms& term = terms[chunk * rows + row] = {step, int32_t(-128 * sum_lanes(sum))};
    for (int i = 0; rows == 1 && i < weight.chunk_size(chunk); i += kGroup) {
      Floats group{};
      UNROLLED_FOR (int v = 0; v < kGroup; v += kLanes) group += load(own + i + v);
      term.group_sums[i / kGroup] = sum_lanes(group);
    }
  }
  blocks.set_row(row, steps);
}

// Scales one chunk's integer dot products, and adds them to the sums of the chunks before.
struct ScaledSums {
  Sums sums;
  const ChunkTerms* terms;  // [row]
  const float* scales;      // [column]
  Floats first(int row, int) const { return Floats(terms[row].offset - Ints{}); }
  void save(int row, int column, Floats dots) const {
    sums.save(row, column,
              multiply_add(to_floats(Ints(dots)), load(scales + column) * terms[row].step,
                           sums.first(row, column)));
  }
};

// A lone row meets the nibbles as they are, and each group's grid is applied to the result:
// x.(low + step n) = low sum(x) + step x.n. That is half the work, for the same integers.
// Bounded pairs keep both sum(x) and x.n within 16 bits.
void multiply_nibbles(const ScaledSums& sums, const int8_t* x, Int4Lines& source, int inputs) {
  Ints totals[kPanelVectors];
  UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) totals[v] = Ints(sums.first(0, 0));
  Int4Lines lines = source;  // a copy stays in registers
  for (int done = 0; done < inputs; done += 2 * kGroup, lines.groups += kUnitBytes) {
    prefetch<kUnitBytes>(lines.groups + 8 * kUnitBytes);
    Words dots[kPanelVectors] = {};  // two groups' x.n, side by side
    UNROLLED_FOR (int half = 0; half < 2; half++, lines.streams.next += kUnitBytes) {
      lines.streams.prefetch<kUnitBytes>();
      Ints lower[kPanelVectors] = {}, upper[kPanelVectors] = {};
      UNROLLED_FOR (int stream = 0; stream < Int4Lines::kStreams; stream++, x += 8) {
        const ByteLine packed = ByteLine::at(lines.streams[stream]);
        const Bytes first = Bytes(load<uint32_t>(x) - Words{}),
                    second = Bytes(load<uint32_t>(x + 4) - Words{});
        UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) {
          lower[v] = in_register(dot_quads(packed.quads[v] & 0x0f, first, lower[v]));
          upper[v] = in_register(dot_quads(packed.quads[v] & 0xf0, second, upper[v]));
        }
      }
      UNROLLED_FOR (int v = 0; v < kPanelVectors; v++)
        dots[v] |= (Words(lower[v] + (upper[v] >> 4)) & 0xffff) << 16 * half;
    }
    const Words group_sums = load<uint32_t>(sums.terms->group_sums + done / kGroup) - Words{};
    UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) {
      const Words grids = load<Words>(lines.groups + v * sizeof(Words));
      totals[v] = dot_pairs(Shorts(grids & 0x00ff00ff), Shorts(dots[v]), totals[v]);
      totals[v] = dot_pairs(Shorts(grids >> 8 & 0x00ff00ff), Shorts(group_sums), totals[v]);
    }
  }
  source = lines;
  UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) sums.save(0, v * kLanes, Floats(totals[v]));
}

}  // namespace

void integer_linear(const Tensor& out, const Tensor& x, const Tensor& codes, const Tensor& groups,
                    const Tensor& scales, const Tensor& balance, const Tensor& bias) {
  const Quantized weight(codes, groups, scales, balance, out.width());
  const Rows inputs(x);
  const int64_t rows = x.rows();
  require(x.width() == weight.inputs && out.rows() == rows, "linear: shapes do not agree");
  const Results results(out, bias);
  if (rows == 0) return;

  thread_local Scratch scratch;
  const RowBlocks<int8_t> blocks(rows, weight.padded, scratch);
  std::vector<ChunkTerms> terms(weight.chunks * rows);
  parallel_rows(rows, weight.inputs, [&](int64_t row) {
    std::vector<float> spare;
    quantize_row(blocks, row, terms.data(), rows, inputs.read(row, spare), weight);
  });
  results.fill(blocks, [&](Grid result, Grid work, int64_t block, int64_t panel) {
    const auto run = [&](auto lines) {
      const int height = blocks.height(block);
      for (int64_t chunk = 0; chunk < weight.chunks; chunk++) {
        const ScaledSums sums{{chunk ? work : Grid{}, chunk + 1 < weight.chunks ? work : result},
                              &terms[chunk * rows + blocks.first_row(block)],
                              weight.scales_of(panel, chunk)};
        prefetch<kUnitBytes>(sums.scales + kPanel);
        const int8_t* own = blocks.data(block) + chunk * height * kChunk;
        if constexpr (std::is_same_v<decltype(lines), Int4Lines>)
          if (rows == 1) {
            multiply_nibbles(sums, own, lines, weight.chunk_size(chunk));
            continue;
          }
        multiply_chunk(sums, own, height, lines, weight.chunk_size(chunk) / 4);
      }
    };
    const Streams<Int8Lines::kStreams> streams{weight.codes_of(panel), weight.stride};
    if (weight.groups)
      run(Int4Lines{streams, weight.groups_of(panel)});
    else
      run(Int8Lines{streams});
  });
}
