// Attention within texts that lie end to end, in both directions and with no cache.
//
// Each lane of a vector is one query, so the softmax needs no sums across lanes, and a text needs
// no padding of its keys to whole vectors. All cuts are counted from a text's own start, so its
// bits depend on nothing beside it.
#include "layout.h"
#include "powers.h"
#include "registry.h"
#include "threads.h"

namespace {

constexpr int kSpanQueries = 256;  // of a task
constexpr int kBlockKeys = 128;    // laid out and scored at a time
constexpr int kRows = kTileRows < 8 ? 4 : 8;
constexpr float kLog2e = 1.44269504f, kHidden = -1e30f;

// An operand holds kInputs numbers in each lane. `pack` takes them from input(0) and on.
struct InFloat32 {
  static constexpr int kInputs = 1;
  static Floats pack(const auto& input) { return input(0); }
  static Floats accumulate(Floats a, Floats b, Floats sum) { return multiply_add(a, b, sum); }
};

#ifdef CORELM_BF16_DOT
struct InBf16 {
  static constexpr int kInputs = 2;
  static Floats pack(const auto& input) { return Floats(bf16_pairs(input(0), input(1))); }
  static Floats accumulate(Floats a, Floats b, Floats sum) {
    return dot_bf16_pairs(Words(a), Words(b), sum);
  }
};
#else
using InBf16 = InFloat32;
#endif

ALWAYS_INLINE inline void transpose(Floats (&square)[kLanes]) {
  const Ints first = (lane_numbers() >> 1) + (lane_numbers() & 1) * kLanes;
  UNROLLED_FOR (int level = 0; level < kLaneBits; level++) {
    Floats zipped[kLanes];
    UNROLLED_FOR (int i = 0; i < kLanes / 2; i++) {
      zipped[2 * i] = __builtin_shuffle(square[i], square[i + kLanes / 2], first);
      zipped[2 * i + 1] = __builtin_shuffle(square[i], square[i + kLanes / 2], first + kLanes / 2);
    }
    UNROLLED_FOR (int i = 0; i < kLanes; i++) square[i] = zipped[i];
  }
}

// sums[row][v] += x[row * row_stride + step * step_stride] * operands[step][v], over the steps.
template <class Math, int Vectors>
ALWAYS_INLINE inline void multiply(Floats (&sums)[kRows][Vectors], const float* x,
                                   int64_t row_stride, int64_t step_stride, const Floats* operands,
                                   int steps) {
  for (int step = 0; step < steps; step++, x += step_stride, operands += Vectors)
    UNROLLED_FOR (int row = 0; row < kRows; row++) {
      const Floats input = Floats(load<uint32_t>(x + row * row_stride) - Words{});
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        sums[row][v] = Math::accumulate(operands[v], input, sums[row][v]);
    }
}

struct Problem {
  Rows query, key, value;
  float* out;
  const float* biases;  // [heads][2 * reach + 1], by the query's position less the key's; or null
  int64_t heads, kv_heads, size, reach, window;
  float scale;
};

// Some of a text's queries. `first` and `end` count from its start.
struct Span {
  int64_t text_start, text_length, first, end;
};

// One head of one span.
template <class Math>
class Attender {
 public:
  Attender(const Problem& problem, const Span& span, int64_t head)
      : p_(problem),
        span_(span),
        head_(head),
        steps_(round_up(p_.size, Math::kInputs * kLanes) / Math::kInputs),
        features_(round_up(p_.size, kLanes)),
        window_(p_.window ? p_.window : span.text_length) {
    thread_local Scratch scratch;
    scratch.divide(Slice(queries_, steps_ * kSpanQueries / kLanes),
                   Slice(results_, features_ * kSpanQueries / kLanes),
                   Slice(keys_, (kBlockKeys + kRows) * steps_),
                   Slice(values_, kBlockKeys * features_));
  }

  void run() {
    each_tile([&]<int Vectors>(int tile) { begin<Vectors>(tile); });
    const int64_t end = std::min(span_.text_length, span_.end + window_);
    for (int64_t key = std::max<int64_t>(0, span_.first - window_); key < end; key += kBlockKeys) {
      lay_out_block(key, std::min<int64_t>(kBlockKeys, end - key));
      each_tile([&]<int Vectors>(int tile) { attend<Vectors>(tile); });
    }
    each_tile([&]<int Vectors>(int tile) { finish<Vectors>(tile); });
  }

 private:
  // A tile is one or two vectors of queries, and is named by the number of its first vector.
  void each_tile(const auto& use) {
    const int vectors = ceil_div(span_.end - span_.first, kLanes);
    for (int tile = 0; tile + 1 < vectors; tile += 2) use.template operator()<2>(tile);
    if (vectors % 2) use.template operator()<1>(vectors - 1);
  }

  // Rows lie too far apart for the CPU to prefetch. This thread's next task is the next head.
  Floats features_at(const float* row, int64_t first) const {
    __builtin_prefetch(row + p_.size + first, 0, 2);
    if (first + kLanes <= p_.size) [[likely]]
      return load(row + first);
    return load_some(row + std::min(first, p_.size), p_.size - first);
  }

  // The operand for the kLanes steps from `step`, of a query or a key.
  Floats operand_at(const float* row, int64_t step) const {
    return Math::pack([&](int i) { return features_at(row, step * Math::kInputs + i * kLanes); });
  }

  template <int Vectors>
  void begin(int tile) {
    Floats* queries = queries_ + tile * steps_;
    for (int v = 0; v < Vectors; v++) {
      const int64_t first = span_.first + (tile + v) * kLanes;
      for (int64_t step = 0; step < steps_; step += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; i++) {
          const int64_t token = span_.text_start + std::min(first + i, span_.end - 1);
          square[i] = operand_at(p_.query.read(token, head_, spare_[0]), step);
        }
        transpose(square);
        UNROLLED_FOR (int i = 0; i < kLanes; i++) queries[(step + i) * Vectors + v] = square[i];
      }
      largest_[tile + v] = splat(kHidden), totals_[tile + v] = Floats{};
    }
    std::fill_n(results_ + tile * features_, Vectors * features_, Floats{});
  }

  void lay_out_block(int64_t first, int count) {
    first_key_ = first, key_count_ = count;
    const int64_t kv_head = head_ / (p_.heads / p_.kv_heads);
    const auto token_of = [&](int key) {
      return span_.text_start + first + std::min(key, count - 1);
    };
    for (int key = 0; key < count + kRows; key++) {
      const float* row = p_.key.read(token_of(key), kv_head, spare_[0]);
      for (int64_t step = 0; step < steps_; step += kLanes)
        store(keys_ + key * steps_ + step, operand_at(row, step));
    }
    for (int key = 0; key < count; key += Math::kInputs) {
      const float* rows[Math::kInputs];
      for (int i = 0; i < Math::kInputs; i++)
        rows[i] = p_.value.read(token_of(key + i), kv_head, spare_[i]);
      for (int64_t at = 0; at < features_; at += kLanes)
        store(values_ + key / Math::kInputs * features_ + at,
              Math::pack([&](int i) { return features_at(rows[i], at); }));
    }
    if (!has_addends()) return;
    for (int i = 0; i < kSpanQueries + kBlockKeys + kRows; i++) {
      const int64_t distance = span_.first - first + i - kBlockKeys - kRows;
      const int64_t place = std::clamp(distance, -p_.reach, p_.reach) + p_.reach;
      const float bias = p_.biases ? p_.biases[head_ * (2 * p_.reach + 1) + place] * kLog2e : 0;
      addends_[i] = std::abs(distance) > window_ ? kHidden : bias;
    }
  }

  bool has_addends() const { return p_.biases || window_ < span_.text_length; }

  // Adds the block to a running softmax, which is in powers of two.
  template <int Vectors>
  void attend(int tile) {
    const int64_t query = span_.first + tile * kLanes - first_key_;
    const int first = std::clamp<int64_t>(query - window_, 0, key_count_) / kRows * kRows;
    const int count = std::min<int64_t>(query + Vectors * kLanes + window_, key_count_) - first;
    if (count <= 0) return;
    Floats scores[kBlockKeys][Vectors], largest[Vectors], decay[Vectors], total[Vectors];
    UNROLLED_FOR (int v = 0; v < Vectors; v++) largest[v] = largest_[tile + v];
    score<Vectors>(scores, largest, tile, first, count);
    UNROLLED_FOR (int v = 0; v < Vectors; v++) {
      decay[v] = exp2_negative(largest_[tile + v] - largest[v]);
      largest_[tile + v] = largest[v], total[v] = totals_[tile + v] * decay[v];
      for (int key = count; key % Wide::kParts; key++) scores[key][v] = splat(kHidden);
    }
    for (int key = 0; key < count; key += Wide::kParts)
      UNROLLED_FOR (int v = 0; v < Vectors; v++) {
        Wide some;
        UNROLLED_FOR (int i = 0; i < Wide::kParts; i++) some.parts[i] = scores[key + i][v];
        const auto [weights] = exp2_negative<(Math::kInputs > 1)>(some - largest[v]);
        total[v] += (weights[0] + weights[1]) + (weights[2] + weights[3]);
        UNROLLED_FOR (int i = 0; i < Wide::kParts; i += Math::kInputs)
          scores[(key + i) / Math::kInputs][v] =
              Math::pack([&, own = weights + i](int j) { return own[j]; });
      }
    const int steps = ceil_div(count, Math::kInputs);
    UNROLLED_FOR (int v = 0; v < Vectors; v++) totals_[tile + v] = total[v];
    add_values<Vectors>(tile, decay, scores[0], first / Math::kInputs, steps);
  }

  template <int Vectors>
  ALWAYS_INLINE void score(Floats (*scores)[Vectors], Floats* largest, int tile, int first,
                           int count) const {
    const Floats scale = splat(p_.scale * kLog2e);
    const bool adds = has_addends();
    for (int key = 0; key < count; key += kRows) {
      Floats sums[kRows][Vectors] = {};
      multiply<Math>(sums, keys_ + (first + key) * steps_, steps_, 1, queries_ + tile * steps_,
                     steps_);
      const float* addends = addends_ + kBlockKeys + kRows + tile * kLanes - first - key;
      UNROLLED_FOR (int row = 0; row < kRows; row++)
        UNROLLED_FOR (int v = 0; v < Vectors; v++) {
          if (key + row >= count) return;
          const Floats score =
              adds ? multiply_add(sums[row][v], scale, load(addends + v * kLanes - row))
                   : sums[row][v] * scale;
          scores[key + row][v] = score, largest[v] = max_of(largest[v], score);
        }
    }
  }

  template <int Vectors>
  ALWAYS_INLINE void add_values(int tile, const Floats* decay, const Floats* weights,
                                int first_step, int steps) {
    for (int64_t feature = 0; feature < p_.size; feature += kRows) {
      Floats sums[kRows][Vectors], *results = results_ + tile * features_ + feature * Vectors;
      UNROLLED_FOR (int row = 0; row < kRows; row++)
        UNROLLED_FOR (int v = 0; v < Vectors; v++)
          sums[row][v] = results[row * Vectors + v] * decay[v];
      multiply<Math>(sums, values_ + first_step * features_ + feature, 1, features_, weights,
                     steps);
      UNROLLED_FOR (int row = 0; row < kRows; row++)
        UNROLLED_FOR (int v = 0; v < Vectors; v++) results[row * Vectors + v] = sums[row][v];
    }
  }

  template <int Vectors>
  void finish(int tile) const {
    const Floats* results = results_ + tile * features_;
    for (int v = 0; v < Vectors; v++) {
      const int64_t first = span_.first + (tile + v) * kLanes;
      const Floats share = 1.f / totals_[tile + v];
      for (int64_t at = 0; at < features_; at += kLanes) {
        Floats square[kLanes];
        UNROLLED_FOR (int i = 0; i < kLanes; i++)
          square[i] = results[(at + i) * Vectors + v] * share;
        transpose(square);
        float* out = p_.out + ((span_.text_start + first) * p_.heads + head_) * p_.size + at;
        for (int i = 0; i < std::min<int64_t>(kLanes, span_.end - first); i++) {
          __builtin_prefetch(out + (i * p_.heads + 1) * p_.size, 1, 2);
          store_some(out + i * p_.heads * p_.size, square[i], p_.size - at);
        }
      }
    }
  }

  const Problem& p_;
  const Span span_;
  const int64_t head_, steps_, features_, window_;
  Floats *queries_, *results_;  // [tile][step or feature][vector]
  float *keys_, *values_;       // [key][step], and [step][feature]
  int64_t first_key_ = 0;
  int key_count_ = 0;
  Floats largest_[kSpanQueries / kLanes], totals_[kSpanQueries / kLanes];
  float addends_[kSpanQueries + kBlockKeys + kRows];  // to scores, by the distance of query and key
  std::vector<float> spare_[2];
};

}  // namespace

// A query sees the keys up to `window` tokens away, or with 0 all of its text. `bias` may have the
// shape [0]. With `rounds`, the products are in bfloat16 on a level that has them.
void bidirectional_attention(const Output& out, const Tensor& query, const Tensor& key,
                             const Tensor& value, const Tensor& starts, const Tensor& bias,
                             float scale, int64_t window, bool rounds) {
  require(query.rank == 3 && key.rank == 3, "attention takes [tokens, heads, head_size]");
  const int64_t tokens = query.shape[0], heads = query.shape[1], size = query.width();
  const int64_t kv_heads = key.shape[1], texts = starts.width() - 1, reach = bias.width() / 2;
  const bool has_bias = !bias.has_shape({0});
  require(key.has_shape({tokens, kv_heads, size}) && value.has_shape_of(key) && kv_heads > 0 &&
              heads % kv_heads == 0 && out.has_shape({tokens, heads * size}) && texts >= 0 &&
              window >= 0 && (!has_bias || bias.has_shape({heads, 2 * reach + 1})),
          "bidirectional_attention: shapes do not agree");
  const int32_t* start = checked_starts(starts, texts, tokens);
  const float* biases = has_bias ? bias.dense<float>() : nullptr;
  const Problem problem{Rows(query), Rows(key), Rows(value), out.dense<float>(),
                        biases,      heads,     kv_heads,    size,
                        reach,       window,    scale};
  std::vector<Span> spans;
  for (int64_t text = 0; text < texts; text++)
    for (int64_t length = start[text + 1] - start[text], at = 0; at < length; at += kSpanQueries)
      spans.push_back({start[text], length, at, std::min(length, at + kSpanQueries)});
  parallel_for(spans.size() * heads, [&](int64_t task) {
    if (rounds)
      Attender<InBf16>(problem, spans[task / heads], task % heads).run();
    else
      Attender<InFloat32>(problem, spans[task / heads], task % heads).run();
  });
}
REGISTER_KERNEL(bidirectional_attention, Gil::kRelease);
