// Sharing work among the threads of torch's OpenMP team.
#pragma once
#include <omp.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "simd.h"

// Refers to a callable that takes an index, without owning it.
class TaskRef {
 public:
  template <class Task>
  TaskRef(const Task& task)
      : task_(&task),
        call_([](const void* own, int64_t index) { (*static_cast<const Task*>(own))(index); }) {}
  void operator()(int64_t index) const { call_(task_, index); }

 private:
  const void* task_;
  void (*call_)(const void*, int64_t);
};

// Runs task(0) ... task(count - 1), which must not throw. Each thread runs its own range of tasks
// in order, so that it prefetches the data that it will use. Then it steals work from others, so
// that a thread which the operating system has paused does not hold up the rest.
void parallel_for(int64_t count, TaskRef task);

// Runs body(0) on this thread, in one parallel region that serves every parallel_for within it.
void with_team(TaskRef body);

// As with_team, but on the team's second thread, and it returns at once. `body` must not throw.
// Until join_team, this thread's own parallel regions are serial. False if it has no second thread.
bool start_team(std::function<void()> body);
// Takes tasks until the body of this thread's start_team has ended, if it has one.
void join_team();

// For benchmarks. While it is on, parallel_for adds up the time that it takes.
struct Timing {
  bool is_on = false;
  int slow_thread = -1;  // which takes twice as long over each task, as a slow core would
  double parallel_seconds = 0;
  double now() const { return is_on ? omp_get_wtime() : 0; }
};
inline Timing timing;

// Runs task(row) for cheap rows of `width` elements, in groups large enough to be worth a thread.
template <class Task>
void parallel_rows(int64_t rows, int64_t width, const Task& task) {
  const int64_t group = ceil_div(8192, std::max<int64_t>(width, 1));
  parallel_for(ceil_div(rows, group), [&](int64_t index) {
    for (int64_t row = index * group; row < std::min(rows, (index + 1) * group); row++) task(row);
  });
}

enum TaskRole {
  kFused,  // parallel_input_rows runs it on each row first
  kAside,  // the next parallel_for runs it once, when the other threads have their tasks
};

// A task that has this role on this thread, while the object exists.
template <TaskRole>
struct ScopedTask {
  static inline thread_local const TaskRef* current = nullptr;
  explicit ScopedTask(const TaskRef& task) { current = &task; }
  ~ScopedTask() { current = nullptr; }
};

// parallel_rows over a kernel's input, whose rows a replay may compute in the same tasks.
template <class Task>
void parallel_input_rows(int64_t rows, int64_t width, const Task& task) {
  const TaskRef* before = ScopedTask<kFused>::current;
  parallel_rows(rows, before ? 4 * std::max<int64_t>(width, 512) : width, [&](int64_t row) {
    if (before) (*before)(row);
    task(row);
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
// Each request invalidates the one before.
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
