// Causal grouped-query attention over the paged KV cache. All the query heads that share a KV head
// are rows of one matrix product, so the cache is read once.
//
// The softmax is computed online. A query's sum is cut into segments at fixed positions. They are
// merged in order, by one thread or many, so prefill and decode give the same bits. With a
// window, tokens behind it have a weight of exactly zero, so skipping their blocks changes no bit.
#include <cfloat>

#include "attention/kv_cache.h"
#include "attention/kv_int8.h"
#include "attention/plan.h"
#include "matmul/product.h"
#include "registry.h"
#include "threads.h"

namespace {

template <class Stored>
class Attention {
  using Input = typename KSlice<Stored>::Math::Input;
  static constexpr int kAhead = PieceReader<Stored>::kAhead;
  static constexpr bool kIsInt8 = std::is_same_v<Stored, int8_t>;

 public:
  Attention(const Output& out, const Output& cache, const Tensor& query, float scale,
            Int8Codec codec = {})
      : cache_{cache.dense<Stored>(), cache.shape[0], cache.shape[1], cache.width() / kPanel},
        codec_(codec),
        queries_(query),
        out_(out.dense<float>()),
        heads_(query.shape[1]),
        group_(heads_ / cache_.kv_heads),
        head_size_(query.width()),
        padded_(cache.width()),
        state_size_(padded_ + kLanes),
        scale_(scale) {}

  void write(const std::vector<Span>& spans, const Rows& keys, const Rows& values) const {
    parallel_for(spans.size() * cache_.kv_heads, [&](int64_t index) {
      const Span& span = spans[index % spans.size()];
      const int64_t head = index / spans.size();
      std::vector<float> spare_key, spare_value;
      for (int i = 0; i < span.tokens; i++) {
        const int64_t row = (span.first_token + i) * cache_.kv_heads + head;
        const int block = span.blocks[span.position / kBlock], token = (span.position + i) % kBlock;
        const float *key = keys.read(row, spare_key), *value = values.read(row, spare_value);
        if constexpr (kIsInt8)
          codec_.write(cache_, block, head, token, key, value);
        else
          cache_.write(block, head, token, key, value, head_size_);
      }
    });
  }

  void attend(const std::vector<Span>& spans) const {
    const Plan plan = plan_tasks(spans, cache_.kv_heads, int64_t(group_) * state_size_);
    thread_local Scratch scratch;
    float* partials = scratch.floats(plan.partials_size);
    parallel_for(plan.tasks.size(), [&](int64_t index) { run(plan.tasks[index], partials); });
    parallel_for(plan.merges.size(), [&](int64_t index) {
      const Task& task = plan.merges[index];
      const int count = rows(*task.span);
      float* states = partials + task.partial;
      for (int segment = 1; segment < task.span->segments(); segment++)
        merge(states, states + segment * count * state_size_, count);
      finish(task, states);
    });
  }

 private:
  int rows(const Span& span) const { return span.tokens * group_; }

  // The index of a task's row among all [token, head] rows of the query and the result.
  int64_t query_row(const Task& task, int row) const {
    return (task.span->first_token + row / group_) * heads_ + task.head * group_ + row % group_;
  }

  // A row's state is its weighted sum of values, followed by its largest score (the peak) and its
  // sum of softmax weights (the mass).
  float& peak(float* state) const { return state[padded_]; }
  float& mass(float* state) const { return state[padded_ + 1]; }
  // With an int8 cache, the weighted sum is first an integer. This factor turns it into a float.
  float& step(float* state) const { return state[padded_ + 2]; }

  // The working memory of one task.
  struct Buffers {
    float* scores;          // [row][kSegment]
    Input* narrow_weights;  // [row][kSegment], unless Input is float32
    Input* query;           // as `multiply` reads it
    float* segment_states;  // [row][state_size_], for the latest segment
    float* total_states;    // [row][state_size_], for all segments so far
    float* query_steps;     // [row], for an int8 cache
    float* encoded_query;   // one row, for an int8 cache
  };

  Buffers buffers_for(int64_t rows) const {
    thread_local Scratch scratch;
    Buffers buffers;
    scratch.divide(Slice{buffers.scores, rows * kSegment},
                   Slice{buffers.narrow_weights, rows * kSegment},
                   Slice{buffers.query, rows * round_up(padded_, kChunk)},
                   Slice{buffers.segment_states, rows * state_size_},
                   Slice{buffers.total_states, rows * state_size_},
                   Slice{buffers.query_steps, rows}, Slice{buffers.encoded_query, padded_});
    return buffers;
  }

  void run(const Task& task, float* partials) const {
    const int count = rows(*task.span);
    const Buffers buffers = buffers_for(count);
    std::vector<float> spare;
    for (int row = 0; row < count; row++) {
      const float* source = queries_.read(query_row(task, row), spare);
      if constexpr (kIsInt8) {
        buffers.query_steps[row] = codec_.encode_query(buffers.encoded_query, source, task.head);
        source = buffers.encoded_query;
      }
      arrange_row(buffers.query, count, row, source, kIsInt8 ? padded_ : head_size_, padded_);
    }
    float* states = task.partial < 0 ? buffers.total_states : partials + task.partial;
    attend_segment(task, task.first_segment, buffers, states);
    for (int segment = task.first_segment + 1; segment < task.end_segment; segment++) {
      attend_segment(task, segment, buffers, buffers.segment_states);
      merge(states, buffers.segment_states, count);
    }
    if (task.partial < 0) finish(task, states);
  }

  // Computes each row's state over the tokens of one segment.
  void attend_segment(const Task& task, int segment, const Buffers& buffers, float* states) const {
    const Input* query = buffers.query;
    const float* query_steps = buffers.query_steps;
    float* scores = buffers.scores;
    const Span& span = *task.span;
    const int count = rows(span), start = std::max(segment * kSegment, span.first_block() * kBlock);
    const int tokens = std::min((segment + 1) * kSegment, span.length()) - start;
    const int blocks = ceil_div(tokens, kBlock);
    // `run` is the number of blocks of values in one product. With few rows it is fastest to read
    // them in memory order, block by block. With many rows, long products gain more.
    const int run = count <= 16 ? 1 : kSegmentBlocks;
    const int32_t* table = span.blocks + start / kBlock;
    if constexpr (kIsInt8) codec_.prefetch(table, blocks, task.head);
    PieceReader<Stored> slices{list_pieces(task, segment, table, blocks, run),
                               cache_.half_stride()};
    for (int block = 0; block < blocks; block++) {
      const MatrixView own{scores + block * kBlock, kSegment};
      multiply(own, own, query, count, slices, padded_ / 2);
    }

    // Softmax weights in float32 replace their scores. Narrower ones have an array of their own.
    Input* weights = sizeof(Input) < 4 ? buffers.narrow_weights : reinterpret_cast<Input*>(scores);
    for (int row = 0; row < count; row++) {
      const int visible = std::min(tokens, span.position + row / group_ + 1 - start);
      float *own = scores + row * kSegment, *state = states + row * state_size_;
      if constexpr (kIsInt8) codec_.decode_scores(own, query_steps[row], table, blocks, task.head);
      std::fill_n(own, std::clamp(span.first_seen(row / group_) - start, 0, tokens), -INFINITY);
      weigh(own, visible, blocks * kBlock, state);
      if constexpr (kIsInt8)
        step(state) =
            codec_.encode_weights(weights + row * kSegment, own, table, blocks, task.head);
      else if constexpr (sizeof(Input) < 4)
        for (int i = 0; i < blocks * kBlock; i++)
          weights[row * kSegment + i] = narrow<Input>(own[i]);
    }
    for (int done = 0; done < tokens; done += run * kBlock)
      for (int piece = 0; piece < cache_.pieces; piece++) {
        const MatrixView own{states + piece * kPanel, state_size_};
        multiply_chunk(Sums{done ? own : MatrixView{}, own}, weights + done, count, slices,
                       ceil_div(std::min(tokens - done, run * kBlock), 2));
      }
    if constexpr (kIsInt8)
      for (int row = 0; row < count; row++, states += state_size_)
        for (int i = 0; i < padded_; i += kLanes)
          store(states + i, to_floats(load<Ints>(states + i)) * step(states));
  }

  // Lists the segment's pieces in the order of their use, then the first ones of the next segment,
  // which are only prefetched.
  const Stored* const* list_pieces(const Task& task, int segment, const int32_t* table, int blocks,
                                   int run) const {
    thread_local std::vector<const Stored*> list;
    list.resize(2 * kSegmentBlocks * cache_.pieces + kAhead);
    const Stored** next = list.data();
    for (int block = 0; block < blocks; block++)
      for (int piece = 0; piece < cache_.pieces; piece++)
        *next++ = cache_.keys(table[block], task.head, piece);
    for (int first = 0; first < blocks; first += run)
      for (int piece = 0; piece < cache_.pieces; piece++)
        for (int block = first; block < std::min(blocks, first + run); block++)
          *next++ = cache_.values(table[block], task.head, piece);
    const int upcoming = table[segment + 1 < task.span->end_segment() ? blocks : 0];
    for (int i = 0; i < kAhead; i++) *next++ = cache_.keys(upcoming, task.head, i % cache_.pieces);
    return list.data();
  }

  // Turns scores into softmax weights in place, but leaves the division by their sum to `finish`.
  // Tokens from `visible` to `width` are masked: they get a weight of zero.
  void weigh(float* scores, int visible, int width, float* state) const {
    std::fill(scores + visible, scores + width, -INFINITY);
    Floats largest = splat(-INFINITY), total{};
    for (int i = 0; i < width; i += kLanes) largest = max_of(largest, load(scores + i));
    // A row may see nothing of a segment. Its peak must then be finite, or the weights are NaN.
    const float most = std::max(max_lanes(largest), -FLT_MAX), scale = scale_;
    for (int i = 0; i < width; i += kLanes) {
      const Floats weight = exp_negative((load(scores + i) - most) * scale);
      total += weight;
      store(scores + i, weight);
    }
    peak(state) = most;
    mass(state) = sum_lanes(total);
  }

  // Adds the states of a later segment to `states`, rescaling both to their common peak.
  void merge(float* states, float* later, int count) const {
    for (int row = 0; row < count; row++, states += state_size_, later += state_size_) {
      const float most = std::max(peak(states), peak(later));
      const Floats fade = exp_negative(Floats{peak(states) - most, peak(later) - most} * scale_);
      for (int i = 0; i < padded_; i += kLanes)
        store(states + i,
              multiply_add(load(states + i), splat(fade[0]), load(later + i) * fade[1]));
      mass(states) = mass(states) * fade[0] + mass(later) * fade[1];
      peak(states) = most;
    }
  }

  void finish(const Task& task, float* states) const {
    for (int row = 0; row < rows(*task.span); row++, states += state_size_) {
      float* target = out_ + query_row(task, row) * head_size_;
      const float share = 1 / mass(states);
      if constexpr (kIsInt8) codec_.decode_values(states, task.head);
      for (int i = 0; i < head_size_; i++) target[i] = states[i] * share;
    }
  }

  const KvCache<Stored> cache_;
  const Int8Codec codec_;
  const Rows queries_;
  float* const out_;
  const int heads_, group_, head_size_, padded_, state_size_;
  const float scale_;
};

}  // namespace

// Writes the new keys and values to the cache, then attends. Only an int8 cache has scales and a
// balance (kv_int8.h). `window_blocks` is empty without a sliding window (plan.h).
void paged_attention(const Output& out, const Output& cache, const Output& scales,
                     const Tensor& balance, const Tensor& query, const Tensor& key,
                     const Tensor& value, const Tensor& positions, const Tensor& starts,
                     const Tensor& block_tables, const Tensor& window_blocks, float scale,
                     int64_t window_size) {
  require(query.rank == 3 && cache.rank == 5 && query.rows() >= query.shape[0] && scale > 0,
          "paged_attention: expected [tokens, heads, head_size], a cache and a positive scale");
  const int64_t tokens = query.shape[0], kv_heads = cache.shape[1], head_size = query.width();
  require(kv_heads > 0 && query.shape[1] % kv_heads == 0 && positions.has_shape({tokens}) &&
              key.has_shape({tokens, kv_heads, head_size}) && value.has_shape_of(key) &&
              out.has_shape({tokens, query.shape[1] * head_size}) &&
              cache.has_shape({cache.shape[0], kv_heads, 2, kBlock,
                               round_up(head_size, cache.holds<int8_t>() ? kRotation : kPanel)}),
          "paged_attention: shapes do not agree");
  Window window{int(std::clamp<int64_t>(window_size, 0, INT_MAX)), window_blocks, {}};
  const auto spans = find_spans(positions, starts, block_tables, cache.shape[0], window);
  const auto run = [&](const auto& attention) {
    // Everything is written first: a sequence may read blocks that another fills in this step.
    attention.write(spans, Rows(key), Rows(value));
    attention.attend(spans);
  };
  if (cache.holds<int8_t>())
    run(Attention<int8_t>(out, cache, query, scale,
                          Int8Codec::of(cache, scales, balance, head_size)));
  else if (cache.holds<Bf16>())
    run(Attention<Bf16>(out, cache, query, scale));
  else
    run(Attention<float>(out, cache, query, scale));
}
REGISTER_KERNEL(paged_attention, Gil::kRelease);
