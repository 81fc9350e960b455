// Finds the k largest logits from an int8 copy of the head's weight (the sketch), and gives them
// the same bits as the full product would.
//
// Write a weight row as w = s q + e and the input as x = t p + d, with q and p integers. Then
//   w.x = s t (q.p) + (s q).d + e.x <= s t (q.p) + |s q| |d| + |e| |x|,
// and float32 rounding adds at most inputs * 2^-23 * |w| |x|. That bounds each logit from above.
// Every panel with a bound that reaches the k-th best exact logit is computed exactly.
// No other panel can hold one of the top k.
#include <numeric>

#include "head/sketch.h"
#include "registry.h"

namespace {

// The terms of the bound that depend on x. Each multiplies the SketchHeader array of its name.
struct Factors {
  float scale, error, norm;
};

template <class Input>
Factors quantize_row(const RowBlocks<int16_t>& blocks, int64_t row, const float* x, int64_t width) {
  const auto as_used = [](float value) { return double(widen(narrow<Input>(value))); };
  double largest = 0, sum = 0, squares = 0, residue = 0;
  for (int64_t i = 0; i < width; i++) {
    const double value = std::abs(as_used(x[i]));
    largest = std::max(largest, value), sum += value, squares += value * value;
  }
  // The second term keeps q.p within int32.
  const float scale = std::max({largest / 32000, sum * 127 / 2e9, 1e-15});
  blocks.set_row(row, x, [&](float value) {
    const double steps = std::isfinite(sum) ? std::rint(as_used(value) / scale) : 0;
    residue += (as_used(value) - steps * scale) * (as_used(value) - steps * scale);
    return int16_t(steps);
  });
  const float norm = safe_norm(squares), rest = safe_norm(residue);
  return {scale, norm, rest + (width + 16) * 0x1p-23f * (norm + rest)};
}

// The bitmask of allowed tokens. One word covers the 32 tokens of a panel.
struct Allowed {
  const int32_t* words;
  int64_t panels;
  uint32_t operator()(int64_t row, int64_t panel) const {
    return words ? words[row * panels + panel] : ~0u;
  }
};

// The highest upper bound among a panel's allowed logits. A bound that is NaN counts as infinity.
float panel_bound(const float* dots, const SketchHeader& header, Factors factors,
                  uint32_t allowed) {
  const Words lane_bits = Words(1 << lane_numbers());
  Floats most = splat(-INFINITY);
  UNROLLED_FOR (int i = 0; i < kPanel; i += kLanes) {
    const Floats dot = to_floats(load<Ints>(dots + i));
    const Floats bound = dot * load(header.scale + i) * factors.scale +
                         load(header.error + i) * factors.error +
                         load(header.norm + i) * factors.norm;
    const Floats known = bound == bound ? bound : splat(INFINITY);
    most = (lane_bits & allowed >> i) != 0 ? max_of(most, known) : most;
  }
  return max_lanes(most);
}

// Fills upper_bounds[row][panel].
template <class Input>
void scan(float* upper_bounds, const Tensor& x, const Packed& weight, const Sketch& sketch,
          Allowed allowed) {
  thread_local Scratch scratch;
  const Rows inputs(x);
  const RowBlocks<int16_t> blocks(x.rows(), weight.inputs, scratch);
  std::vector<Factors> factors(x.rows());
  parallel_for(x.rows(), [&](int64_t row) {
    std::vector<float> spare;
    factors[row] = quantize_row<Input>(blocks, row, inputs.read(row, spare), weight.inputs);
  });
  parallel_for(blocks.count() * weight.panels(), [&](int64_t task) {
    const int64_t block = task / weight.panels(), panel = task % weight.panels();
    const SketchHeader& header = sketch.header(panel);
    prefetch<sizeof header>(&header);
    SketchReader slices{{sketch.slice(panel, 0), sketch.stride}};
    alignas(64) float dots[kMostBlockRows][kPanel];
    multiply({dots[0], kPanel}, {dots[0], kPanel}, blocks.data(block), blocks.height(block), slices,
             weight.slices());
    for (int i = 0; i < blocks.height(block); i++) {
      const int64_t row = blocks.first_row(block) + i;
      upper_bounds[row * weight.panels() + panel] =
          panel_bound(dots[i], header, factors[row], allowed(row, panel));
    }
  });
}

struct Logit {
  float value;
  int32_t id;
  // NaN sorts first, so that it is noticed. Then come larger values, and the lower id wins a tie.
  bool operator<(const Logit& other) const {
    if (std::isnan(value) != std::isnan(other.value)) return std::isnan(value);
    return value > other.value || (!(value < other.value) && id < other.id);
  }
};

// One row's search: the panels to compute next, and the best logits so far.
struct Search {
  std::vector<int32_t> panels;
  std::vector<Logit> best;
};

// Computes each search's panels exactly, and leaves its k best in order. x is [row][padded inputs].
template <class Reader>
void rescore(std::vector<Search>& searches, const typename Reader::Math::Input* x,
             const Packed& weight, Allowed allowed, int64_t k) {
  struct Task {
    int64_t row, panel, slot;
  };
  std::vector<Task> tasks;
  for (size_t row = 0; row < searches.size(); row++) {
    int64_t slot = searches[row].best.size();
    for (const int32_t panel : searches[row].panels) {
      tasks.push_back({int64_t(row), panel, slot});
      slot += weight.columns(panel);
    }
    searches[row].best.resize(slot);
  }
  parallel_for(tasks.size(), [&](int64_t index) {
    const auto [row, panel, slot] = tasks[index];
    alignas(64) float sums[kPanel];
    InputParts(weight.outputs, weight.inputs)
        .add_up({sums, kPanel}, 1, [&](MatrixView result, MatrixView work, ChunkRange range) {
          weight.multiply_range<Reader>(result, work, x + row * round_up(weight.inputs, kChunk), 1,
                                        panel, range);
        });
    for (int column = 0; column < weight.columns(panel); column++)
      searches[row].best[slot + column] = {
          allowed(row, panel) >> column & 1 ? sums[column] : -INFINITY,
          int32_t(panel * kPanel + column)};
  });
  parallel_for(searches.size(), [&](int64_t row) {
    std::vector<Logit>& best = searches[row].best;
    std::partial_sort(best.begin(), best.begin() + k, best.end());
    best.resize(k);
  });
}

template <class Reader>
std::vector<Search> search(const Tensor& x, const Packed& weight, const Sketch& sketch,
                           Allowed allowed, int64_t k) {
  using Input = typename Reader::Math::Input;
  const int64_t rows = x.rows(), panels = weight.panels(), padded = round_up(weight.inputs, kChunk);
  thread_local Scratch scratch;
  Input* arranged;      // x, as `multiply` reads it
  float* upper_bounds;  // [row][panel]
  scratch.divide(Slice{arranged, rows * padded}, Slice{upper_bounds, rows * panels});
  scan<Input>(upper_bounds, x, weight, sketch, allowed);

  // First compute the k panels with the highest bounds. Their k-th best logit is the threshold.
  const Rows inputs(x);
  std::vector<Search> searches(rows);
  parallel_for(rows, [&](int64_t row) {
    std::vector<float> spare;
    arrange_row(arranged + row * padded, 1, 0, inputs.read(row, spare), weight.inputs, padded);
    const float* upper = upper_bounds + row * panels;
    std::vector<int32_t>& chosen = searches[row].panels;
    chosen.resize(panels);
    std::iota(chosen.begin(), chosen.end(), 0);
    std::partial_sort(chosen.begin(), chosen.begin() + std::min(k, panels), chosen.end(),
                      [&](int32_t a, int32_t b) { return upper[a] > upper[b]; });
    chosen.resize(std::min(k, panels));
  });
  rescore<Reader>(searches, arranged, weight, allowed, k);

  // Then compute every other panel whose upper bound reaches that threshold.
  parallel_for(rows, [&](int64_t row) {
    float* upper = upper_bounds + row * panels;
    Search& search = searches[row];
    for (const int32_t done : search.panels) upper[done] = NAN;
    search.panels.clear();
    const float last = search.best.back().value, threshold = std::isnan(last) ? INFINITY : last;
    for (int32_t panel = 0; panel < panels; panel++)
      if (upper[panel] >= threshold && allowed(row, panel)) search.panels.push_back(panel);
  });
  rescore<Reader>(searches, arranged, weight, allowed, k);
  return searches;
}

}  // namespace

// `allowed` is empty, or has a bit for each row and token. A token whose bit is clear counts as
// minus infinity.
void top_logits(const Output& values, const Output& ids, const Tensor& x, const Tensor& packed,
                const Tensor& sketch, const Tensor& allowed) {
  const Packed& weight = Packed::of(packed);
  const int64_t rows = x.rows(), k = values.width();
  require(x.has_shape({rows, weight.inputs}) && values.has_shape({rows, k}) &&
              ids.has_shape_of(values) && k >= 1 && k <= weight.outputs &&
              sketch.has_shape({sketch_capacity(packed)}) &&
              (allowed.has_shape({0}) || allowed.has_shape({rows, weight.panels()})),
          "top_logits: shapes do not agree");
  float* best_values = values.dense<float>();
  int32_t* best_ids = ids.dense<int32_t>();
  const Allowed bits{allowed.rank == 2 ? allowed.dense<int32_t>() : nullptr, weight.panels()};
  if (rows == 0) return;
  weight.with_format([&]<class Reader>() {
    for (const Search& found :
         search<Reader>(x, weight, Sketch(sketch.dense<uint8_t>(), weight), bits, k))
      for (const Logit& logit : found.best) *best_values++ = logit.value, *best_ids++ = logit.id;
  });
}
REGISTER_KERNEL(top_logits, Gil::kRelease);
