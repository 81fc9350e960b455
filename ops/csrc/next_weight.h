// Memory limits a decode step, and it would be idle during the serial work. So in a replay, threads
// that wait for a task prefetch their part of the next product's weight.
#pragma once
#include <algorithm>
#include <cstdint>

// Threads divide each stream's `bytes` evenly, and read them in order.
struct WeightStreams {
  const uint8_t* start = nullptr;
  int64_t count = 0, stride = 0, bytes = 0;
};

// While the object exists, this thread's parallel_for passes `weight` on to the team.
struct NextWeight {
  static inline thread_local const WeightStreams* posted = nullptr;
  static inline thread_local WeightStreams last_used;  // each product notes its own here
  explicit NextWeight(const WeightStreams* weight) { posted = weight, last_used = {}; }
  ~NextWeight() { posted = nullptr; }
};

// One thread's progress through its part.
class Prefetcher {
 public:
  Prefetcher(int thread, int threads) : thread_(thread), threads_(threads) {}

  void advance(const WeightStreams* weight) {
    if (weight != seen_) {
      seen_ = weight, own_ = weight ? *weight : WeightStreams{};
      at_ = own_.bytes * thread_ / threads_;
      end_ = at_ + std::min(own_.bytes / threads_, kMostBytes);
    }
    if (at_ >= end_) return;
    for (int stream = 0; stream < own_.count; stream++)
      for (int offset = 0; offset < kStepBytes; offset += 64)
        __builtin_prefetch(own_.start + stream * own_.stride + at_ + offset, 0, 2);
    at_ += kStepBytes;
  }

 private:
  static constexpr int64_t kStepBytes = 256, kMostBytes = 64 << 10;  // of each stream
  const int thread_, threads_;
  const WeightStreams* seen_ = nullptr;
  WeightStreams own_;
  int64_t at_ = 0, end_ = 0;
};
