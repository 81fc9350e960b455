// A recorded list of kernel calls. It works for any model: ops/runtime/recording.py fills it.
#pragma once
#include <span>

#include "next_weight.h"
#include "registry.h"

// What changes in an argument from step to step.
struct Binding {
  int input;           // the step's input that replaces it, or -1
  int rows_per_token;  // if not 0, replay sets the first axis to rows_per_token * tokens
};

struct Call {
  const Function* function;
  std::vector<Argument> arguments;
  std::vector<Binding> bindings;
  WeightStreams weight = {};                 // of a product, once it has run
  double seconds = 0, parallel_seconds = 0;  // while timing is on (threads.h)
};

class Program {
 public:
  void add(Call call);
  // Runs the calls from `first` on, in one parallel region. `tokens` is at most as many as were
  // recorded.
  void run(int64_t tokens, std::span<const Tensor> inputs, size_t first = 0);
  // Runs one call, with those that are fused to it, and returns the next one's index.
  size_t run_from(size_t first, int64_t tokens, std::span<const Tensor> inputs);
  std::span<const Call> calls() const { return calls_; }

 private:
  std::vector<Call> calls_;
};
