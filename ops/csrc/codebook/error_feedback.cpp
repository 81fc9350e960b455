// The inner loop of model/quantize/error_feedback.py. Each lane of a vector tries another scale.
#include "codebook/codebook.h"
#include "matmul/product.h"
#include "registry.h"
#include "threads.h"

namespace {

constexpr int kBlock = 4;    // inputs whose targets are summed together
constexpr int kVectors = 2;  // of trials at a time

// What all rows share.
struct Rounding {
  int64_t size;
  const float *feedback, *costs, *levels;
};

// One row, rounded at kVectors * kLanes scales.
struct Trials {
  Floats errors[kChunk][kVectors], losses[kVectors] = {};
  Ints places[kChunk][kVectors];

  Trials(const Rounding& rule, const float* weights, const float* targets, const float* scales) {
    Floats scale[kVectors], inverse[kVectors];
    UNROLLED_FOR (int v = 0; v < kVectors; v++)
      scale[v] = load(scales + v * kLanes), inverse[v] = 2.f / scale[v];
    for (int64_t first = rule.size - kBlock; first >= 0; first -= kBlock) {
      Floats aims[kBlock][kVectors];
      UNROLLED_FOR (int i = 0; i < kBlock; i++)
        UNROLLED_FOR (int v = 0; v < kVectors; v++) aims[i][v] = splat(targets[first + i]);
      const auto feed_back = [&](int64_t done, int count) ALWAYS_INLINE {
        const float* factors = rule.feedback + first * rule.size + done * kBlock;
        UNROLLED_FOR (int i = 0; i < count; i++)
          UNROLLED_FOR (int v = 0; v < kVectors; v++)
            aims[i][v] = multiply_add(errors[done][v], splat(factors[i]), aims[i][v]);
      };
      for (int64_t done = rule.size - 1; done >= first + kBlock; done--) feed_back(done, kBlock);
      UNROLLED_FOR (int i = kBlock - 1; i >= 0; i--) {
        UNROLLED_FOR (int v = 0; v < kVectors; v++) {
          const Ints place = places[first + i][v] = place_of(aims[i][v] * inverse[v]);
          Floats level;
          UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) level[lane] = rule.levels[place[lane]];
          const Floats value = level * scale[v], miss = aims[i][v] - value;
          errors[first + i][v] = weights[first + i] - value;
          losses[v] += miss * miss * rule.costs[first + i];
        }
        feed_back(first + i, i);
      }
    }
  }

  // As `table_places` in ops/formats/codebook_rounding.py. A scale of zero gives NaN, and place 0.
  static Ints place_of(Floats twice) {
    const Floats raised = max_of(twice + float(kPlaces / 2), Floats{});
    return __builtin_convertvector(-max_of(-raised, splat(1 - kPlaces)), Ints);
  }
};

}  // namespace

// Rounds each row of a chunk from its last input to its first, at each of the row's `scales`, and
// keeps the trial whose squared misses cost least. `chosen` gets that scale, and `errors` the
// weights less their rounded values.
//
// Input j aims at its target plus the sum over k > j of feedback[j / 4][k][j % 4] * errors[k].
// `nearest` and `levels` give the code and the level at each place of a codebook's table.
void round_chunk(const Output& codes, const Output& errors, const Output& chosen,
                 const Tensor& weights, const Tensor& targets, const Tensor& scales,
                 const Tensor& feedback, const Tensor& costs, const Tensor& nearest,
                 const Tensor& levels) {
  const int64_t rows = codes.rows(), size = codes.width(), trials = scales.width();
  require(size <= kChunk && size % kBlock == 0 && trials > 0 && trials % (kVectors * kLanes) == 0 &&
              errors.has_shape_of(codes) && weights.has_shape_of(codes) &&
              targets.has_shape_of(codes) && chosen.has_shape({rows}) &&
              scales.has_shape({rows, trials}) && costs.has_shape({size}) &&
              feedback.has_shape({size / kBlock, size, kBlock}) && nearest.has_shape({kPlaces}) &&
              levels.has_shape({kPlaces}),
          "round_chunk: shapes do not agree");
  const Rounding rule{size, feedback.dense<float>(), costs.dense<float>(), levels.dense<float>()};
  const float *weight = weights.dense<float>(), *target = targets.dense<float>();
  const float* all_scales = scales.dense<float>();
  const uint8_t* code_at = nearest.dense<uint8_t>();
  uint8_t* code = codes.dense<uint8_t>();
  float *error = errors.dense<float>(), *kept_scale = chosen.dense<float>();
  parallel_for(rows, [&](int64_t row) {
    float least = 0;
    for (int64_t first = 0; first < trials; first += kVectors * kLanes) {
      const float* scale = all_scales + row * trials + first;
      const Trials tried(rule, weight + row * size, target + row * size, scale);
      int best = -1;
      for (int trial = 0; trial < kVectors * kLanes; trial++)
        if (const float loss = tried.losses[trial / kLanes][trial % kLanes];
            first + trial == 0 || loss < least)
          least = loss, best = trial;
      if (best < 0) continue;
      kept_scale[row] = scale[best];
      for (int64_t i = 0; i < size; i++) {
        code[row * size + i] = code_at[tried.places[i][best / kLanes][best % kLanes]];
        error[row * size + i] = tried.errors[i][best / kLanes][best % kLanes];
      }
    }
  });
}
REGISTER_HELPER(round_chunk, Gil::kRelease);
