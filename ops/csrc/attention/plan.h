// How the attention of one batch is divided into tasks for the threads.
#pragma once
#include <omp.h>

#include <climits>

#include "attention/kv_cache.h"
#include "layout.h"
#include "matmul/product.h"

// A sequence's cached tokens are attended to in segments of this many.
constexpr int kSegment = kChunk;
constexpr int kSegmentBlocks = kSegment / kBlock;
constexpr int64_t kMostPartials = 16 << 20;  // floats of partial results not yet merged

// The new tokens of one sequence that fall in one block of the cache.
struct Span {
  const int32_t* blocks;  // the sequence's block table
  int64_t first_token;    // in the batch
  int position, tokens;
  int window;  // how many tokens a query sees, its own included

  int length() const { return position + tokens; }
  int first_seen(int token) const { return std::max(0, position + token + 1 - window); }
  int first_block() const { return first_seen(0) / kBlock; }  // earlier ones may be freed
  int first_segment() const { return first_seen(0) / kSegment; }
  int end_segment() const { return ceil_div(length(), kSegment); }
  int segments() const { return end_segment() - first_segment(); }
};

// A sliding-window layer has a smaller pool of blocks. `window_blocks` maps the block ids in a
// block table to that pool, and `tables` gets the translated tables.
struct Window {
  int size;  // 0 for none
  const Tensor& window_blocks;
  std::vector<int32_t> tables;
};

// Checks the batch's layout against the cache, and cuts its tokens into spans.
inline std::vector<Span> find_spans(const Tensor& positions, const Tensor& starts,
                                    const Tensor& block_tables, int64_t cache_blocks,
                                    Window& window) {
  require(block_tables.rank == 2, "paged_attention: expected a block table for each sequence");
  const int64_t sequences = block_tables.rows();
  const int32_t* position = positions.dense<int32_t>();
  const int32_t* start = checked_starts(starts, sequences, positions.width());
  const int32_t* window_blocks =
      window.window_blocks.width() ? window.window_blocks.dense<int32_t>() : nullptr;
  if (window_blocks) window.tables.resize(sequences * block_tables.width());
  std::vector<Span> spans;
  for (int64_t sequence = 0; sequence < sequences; sequence++) {
    const int64_t offset = sequence * block_tables.width(), own = spans.size();
    const int32_t* given = block_tables.dense<int32_t>() + offset;
    const int32_t* blocks = window_blocks ? window.tables.data() + offset : given;
    const int64_t first = start[sequence], end = start[sequence + 1];
    if (first == end) continue;
    for (int64_t token = first; token < end; token++) {
      require(position[first] >= 0 && position[token] == position[first] + (token - first),
              "paged_attention: a sequence's positions must be consecutive");
      if (token == first || position[token] % kBlock == 0)
        spans.push_back({blocks, token, position[token], 0, window.size ? window.size : INT_MAX});
      spans.back().tokens++;
    }
    const int64_t used = ceil_div(spans.back().length(), kBlock);
    require(used <= block_tables.width(), "paged_attention: a block table is too short");
    for (int64_t i = spans[own].first_block(); i < used; i++) {
      if (window_blocks) {
        require(given[i] >= 0 && given[i] < window.window_blocks.width(),
                "paged_attention: no such window block");
        window.tables[offset + i] = window_blocks[given[i]];
      }
      require(blocks[i] >= 0 && blocks[i] < cache_blocks, "paged_attention: no such block");
    }
  }
  return spans;
}

// A range of segments for one span, and for `group` query heads that share the KV head `head`. A
// task that covers all of the span's segments has a `partial` of -1. Any other leaves its result at
// that offset among the partial results.
struct Task {
  const Span* span;
  int head, first_query, group, first_segment, end_segment;
  int64_t partial;
  int rows() const { return span->tokens * group; }
};

struct Plan {
  std::vector<Task> tasks;
  std::vector<Task> merges;   // one for each span and head that was split into several tasks
  int64_t partials_size = 0;  // in floats
};

// All query heads of a KV head go together, so that its cache is read once. But at short contexts
// that would leave threads without a task.
inline int heads_per_task(const std::vector<Span>& spans, int64_t kv_heads, int group) {
  int64_t tasks = 0;
  for (const Span& span : spans) tasks += kv_heads * span.segments();
  int parts = std::clamp<int64_t>(omp_get_max_threads() / std::max<int64_t>(tasks, 1), 1, group);
  while (group % parts) parts--;
  return group / parts;
}

// A span is split by segment if it is short, as in decode, or if there are too few spans to keep
// the threads busy. A partial result takes `state_size` floats for each row.
inline Plan plan_tasks(const std::vector<Span>& spans, int64_t kv_heads, int whole_group,
                       int64_t state_size) {
  const bool few = int64_t(spans.size()) * kv_heads < 4 * omp_get_max_threads();
  const int group = heads_per_task(spans, kv_heads, whole_group);
  Plan plan;
  for (int query = 0; query < kv_heads * whole_group; query += group)
    for (const Span& span : spans) {
      Task task{&span, query / whole_group, query, group, span.first_segment(), span.end_segment(),
                -1};
      const int64_t partial_size = task.rows() * state_size;
      const bool has_room = plan.partials_size + span.segments() * partial_size <= kMostPartials;
      if (span.segments() == 1 || !(few || span.tokens <= 8) || !has_room) {
        plan.tasks.push_back(task);
        continue;
      }
      task.partial = plan.partials_size;
      plan.merges.push_back(task);
      for (; task.first_segment < span.end_segment(); task.first_segment++) {
        task.end_segment = task.first_segment + 1;
        plan.tasks.push_back(task);
        task.partial = plan.partials_size += partial_size;
      }
    }
  return plan;
}
