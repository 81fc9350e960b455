// Sharing work among the threads of torch's OpenMP team.
#pragma once
#include <omp.h>

#include <atomic>
#include <memory>
#include <vector>

#include "simd.h"

// Runs task(0) ... task(count - 1), which must not throw. Each thread runs its own stretch of tasks
// in order, so that it prefetches the data that it will use. Then it steals work from the others,
// so that a thread which the operating system has paused does not hold up the rest.
template <class Task>
void parallel_for(int64_t count, const Task& task) {
  const int threads = omp_get_max_threads();
  if (threads == 1 || count <= 1) {
    for (int64_t index = 0; index < count; index++) task(index);
    return;
  }
  struct alignas(64) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Stretch> stretches(threads);
  for (int thread = 0; thread < threads; thread++) {
    stretches[thread].next.store(count * thread / threads, std::memory_order_relaxed);
    stretches[thread].end = count * (thread + 1) / threads;
  }
  // This always uses the whole team, because libgomp ends the threads that a region leaves out.
#pragma omp parallel
  for (int turn = 0; turn < threads; turn++) {
    Stretch& stretch = stretches[(omp_get_thread_num() + turn) % threads];
    while (stretch.next.load(std::memory_order_relaxed) < stretch.end) {
      const int64_t index = stretch.next.fetch_add(1, std::memory_order_relaxed);
      if (index < stretch.end) task(index);
    }
  }
}

// Runs task(row) for cheap rows of `width` elements, in groups large enough to be worth a thread.
template <class Task>
void parallel_rows(int64_t rows, int64_t width, const Task& task) {
  const int64_t group = ceil_div(8192, std::max<int64_t>(width, 1));
  parallel_for(ceil_div(rows, group), [&](int64_t index) {
    for (int64_t row = index * group; row < std::min(rows, (index + 1) * group); row++) task(row);
  });
}

// A request to Scratch::divide: set `pointer` to an array of `count` elements.
template <class Element>
struct Slice {
  Element*& pointer;
  int64_t count;
  Slice(Element*& pointer, int64_t count) : pointer(pointer), count(count) {}
  int64_t floats() const { return round_up(count * sizeof(Element), 64) / sizeof(float); }
};

// Uninitialised memory that a `thread_local` keeps between calls, so steps cause no page faults.
// Each request takes the place of the one before.
class Scratch {
 public:
  float* floats(int64_t count) {
    if (count > capacity_) {
      capacity_ = round_up(count, 16);
      lines_.reset(new CacheLine[capacity_ / 16]);
    }
    return reinterpret_cast<float*>(lines_.get());
  }

  // Provides several arrays at once. Each starts on a cache line.
  template <class... Elements>
  void divide(Slice<Elements>... slices) {
    float* next = floats((slices.floats() + ...));
    ((slices.pointer = reinterpret_cast<Elements*>(next), next += slices.floats()), ...);
  }

 private:
  struct alignas(64) CacheLine {
    float values[16];
  };
  std::unique_ptr<CacheLine[]> lines_;
  int64_t capacity_ = 0;
};
