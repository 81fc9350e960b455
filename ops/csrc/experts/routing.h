// Which experts each token takes, and the tokens of each expert.
#pragma once
#include <numeric>

#include "matmul/row_blocks.h"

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

  Routing(const Tensor& logits, int top_k, bool renormalize)
      : experts(logits.rows() * top_k), weights(experts.size()), order(experts.size()) {
    const Rows source(logits);
    parallel_rows(logits.rows(), top_k * logits.width(), [&](int64_t token) {
      std::vector<float> spare;
      choose(token * top_k, source.read(token, spare), logits.width(), top_k, renormalize);
    });
    group(logits.width());
  }

 private:
  // Ties go to the lower index. Logits that are not finite make every weight NaN.
  void choose(int64_t first, const float* logits, int count, int top_k, bool renormalize) {
    int32_t* best = &experts[first];
    float zero_if_finite = 0;
    for (int expert = 0; expert < count; expert++) {
      zero_if_finite += logits[expert] * 0;
      int place = std::min(expert, top_k);
      for (; place > 0 && logits[expert] > logits[best[place - 1]]; place--)
        if (place < top_k) best[place] = best[place - 1];
      if (place < top_k) best[place] = expert;
    }
    const auto mass = [&](int expert) { return std::exp(logits[expert] - logits[best[0]]); };
    float total = zero_if_finite;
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
