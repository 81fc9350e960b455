#include "runtime/program.h"

#include <exception>
#include <mutex>

#include "threads.h"

namespace {

void bind(Call& call, int64_t tokens, std::span<const Tensor> inputs) {
  for (size_t i = 0; i < call.bindings.size(); i++) {
    const auto [input, rows_per_token] = call.bindings[i];
    Tensor& tensor = call.arguments[i].tensor;
    require(input < int(inputs.size()), "a replay lacks an input");
    if (input >= 0) tensor = inputs[input];
    if (input < 0 && rows_per_token) tensor.shape[0] = rows_per_token * tokens;
    require(input < 0 || !rows_per_token || call.function->fusion != Fusion::kPerToken ||
                tensor.shape[0] == rows_per_token * tokens,
            "a replay's input does not have a row for each token");
  }
}

void call_on_token(const Call& call, int64_t token) {
  Argument arguments[kMostParameters];
  std::ranges::copy(call.arguments, arguments);
  for (size_t i = 0; i < call.bindings.size(); i++)
    if (const int rows = call.bindings[i].rows_per_token) {
      Tensor& tensor = arguments[i].tensor;
      tensor.address =
          static_cast<char*>(tensor.address) + token * rows * tensor.strides[0] * tensor.bits / 8;
      tensor.shape[0] = rows;
    }
  call.function->call(arguments);
}

// Each task runs all of `small` on one token, and then prepares it for `next`, if there is one.
void run_fused(std::span<const Call> small, const Call* next, int64_t tokens) {
  std::exception_ptr failure;
  std::mutex lock;
  const auto take_token = [&](int64_t token) {
    try {
      for (const Call& call : small) call_on_token(call, token);
    } catch (...) {
      const std::lock_guard guard(lock);
      failure = std::current_exception();
    }
  };
  const TaskRef task(take_token);
  if (next) {
    const ScopedTask<kFused> scope(task);
    next->function->call(next->arguments.data());
  } else {
    parallel_for(tokens, task);
  }
  if (failure) std::rethrow_exception(failure);
}

bool takes_tokens(const Call& call) {
  return call.function->fusion == Fusion::kAfterPerToken && call.bindings[1].rows_per_token == 1 &&
         call.arguments[1].tensor.rank == 2;
}

// The weights that stream past evict all else, and the leader alone would then wait for it: the
// calls up to the next parallel one, and their vectors, such as a norm's weights.
void prefetch_small_operands(std::span<const Call> calls) {
  asm volatile("");  // else GCC drops a call that only prefetches
  constexpr int64_t kMostFloats = 4096;
  for (const Call& call : calls) {
    for (size_t i = 0; i < call.bindings.size(); i++) {
      const Tensor& tensor = call.arguments[i].tensor;
      if (call.bindings[i].input < 0 && tensor.rank == 1 && tensor.bits == 32)
        prefetch_floats(static_cast<float*>(tensor.address), std::min(tensor.width(), kMostFloats));
    }
    if (call.function->fusion != Fusion::kPerToken) return;
  }
}

// Runs the first call, with those that can be fused to it. Returns how many calls ran.
size_t run_next(std::span<Call> calls, int64_t tokens, std::span<const Tensor> inputs) {
  size_t small = 0;
  while (tokens > 1 && small < calls.size() && calls[small].function->fusion == Fusion::kPerToken)
    small++;
  const bool has_next = small < calls.size() && (small == 0 || takes_tokens(calls[small]));
  for (Call& call : calls.first(small + has_next)) bind(call, tokens, inputs);
  const auto later = calls.subspan(small + has_next);
  const auto prefetch = [&](int64_t) { prefetch_small_operands(later); };
  const TaskRef aside(prefetch);
  const ScopedTask<kAside> scope(aside);
  const auto product = std::ranges::find_if(later, [](auto& call) { return call.weight.start; });
  const NextWeight next_weight(product == later.end() ? nullptr : &product->weight);
  if (small)
    run_fused(calls.first(small), has_next ? &calls[small] : nullptr, tokens);
  else
    calls[0].function->call(calls[0].arguments.data());
  if (WeightStreams& own = calls[small + has_next - 1].weight; !own.start)
    own = NextWeight::last_used;
  return small + has_next;
}

}  // namespace

void Program::add(Call call) {
  require(call.bindings.size() == call.arguments.size(), "each argument needs a binding");
  calls_.push_back(std::move(call));
}

void Program::run(int64_t tokens, std::span<const Tensor> inputs, size_t first) {
  with_team([&](int64_t) {
    while (first < calls_.size()) first = run_from(first, tokens, inputs);
  });
}

size_t Program::run_from(size_t first, int64_t tokens, std::span<const Tensor> inputs) {
  const double start = timing.now(), parallel_start = timing.parallel_seconds;
  const size_t next = first + run_next(std::span(calls_).subspan(first), tokens, inputs);
  if (timing.is_on) {
    calls_[next - 1].seconds += timing.now() - start;
    calls_[next - 1].parallel_seconds += timing.parallel_seconds - parallel_start;
  }
  return next;
}
