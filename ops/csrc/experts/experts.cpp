// A mixture of gated MLPs. Tokens are grouped by expert, so each chosen expert is read once.
// A row's products have the bits of a linear layer's, and a token's experts are added best first,
// so results do not depend on the batch.
#include <functional>
#include <span>

#include "experts/routing.h"
#include "matmul/matrix.h"
#include "powers.h"
#include "registry.h"

namespace {

// From this many groups per thread, one thread runs both products of a group, so its rows stay in
// that core's cache. With fewer, each product is split among all threads.
constexpr int kGroupsPerThread = 12;
constexpr int kReadPastEnd = 16 * kChunk;  // bytes; see quantized/matrix_unit.h

// Whole panels, and a cache line that keeps a panel's rows out of each other's cache sets.
constexpr int64_t padded_stride(int64_t width) { return round_up(width, kPanel) + 16; }

struct Expert {
  std::unique_ptr<Matrix> gate_up, down;
  const float* biases = nullptr;  // of the one, then of the other
};

// What every format's kernel takes first. `biases` is [experts][2 * width + hidden], or empty.
struct Mixture {
  const Output& out;
  const Tensor &x, &logits, &addend;
  int64_t top_k;
  const Tensor &rule, &by_expert, &biases;
};

// up = the rule's function of gate and up.
void apply_rule(const Rule& rule, float* up, const float* gate, int64_t width) {
  if (rule.gate == float(Rule::kSilu)) return apply_gate<silu>(up, up, gate, width);
  if (rule.gate == float(Rule::kGelu)) return apply_gate<gelu>(up, up, gate, width);
  const Floats limit = splat(rule.limit);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats a = load_some(gate + i, width - i), b = load_some(up + i, width - i);
    const Floats opening = a > limit ? limit : a, value = max_of(-limit, b > limit ? limit : b);
    store_some(up + i, opening * sigmoid(opening * rule.alpha) * (value + 1.f), width - i);
  }
}

// Computes experts for their groups of rows. `results` has a row for each entry of the order.
class GroupRunner {
 public:
  GroupRunner(const Tensor& x, const Routing& routing, const Rule& rule,
              std::span<const Expert> experts, MatrixView results)
      : x_(x),
        top_k_(routing.order.size() / x.rows()),
        routing_(routing),
        rule_(rule),
        experts_(experts),
        results_(results) {}

  // The groups from `first` to `end`.
  void run(int64_t first, int64_t end) const {
    const std::span groups(routing_.groups.data() + first, end - first);
    const int64_t top = groups[0].first, rows = groups.back().first + groups.back().rows - top;
    const Matrix &gate_up = *experts_[first].gate_up, &down = *experts_[first].down;
    const int64_t row_bytes = std::max(gate_up.row_bytes, down.row_bytes), width = down.inputs;
    MatrixView gates{nullptr, padded_stride(2 * width)};
    uint8_t* inputs;
    thread_local Scratch scratch;
    scratch.divide(Slice(inputs, rows * row_bytes + kReadPastEnd),
                   Slice(gates.values, rows * gates.stride));
    const auto input = [&](int64_t group) {
      return InputBlock{inputs + (groups[group].first - top) * row_bytes, groups[group].rows};
    };
    const auto for_each_row = [&](int64_t cost, const auto& task) {
      parallel_rows(rows, cost, [&](int64_t row) {
        const auto after = std::ranges::upper_bound(groups, top + row, {}, &Routing::Group::first);
        task(row, after - groups.begin() - 1, top + row - after[-1].first);
      });
    };

    for_each_row(gate_up.inputs, [&](int64_t row, int64_t group, int in_group) {
      std::vector<float> spare;
      const float* token = x_.read(routing_.order[top + row] / top_k_, spare);
      experts_[first + group].gate_up->set_row(input(group), in_group, token);
    });
    for_each_panel(groups.size(), gate_up, [&](int64_t group, int64_t panel) {
      const MatrixView result{gates.at(groups[group].first - top, panel * kPanel), gates.stride};
      multiply(result, *experts_[first + group].gate_up, input(group), panel);
    });
    for_each_row(3 * width, [&](int64_t row, int64_t group, int in_group) {
      float* gate = gates.at(row, 0);
      if (const float* biases = experts_[first + group].biases)
        map_pairs(gate, gate, biases, 2 * width, std::plus{});
      apply_rule(rule_, gate + width, gate, width);
      experts_[first + group].down->set_row(input(group), in_group, gate + width);
    });
    for_each_panel(groups.size(), down, [&](int64_t group, int64_t panel) {
      const MatrixView result{results_.at(groups[group].first, panel * kPanel), results_.stride};
      multiply(result, *experts_[first + group].down, input(group), panel);
    });
  }

 private:
  static void for_each_panel(int64_t groups, const Matrix& matrix, const auto& task) {
    const uint32_t panels = ceil_div(matrix.outputs, kPanel);
    parallel_for(groups * panels, [&](uint32_t index) { task(index / panels, index % panels); });
  }

  static void multiply(MatrixView total, const Matrix& matrix, InputBlock x, int64_t panel) {
    InputParts(matrix.outputs, matrix.inputs)
        .add_up(total, x.rows, [&](MatrixView result, MatrixView work, ChunkRange range) {
          matrix.multiply(result, work, x, panel, range);
        });
  }

  const Rows x_;
  const int64_t top_k_;
  const Routing& routing_;
  const Rule rule_;
  const std::span<const Expert> experts_;  // [group]
  const MatrixView results_;
};

// `addend` is empty, or is added to the result. expert(index) gives an expert's matrices.
void mix_experts(const Mixture& mixture, const auto& expert) {
  const auto& [out, x, logits, addend, top_k, rule_values, by_expert, biases] = mixture;
  const int64_t tokens = x.rows(), hidden = x.width();
  const bool has_addend = !addend.has_shape({0});
  require(out.has_shape({tokens, hidden}) && logits.has_shape({tokens, logits.width()}) &&
              (!has_addend || addend.has_shape_of(out)) && 0 < top_k && top_k <= logits.width() &&
              rule_values.has_shape({sizeof(Rule) / sizeof(float)}) &&
              by_expert.has_shape({2, logits.width()}),
          "experts: shapes do not agree");
  const Rows addends(has_addend ? addend : x);
  float* sums = out.dense<float>();
  if (tokens == 0) return;

  const Rule rule = load<Rule>(rule_values.dense<float>());
  const Routing routing(logits, top_k, rule, by_expert.dense<float>());
  const float* all_biases = biases.has_shape({0}) ? nullptr : biases.dense<float>();
  std::vector<Expert> experts;
  for (const Routing::Group& group : routing.groups) {
    auto& [gate_up, down, own_biases] = experts.emplace_back(expert(group.expert));
    require(gate_up->inputs == hidden && down->outputs == hidden &&
                gate_up->outputs == 2 * down->inputs && down->inputs == experts[0].down->inputs,
            "experts: a matrix has the wrong shape");
    if (!all_biases) continue;
    require(biases.has_shape({logits.width(), gate_up->outputs + hidden}),
            "experts: the biases have the wrong shape");
    own_biases = all_biases + group.expert * biases.width();
  }
  thread_local Scratch scratch;
  const int64_t stride = padded_stride(hidden), groups = experts.size();
  const MatrixView results{scratch.floats(tokens * top_k * stride), stride};
  const GroupRunner runner(x, routing, rule, experts, results);
  if (groups < kGroupsPerThread * omp_get_max_threads())
    runner.run(0, groups);
  else
    parallel_for(groups, [&](int64_t group) { runner.run(group, group + 1); });

  std::vector<int32_t> rows(routing.order.size());  // of `results`, for each choice
  for (size_t row = 0; row < rows.size(); row++) rows[routing.order[row]] = row;
  const int64_t choices = top_k, bias_stride = biases.width();
  parallel_rows(tokens, top_k * hidden, [&](int64_t token) {
    std::vector<float> spare;
    float* __restrict sum = sums + token * hidden;
    if (has_addend)
      std::copy_n(addends.read(token, spare), hidden, sum);
    else
      std::fill_n(sum, hidden, 0.f);
    for (int64_t choice = token * choices; choice < (token + 1) * choices; choice++) {
      const float *result = results.at(rows[choice], 0), weight = routing.weights[choice];
      for (int64_t i = 0; i < hidden; i++) sum[i] += result[i] * weight;
      if (!all_biases) continue;
      const float* bias = all_biases + (routing.experts[choice] + 1) * bias_stride - hidden;
      for (int64_t i = 0; i < hidden; i++) sum[i] += bias[i] * weight;
    }
  });
}

}  // namespace

// In these, the tensors of each format's linear kernel have one more axis, for the experts.
// Those of the gate and up projections come first, and then those of the down projection.
void packed_experts(const Output& out, const Tensor& x, const Tensor& logits, const Tensor& addend,
                    int64_t top_k, const Tensor& rule, const Tensor& by_expert,
                    const Tensor& biases, const Tensor& gate_up, const Tensor& down) {
  mix_experts({out, x, logits, addend, top_k, rule, by_expert, biases},
              [&](int i) { return Expert{packed_matrix(gate_up[i]), packed_matrix(down[i])}; });
}
REGISTER_KERNEL(packed_experts, Gil::kRelease);

void integer_experts(const Output& out, const Tensor& x, const Tensor& logits, const Tensor& addend,
                     int64_t top_k, const Tensor& rule, const Tensor& by_expert,
                     const Tensor& biases, const Tensor& codes, const Tensor& groups,
                     const Tensor& scales, const Tensor& balance, const Tensor& down_codes,
                     const Tensor& down_groups, const Tensor& down_scales,
                     const Tensor& down_balance) {
  mix_experts({out, x, logits, addend, top_k, rule, by_expert, biases}, [&](int i) {
    return Expert{
        integer_matrix(2 * down_balance.width(), codes[i], groups[i], scales[i], balance[i]),
        integer_matrix(x.width(), down_codes[i], down_groups[i], down_scales[i], down_balance[i])};
  });
}
REGISTER_KERNEL(integer_experts, Gil::kRelease);

void codebook_experts(const Output& out, const Tensor& x, const Tensor& logits,
                      const Tensor& addend, int64_t top_k, const Tensor& rule,
                      const Tensor& by_expert, const Tensor& biases, const Tensor& panels,
                      const Tensor& scales, const Tensor& levels, const Tensor& balance,
                      const Tensor& down_panels, const Tensor& down_scales,
                      const Tensor& down_levels, const Tensor& down_balance) {
  mix_experts({out, x, logits, addend, top_k, rule, by_expert, biases}, [&](int i) {
    return Expert{
        codebook_matrix(2 * down_balance.width(), panels[i], scales[i], levels[i], balance[i]),
        codebook_matrix(x.width(), down_panels[i], down_scales[i], down_levels[i],
                        down_balance[i])};
  });
}
REGISTER_KERNEL(codebook_experts, Gil::kRelease);

void block_experts(const Output& out, const Tensor& x, const Tensor& logits, const Tensor& addend,
                   int64_t top_k, const Tensor& rule, const Tensor& by_expert, const Tensor& biases,
                   const Tensor& codes, const Tensor& side, const Tensor& segments,
                   const Tensor& order, const Tensor& down_codes, const Tensor& down_side,
                   const Tensor& down_segments, const Tensor& down_order) {
  mix_experts({out, x, logits, addend, top_k, rule, by_expert, biases}, [&](int i) {
    return Expert{block_matrix(codes[i], side[i], segments[i], order[i]),
                  block_matrix(down_codes[i], down_side[i], down_segments[i], down_order[i])};
  });
}
REGISTER_KERNEL(block_experts, Gil::kRelease);
