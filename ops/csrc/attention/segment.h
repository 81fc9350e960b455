// The unit of attention's arithmetic: some rows of queries over one segment of the cache.
//
// attention.cpp does the rest, with a class for each kind of product (panels.h, bytes.h) that has:
//   write(block, head, token, key, value)        stores one token
//   buffers_for(rows)                            this thread's working memory for one task
//   set_query(buffers, rows, row, query, head)   prepares a row
//   attend(segment, buffers, states)             computes each row's state over that segment alone
//   decode(state, head)                          turns a final state into a sum of plain values
#pragma once
#include <cfloat>

#include "attention/plan.h"

// A row's state is its weighted sum of values, followed by its largest score (the peak) and its
// sum of softmax weights (the mass).
struct Geometry {
  int group, head_size, padded;
  float scale;

  int state_size() const { return padded + kLanes; }
  float& peak(float* state) const { return state[padded]; }
  float& mass(float* state) const { return state[padded + 1]; }
  // With an int8 cache, the weighted sum is first an integer. This factor turns it into a float.
  float& step(float* state) const { return state[padded + 2]; }
};

// The rows are the span's tokens, each with the `group` query heads that share the KV head.
struct CacheSegment {
  const Span& span;
  int head, group, rows, start, tokens, blocks;
  const int32_t* table;  // of its own blocks
  int next_block;        // the first of the next segment, or any block. It is only prefetched.

  CacheSegment(const Task& task, int index)
      : span(*task.span),
        head(task.head),
        group(task.group),
        rows(task.rows()),
        start(std::max(index * kSegment, span.first_block() * kBlock)),
        tokens(std::min((index + 1) * kSegment, span.length()) - start),
        blocks(ceil_div(tokens, kBlock)),
        table(span.blocks + start / kBlock),
        next_block(table[index + 1 < span.end_segment() ? blocks : 0]) {}

  // Sets the scores of the tokens that a row does not see to -inf, and returns each lane's largest.
  // A row may see nothing of a segment. The result is still finite, or its weights would be NaN.
  ALWAYS_INLINE Floats mask(float* scores, int row, int width) const {
    if (span.position + 1 < start + width || tokens < width ||
        span.first_seen(span.tokens - 1) > start) {
      const int token = row / group, visible = std::min(tokens, span.position + token + 1 - start);
      std::fill_n(scores, std::clamp(span.first_seen(token) - start, 0, tokens), -INFINITY);
      std::fill(scores + visible, scores + width, -INFINITY);
    }
    Floats largest[kPanelVectors];
    UNROLLED_FOR (int v = 0; v < kPanelVectors; v++) largest[v] = splat(-FLT_MAX);
    for (int i = 0; i < width; i += kBlock)
      UNROLLED_FOR (int v = 0; v < kPanelVectors; v++)
        largest[v] = max_of(largest[v], load(scores + i + v * kLanes));
    UNROLLED_FOR (int v = 1; v < kPanelVectors; v++) largest[0] = max_of(largest[0], largest[v]);
    return largest[0];
  }
};
