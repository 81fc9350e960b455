// One row's draw. The token with the largest scaled logit plus Gumbel noise wins, among those that
// top_k, min_p and top_p keep.
#pragma once
#include <vector>

#include "powers.h"
#include "sampling/noise.h"

constexpr int kSegment = 2048;  // tokens in a task; sums are taken by segment, and then in order

struct Token {
  float logit = -INFINITY;
  int32_t id = INT32_MAX;
  // The order of rank: larger logits first, and the lower id wins a tie.
  bool operator<(const Token& other) const {
    return logit > other.logit || (logit == other.logit && id < other.id);
  }
};

struct Candidate {
  Token token;
  double score = -INFINITY;
  void keep_better(const Candidate& other) {
    if (other.score > score || (other.score == score && other.token.id < token.id)) *this = other;
  }
};

// A task's results for its segment.
struct alignas(64) Segment {
  Floats peaks;  // the largest logit of each lane
  float peak, mass;
  Candidate winner;
  bool is_broken;  // it has a NaN, or +infinity
};

// A vector of `count` logits, padded with -infinity.
inline Floats load_logits(const float* logits, int64_t count) {
  if (count >= kLanes) return load(logits);
  return lane_numbers() < int(count) ? load_some(logits, count) : splat(-INFINITY);
}

struct Draw {
  float temperature, floor;  // min_p keeps the scaled logits from `floor` up
  int64_t top_k;             // 0 for none
  double top_p;
  uint64_t key;
  Token best;

  auto scaled(auto logits) const { return (logits - best.logit) / temperature; }
  Candidate with_noise(Token token) const {
    return {token, scaled(token.logit) + gumbel(key, token.id)};
  }

  // `tokens` holds the top k, and maybe more.
  int32_t from_list(std::vector<Token>& tokens) {
    const size_t kept = std::min<size_t>(top_k ? top_k : tokens.size(), tokens.size());
    std::partial_sort(tokens.begin(), tokens.begin() + kept, tokens.end());
    tokens.resize(kept);
    best = tokens[0];
    if (kept == 1) return best.id;
    std::erase_if(tokens, [&](Token token) { return !(scaled(token.logit) >= floor); });
    double total = 0, before = 0;
    for (const Token token : tokens) total += std::exp(scaled(token.logit));
    Candidate winner = with_noise(best);
    for (const Token token : tokens) {
      if (top_p < 1 && before >= top_p * total) break;
      winner.keep_better(with_noise(token));
      before += std::exp(scaled(token.logit));
    }
    return winner.token.id;
  }

  // The softmax weights of a vector of tokens, or 0 for those not kept or not ranked before `cut`.
  Floats weights(const float* logits, int32_t first, int32_t end, Token cut) const {
    const Floats values = load_logits(logits + first, end - first), powers = scaled(values);
    const Floats kept = powers >= floor ? exp_negative(powers) : Floats{};
    const Floats if_tied = lane_numbers() + first < cut.id ? kept : Floats{};
    return values > cut.logit ? kept : values == cut.logit ? if_tied : Floats{};
  }

  bool is_negligible(const Segment& segment, Token cut) const {
    constexpr float kNoiseRange = 41;  // no two values of `gumbel` differ by more
    return segment.peak < cut.logit || scaled(segment.peak) < -kNoiseRange;
  }

  // Sets the segment's mass before `cut`.
  void sum_mass(Segment& segment, const float* logits, int32_t first, int32_t end,
                Token cut) const {
    Floats mass{};
    if (!is_negligible(segment, cut))
      for (int32_t id = first; id < end; id += kLanes) mass += weights(logits, id, end, cut);
    segment.mass = sum_lanes(mass);
  }

  // The same, and its winner before `cut`, unless that loses to `best_so_far`. Exact noise takes
  // two logarithms, so it is computed only for the few tokens that a bound cannot rule out.
  void draw_segment(Segment& segment, const float* logits, int32_t first, int32_t end, Token cut,
                    Candidate best_so_far) const {
    segment.mass = 0, segment.winner = best_so_far;
    if (is_negligible(segment, cut)) return;
    Floats bounds[kSegment / kLanes], mass{}, highest{};  // on exp(score)
    NoiseBounds noise(key, first);
    const int vectors = ceil_div(end - first, kLanes);
    for (int v = 0; v < vectors; v++) {
      const Floats own = weights(logits, first + v * kLanes, end, cut);
      mass += own;
      bounds[v] = own / noise.next();
      highest = max_of(highest, bounds[v]);
    }
    segment.mass = sum_lanes(mass);
    const auto least_bound = [&] { return 0.999f * float(std::exp(segment.winner.score)); };
    const auto try_lanes = [&](float threshold) {
      for (int lane = 0; lane < kLanes; lane++)
        for (int v = 0; highest[lane] >= threshold && v < vectors; v++)
          if (const int32_t id = first + v * kLanes + lane; bounds[v][lane] >= threshold)
            segment.winner.keep_better(with_noise({logits[id], id}));
    };
    if (max_lanes(highest) < least_bound()) return;
    try_lanes(max_lanes(highest));  // the likeliest first, which rules out more others
    try_lanes(least_bound());
  }
};
