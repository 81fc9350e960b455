// Causal grouped-query attention over the paged KV cache. All the query heads that share a KV head
// are rows of one matrix product, so the cache is read once.
//
// The softmax is computed online. A query's sum is cut into segments at fixed positions. They are
// merged in order, by one thread or many, so prefill and decode give the same bits. With a
// window, tokens behind it have a weight of exactly zero, so skipping their blocks changes no bit.
#include "attention/panels.h"
#include "powers.h"
#include "registry.h"

#if defined(CORELM_QUAD_DOT) && !defined(CORELM_SIGNED_BYTES) && !defined(CORELM_TILES)
#include "attention/bytes.h"
using Int8Products = ByteProducts;  // as Int8KVCache.byte_levels says
#else
using Int8Products = PanelProducts<int8_t>;
#endif

namespace {

// One head's rows lie too far apart for the CPU's own prefetching.
constexpr int kRowsAhead = 4;

template <class Products>
class Attention {
 public:
  Attention(const Output& out, const Tensor& query, Geometry geometry, const Products& products,
            const float* sinks)
      : products_(products),
        geometry_(geometry),
        queries_(query),
        out_(out.dense<float>()),
        sinks_(sinks),
        heads_(query.shape[1]),
        kv_heads_(heads_ / geometry.group),
        state_size_(geometry.state_size()) {}

  void write(const std::vector<Span>& spans, const Rows& keys, const Rows& values) const {
    parallel_for(spans.size() * kv_heads_, [&](int64_t index) {
      const Span& span = spans[index % spans.size()];
      const int64_t head = index / spans.size();
      std::vector<float> spare_key, spare_value;
      for (int i = 0; i < span.tokens; i++) {
        const int64_t row = (span.first_token + i) * kv_heads_ + head;
        const int block = span.blocks[span.position / kBlock], token = (span.position + i) % kBlock;
        if (i + kRowsAhead < span.tokens)
          keys.prefetch(row + kRowsAhead * kv_heads_),
              values.prefetch(row + kRowsAhead * kv_heads_);
        products_.write(block, head, token, keys.read(row, spare_key),
                        values.read(row, spare_value));
      }
    });
  }

  void attend(const std::vector<Span>& spans) const {
    const Plan plan = plan_tasks(spans, kv_heads_, geometry_.group, state_size_);
    thread_local Scratch scratch;
    float* partials = scratch.floats(plan.partials_size);
    parallel_for(plan.tasks.size(), [&](int64_t index) { run(plan.tasks[index], partials); });
    parallel_for(plan.merges.size(), [&](int64_t index) {
      const Task& task = plan.merges[index];
      const int count = task.rows();
      float* states = partials + task.partial;
      for (int segment = 1; segment < task.span->segments(); segment++)
        merge(states, states + segment * count * state_size_, count);
      finish(task, states);
    });
  }

 private:
  // The index of a task's row among all [token, head] rows of the query and the result.
  int64_t query_row(const Task& task, int row) const {
    return (task.span->first_token + row / task.group) * heads_ + task.first_query +
           row % task.group;
  }

  void run(const Task& task, float* partials) const {
    const int count = task.rows();
    const auto buffers = products_.buffers_for(count);
    std::vector<float> spare;
    for (int row = 0; row < count; row++) {
      if (row + kRowsAhead < count) queries_.prefetch(query_row(task, row + kRowsAhead));
      products_.set_query(buffers, count, row, queries_.read(query_row(task, row), spare),
                          task.head);
    }
    float *latest, *total;  // the states of the latest segment, and of all so far
    thread_local Scratch scratch;
    scratch.divide(Slice{latest, count * state_size_}, Slice{total, count * state_size_});
    if (task.partial >= 0) total = partials + task.partial;
    for (int index = task.first_segment; index < task.end_segment; index++) {
      const bool is_first = index == task.first_segment;
      products_.attend(CacheSegment(task, index), buffers, is_first ? total : latest);
      if (!is_first) merge(total, latest, count);
    }
    if (task.partial < 0) finish(task, total);
  }

  // Adds the states of a later segment to `states`, rescaling both to their common peak.
  void merge(float* states, float* later, int count) const {
    const Geometry own = geometry_;
    for (int top = 0; top < count; top += kLanes) {  // a lane for each row
      const int rows = std::min(count - top, kLanes);
      Floats peaks{}, later_peaks{};
      for (int row = 0; row < rows; row++) {
        peaks[row] = own.peak(states + row * state_size_);
        later_peaks[row] = own.peak(later + row * state_size_);
      }
      const Floats most = max_of(later_peaks, peaks);
      const Floats fade = exp_negative((peaks - most) * own.scale);
      const Floats later_fade = exp_negative((later_peaks - most) * own.scale);
      for (int row = 0; row < rows; row++, states += state_size_, later += state_size_) {
        for (int i = 0; i < own.padded; i += kLanes)
          store(states + i, multiply_add(load(states + i), splat(fade[row]),
                                         load(later + i) * later_fade[row]));
        own.mass(states) = own.mass(states) * fade[row] + own.mass(later) * later_fade[row];
        own.peak(states) = most[row];
      }
    }
  }

  void finish(const Task& task, float* states) const {
    const int head_size = geometry_.head_size;
    for (int row = 0; row < task.rows(); row++, states += state_size_) {
      float* target = out_ + query_row(task, row) * head_size;
      if (row + kRowsAhead < task.rows())
        prefetch_floats(out_ + query_row(task, row + kRowsAhead) * head_size, head_size);
      float mass = geometry_.mass(states);
      if (sinks_)
        mass += std::exp(sinks_[query_row(task, row) % heads_] -
                         geometry_.peak(states) * geometry_.scale);
      const float share = 1 / mass;
      products_.decode(states, task.head);
      for (int i = 0; i < head_size; i++) target[i] = states[i] * share;
    }
  }

  const Products products_;
  const Geometry geometry_;
  const Rows queries_;
  float* const out_;
  const float* const sinks_;  // [head], or null
  const int heads_, kv_heads_, state_size_;
};

}  // namespace

// Writes the new keys and values to the cache, then attends. Only an int8 cache has scales and a
// balance (kv_int8.h). `window_blocks` is empty without a sliding window (plan.h). A layer that
// reads another's cache has a key of shape [0]. `sinks` is empty, or a score for each head that
// joins the softmax without a value.
void paged_attention(const Output& out, const Output& cache, const Output& scales,
                     const Tensor& balance, const Tensor& query, const Tensor& key,
                     const Tensor& value, const Tensor& positions, const Tensor& starts,
                     const Tensor& block_tables, const Tensor& window_blocks, const Tensor& sinks,
                     float scale, int64_t window_size) {
  require(query.rank == 3 && cache.rank == 5 && query.rows() >= query.shape[0] && scale > 0,
          "paged_attention: expected [tokens, heads, head_size], a cache and a positive scale");
  const int64_t tokens = query.shape[0], kv_heads = cache.shape[1], head_size = query.width();
  const bool writes = !key.has_shape({0});
  require(sinks.has_shape({0}) || sinks.has_shape({query.shape[1]}),
          "paged_attention: expected a sink for each head");
  require(kv_heads > 0 && query.shape[1] > 0 && query.shape[1] % kv_heads == 0 &&
              positions.has_shape({tokens}) &&
              (!writes || key.has_shape({tokens, kv_heads, head_size})) &&
              value.has_shape_of(key) && out.has_shape({tokens, query.shape[1] * head_size}) &&
              cache.has_shape({cache.shape[0], kv_heads, 2, kBlock,
                               round_up(head_size, cache.holds<int8_t>() ? kRotation : kPanel)}),
          "paged_attention: shapes do not agree");
  Window window{int(std::clamp<int64_t>(window_size, 0, INT_MAX)), window_blocks, {}};
  const auto spans = find_spans(positions, starts, block_tables, cache.shape[0], window);
  const Geometry geometry{int(query.shape[1] / kv_heads), int(head_size), int(cache.width()),
                          scale};
  const auto run = [&](const auto& products) {
    const Attention attention(out, query, geometry, products,
                              sinks.width() ? sinks.dense<float>() : nullptr);
    // Everything is written first: a sequence may read blocks that another fills in this step.
    if (writes) attention.write(spans, Rows(key), Rows(value));
    attention.attend(spans);
  };
  if (cache.holds<int8_t>())
    run(Int8Products(cache, geometry, Int8Codec::of(cache, scales, balance, head_size)));
  else if (cache.holds<Bf16>())
    run(PanelProducts<Bf16>(cache, geometry));
  else
    run(PanelProducts<float>(cache, geometry));
}
REGISTER_KERNEL(paged_attention, Gil::kRelease);
