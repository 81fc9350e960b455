#include "head/rescoring.h"

#include "matmul/panel.h"
#include "threads.h"

namespace {

constexpr int kPanelsPerTask = 64;

// The largest of `count` logits whose bit is set. NaN counts as largest.
float largest_of(const float* logits, int count, uint32_t bits) {
  const Words lane_bits = Words(1 << lane_numbers());
  bits &= ~0u >> (kPanel - count);
  Floats most = splat(-INFINITY);
  UNROLLED_FOR (int i = 0; i < kPanel; i += kLanes) {
    const Floats some = load_some(logits + i, count - i);
    const Floats known = some == some ? some : splat(INFINITY);
    most = (lane_bits & bits >> i) != 0 ? max_of(most, known) : most;
  }
  return max_lanes(most);
}

// A bit for each of `count` logits, set if it is at least `threshold`.
uint32_t bits_at_least(const float* logits, int count, float threshold) {
  const Words lane_bits = Words(1 << lane_numbers());
  uint32_t bits = 0;
  UNROLLED_FOR (int i = 0; i < kPanel; i += kLanes) {
    const Words set = load_some(logits + i, count - i) >= threshold ? lane_bits : Words{};
    bits |= uint32_t(sum_lanes(to_floats(Ints(set)))) << i;
  }
  return bits;
}

int64_t count_at_least(const float* values, int64_t count, float threshold) {
  int32_t total = 0;
  for (int64_t i = 0; i < count; i++) total += values[i] >= threshold;
  return total;
}

// Bisects on the floats' bit patterns, ordered by value. Counting is vectorised, and
// std::nth_element is not.
float nth_largest(const float* values, int64_t count, int64_t rank) {
  const auto value_at = [](uint32_t key) {
    return std::bit_cast<float>(key >> 31 ? key ^ 1u << 31 : ~key);
  };
  uint32_t key = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const float trial = value_at(key | bit);
    const bool is_below_all = std::isnan(trial) && std::signbit(trial);
    if (is_below_all || count_at_least(values, count, trial) >= rank) key |= bit;
  }
  return value_at(key);
}

// The least logit that is rescored, from the maxima of the panels.
float find_threshold(const float* maxima, int64_t panels, int64_t least, int64_t most,
                     float margin) {
  if (panels < least) return -INFINITY;
  Floats best = splat(maxima[0]);
  for (int64_t i = 0; i < panels; i += kLanes)
    best =
        lane_numbers() < int(panels - i) ? max_of(best, load_some(maxima + i, panels - i)) : best;
  const float threshold = max_lanes(best) - margin;
  const int64_t within = count_at_least(maxima, panels, threshold);
  if (within < least) return nth_largest(maxima, panels, least);
  return within >= most ? nth_largest(maxima, panels, most) : threshold;
}

}  // namespace

void rescore(const Output& logits, const Tensor& x, LowerBits& lower, const Tensor& wanted,
             const Tensor& required, int64_t least, int64_t most, float margin) {
  const int64_t rows = x.rows(), vocabulary = logits.width(), panels = ceil_div(vocabulary, kPanel);
  require(logits.has_shape({rows, vocabulary}) && 0 < least && least <= most &&
              (wanted.has_shape({0}) || wanted.has_shape({rows, panels})) &&
              (required.has_shape({0}) || required.has_shape({rows, panels})),
          "rescore: shapes do not agree");
  const Rows source(x);
  float* all_logits = logits.dense<float>();
  const int32_t* masks = wanted.rank == 2 ? wanted.dense<int32_t>() : nullptr;
  const int32_t* required_masks = required.rank == 2 ? required.dense<int32_t>() : nullptr;
  const int64_t tasks = ceil_div(panels, kPanelsPerTask);
  const auto for_each_panel = [&](int64_t task, const auto& visit) {
    const int64_t row = task / tasks, first = task % tasks * kPanelsPerTask;
    for (int64_t panel = first; panel < std::min(panels, first + kPanelsPerTask); panel++)
      visit(row, panel, all_logits + row * vocabulary + panel * kPanel,
            std::min<int64_t>(kPanel, vocabulary - panel * kPanel),
            masks ? uint32_t(masks[row * panels + panel]) : 0);
  };

  thread_local Scratch scratch;
  float *maxima, *wanted_maxima;
  scratch.divide(Slice(maxima, rows * panels), Slice(wanted_maxima, rows * panels));
  parallel_for(rows * tasks, [&](int64_t task) {
    for_each_panel(task, [&](int64_t row, int64_t panel, float* own, int count, uint32_t mask) {
      maxima[row * panels + panel] = largest_of(own, count, ~0u);
      wanted_maxima[row * panels + panel] = mask ? largest_of(own, count, mask) : -INFINITY;
    });
  });

  struct RowPlan {
    float threshold, wanted_threshold, shift;
  };
  std::vector<RowPlan> plans(rows);
  parallel_for(rows, [&](int64_t row) {
    std::vector<float> spare;
    RowPlan& plan = plans[row];
    plan.shift = lower.set_row(row, source.read(row, spare));
    plan.threshold = find_threshold(maxima + row * panels, panels, least, most, margin);
    plan.wanted_threshold =
        masks ? find_threshold(wanted_maxima + row * panels, panels, least, most, margin)
              : INFINITY;
  });

  parallel_for(rows * tasks, [&](int64_t task) {
    const RowPlan& plan = plans[task / tasks];
    std::vector<int32_t> chosen;
    for_each_panel(task, [&](int64_t row, int64_t panel, float* own, int count, uint32_t mask) {
      uint32_t bits = required_masks ? required_masks[row * panels + panel] : 0;
      if (maxima[row * panels + panel] >= plan.threshold)
        bits |= bits_at_least(own, count, plan.threshold);
      if (mask && wanted_maxima[row * panels + panel] >= plan.wanted_threshold)
        bits |= mask & bits_at_least(own, count, plan.wanted_threshold);
      for (bits &= ~0u >> (kPanel - count); bits; bits &= bits - 1)
        chosen.push_back(panel * kPanel + std::countr_zero(bits));
      UNROLLED_FOR (int i = 0; i < kPanel; i += kLanes)
        store_some(own + i, load_some(own + i, count - i) + plan.shift, count - i);
    });
    lower.add(task / tasks, chosen, all_logits + task / tasks * vocabulary);
  });
}
