// Reads and checks a BatchLayout's tensors, which give each sequence's rows and state slots.
#pragma once
#include "tensor.h"

inline const int32_t* checked_starts(const Tensor& starts, int64_t sequences, int64_t tokens) {
  const int32_t* start = starts.dense<int32_t>();
  require(starts.has_shape({sequences + 1}) && start[0] == 0 && start[sequences] == tokens &&
              std::is_sorted(start, start + sequences + 1),
          "starts must rise from 0 to the number of tokens");
  return start;
}

struct StateSpan {
  int64_t first, end;  // rows
  int64_t source;      // the slot to start from, or -1 to start from zeros
  int64_t target;
};

// One span for each sequence that has rows.
inline std::vector<StateSpan> checked_spans(int64_t tokens, int64_t slot_count,
                                            const Tensor& positions, const Tensor& starts,
                                            const Tensor& slots, const Tensor& snapshots) {
  const int64_t sequences = slots.rows();
  require(positions.has_shape({tokens}) && snapshots.has_shape({tokens}) &&
              slots.has_shape({sequences, 2}),
          "the batch's layout does not agree with its rows");
  const int32_t *position = positions.dense<int32_t>(),
                *start = checked_starts(starts, sequences, tokens);
  const int32_t *slot = slots.dense<int32_t>(), *snapshot = snapshots.dense<int32_t>();
  const auto exists = [&](int32_t index) { return index >= 0 && index < slot_count; };
  const auto exists_or_none = [&](int32_t index) { return index == -1 || exists(index); };
  require(std::all_of(slot, slot + 2 * sequences, exists) &&
              std::all_of(snapshot, snapshot + tokens, exists_or_none),
          "a slot lies outside the states");
  std::vector<StateSpan> spans;
  for (int64_t i = 0; i < sequences; i++)
    if (start[i] < start[i + 1])
      spans.push_back(
          {start[i], start[i + 1], position[start[i]] ? slot[2 * i] : -1, slot[2 * i + 1]});
  return spans;
}
