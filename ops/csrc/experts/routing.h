// Which experts each token takes, and the tokens of each expert.
#pragma once
#include <numeric>

#include "matmul/row_blocks.h"

// Rule in ops/experts.py, as floats.
struct Rule {
  enum Gate { kSilu, kGelu, kClampedSilu };
  float renormalize, uses_sigmoid, gate, alpha, limit;
};

// A token's `top_k` choices are numbered from token * top_k, best first.
struct Routing {
  // Consecutive entries of `order` that go to one expert, and that fit in one InputBlock.
  struct Group {
    int expert, first, rows;
  };
  std::vector<int32_t> experts;  // [choice]
  std::vector<float> weights;    // [choice]
  std::vector<int32_t> order;    // the choices, by expert
  std::vector<Group> groups;

  // `by_expert` is [2][experts]: what is added for the choice, and what multiplies the weight.
  Routing(const Tensor& logits, int top_k, const Rule& rule, const float* by_expert)
      : experts(logits.rows() * top_k), weights(experts.size()), order(experts.size()) {
    const Rows source(logits);
    parallel_rows(logits.rows(), top_k * logits.width(), [&](int64_t token) {
      std::vector<float> spare;
      const int64_t first = token * top_k, count = logits.width();
      if (rule.uses_sigmoid)
        weigh_by_sigmoid(first, source.read(token, spare), count, top_k, rule, by_expert);
      else
        weigh_by_softmax(first, source.read(token, spare), count, top_k, rule.renormalize);
      for (int64_t i = first; i < first + top_k; i++) weights[i] *= by_expert[count + experts[i]];
    });
    group(logits.width());
  }

 private:
  // Ties go to the lower index.
  static void choose(int32_t* best, const float* ranks, int count, int top_k) {
    for (int expert = 0; expert < count; expert++) {
      int place = std::min(expert, top_k);
      for (; place > 0 && ranks[expert] > ranks[best[place - 1]]; place--)
        if (place < top_k) best[place] = best[place - 1];
      if (place < top_k) best[place] = expert;
    }
  }

  // Logits that are not finite must make every weight NaN.
  static float zero_if_finite(const float* logits, int count) {
    return std::accumulate(logits, logits + count, 0.f,
                           [](float sum, float x) { return sum + x * 0; });
  }

  void weigh_by_sigmoid(int64_t first, const float* logits, int count, int top_k, const Rule& rule,
                        const float* offsets) {
    const auto chance = [&](int expert) { return 1 / (1 + std::exp(-logits[expert])); };
    std::vector<float> ranks(count);
    for (int expert = 0; expert < count; expert++) ranks[expert] = chance(expert) + offsets[expert];
    choose(&experts[first], ranks.data(), count, top_k);
    float total = zero_if_finite(logits, count) + (rule.renormalize ? 1e-6f : 1);
    for (int i = 0; i < top_k && rule.renormalize; i++) total += chance(experts[first + i]);
    for (int i = 0; i < top_k; i++) weights[first + i] = chance(experts[first + i]) / total;
  }

  void weigh_by_softmax(int64_t first, const float* logits, int count, int top_k,
                        bool renormalize) {
    int32_t* best = &experts[first];
    choose(best, logits, count, top_k);
    const auto mass = [&](int expert) { return std::exp(logits[expert] - logits[best[0]]); };
    float total = zero_if_finite(logits, count);
    for (int i = 0; i < (renormalize ? top_k : count); i++)
      total += mass(renormalize ? best[i] : i);
    for (int i = 0; i < top_k; i++) weights[first + i] = mass(best[i]) / total;
  }

  void group(int count) {
    std::vector<int32_t> starts(count + 1);
    for (const int32_t expert : experts) starts[expert + 1]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int expert = 0; expert < count; expert++)
      for (int first = starts[expert]; first < starts[expert + 1]; first += kMostBlockRows)
        groups.push_back({expert, first, std::min(kMostBlockRows, starts[expert + 1] - first)});
    for (size_t choice = 0; choice < experts.size(); choice++)
      order[starts[experts[choice]]++] = choice;
  }
};
