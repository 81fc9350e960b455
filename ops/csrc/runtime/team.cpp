// The threads of one parallel region. One, the leader, runs the serial code, and posts each
// parallel_for to the others. It waits for the tasks to be done, and not for the threads to arrive.
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <exception>

#include "next_weight.h"
#include "registry.h"
#include "threads.h"

// The two halves of `#pragma omp parallel`, in libgomp's stable interface.
extern "C" void GOMP_parallel_start(void (*run)(void*), void* data, unsigned threads);
extern "C" void GOMP_parallel_end();

namespace {

// A worker steals from this many neighbours, whose data is near. The leader steals from all.
constexpr int kMostVictims = 8;
constexpr int kSpinsBeforeYield = 1000;

void spin_until(const auto& is_ready) {
  for (int spins = 0; !is_ready(); spins += spins < kSpinsBeforeYield) {
    if (spins == kSpinsBeforeYield) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("isb");
#endif
  }
}

// One thread's tasks. The next one and the end share a word, so one addition claims tasks.
class alignas(64) TaskRange {
 public:
  void set(uint64_t first, uint64_t end) {
    word_.store(end << 32 | first, std::memory_order_release);
  }
  bool has_tasks() const { return is_task(word_.load(std::memory_order_relaxed)); }

  // Takes an eighth of what is left, because each claim stalls the core until its stores are done.
  // Returns the first task and the end of those taken.
  std::pair<uint32_t, uint32_t> claim() {
    const uint64_t seen = word_.load(std::memory_order_relaxed);
    if (!is_task(seen)) return {};
    const uint32_t wanted = 1 + ((seen >> 32) - uint32_t(seen)) / 8;
    const uint64_t word = word_.fetch_add(wanted, std::memory_order_acquire);
    if (!is_task(word)) return {};
    return {word, std::min<uint32_t>(word + wanted, word >> 32)};
  }

 private:
  static bool is_task(uint64_t word) { return uint32_t(word) < word >> 32; }
  std::atomic<uint64_t> word_ = 0;
};

class Team {
 public:
  explicit Team(int size) : ranges_(size) {}

  void distribute(int64_t count, const TaskRef& task) {
    const int size = ranges_.size();
    task_ = &task;
    unfinished_.store(count, std::memory_order_relaxed);
    for (int thread = size - 1; thread >= 0; thread--)
      ranges_[thread].set(ceil_div(count * thread, size), ceil_div(count * (thread + 1), size));
    next_weight_.store(NextWeight::posted, std::memory_order_release);
    if (const TaskRef* aside = std::exchange(ScopedTask<kAside>::current, nullptr)) (*aside)(0);
    work(omp_get_thread_num(), size);
    spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
  }

  void serve(int thread) {
    for (Prefetcher prefetcher(thread, ranges_.size());;) {
      spin_until([&] {
        if (ranges_[thread].has_tasks() || is_dismissed_.load()) return true;
        return prefetcher.advance(next_weight_.load(std::memory_order_acquire)), false;
      });
      if (is_dismissed_.load()) return;
      work(thread, std::min<int>(ranges_.size(), 1 + kMostVictims));
    }
  }

  void dismiss() { is_dismissed_.store(true); }

 private:
  // A parallel_for cannot end while a claimed task is unfinished, so `task_` cannot be stale here.
  void work(int thread, int turns) {
    for (int turn = 0; turn < turns; turn++) {
      TaskRange& range = ranges_[(thread + turn) % ranges_.size()];
      int64_t done = 0;
      for (auto tasks = range.claim(); tasks.second; tasks = range.claim())
        for (uint32_t index = tasks.first; index < tasks.second; index++, done++)
          run(thread, index);
      if (done) unfinished_.fetch_sub(done, std::memory_order_release);
      if (unfinished_.load(std::memory_order_relaxed) == 0) return;
    }
  }

  void run(int thread, uint32_t index) const {
    if (thread != timing.slow_thread) [[likely]]
      return (*task_)(index);
    const double start = omp_get_wtime();
    (*task_)(index);
    for (const double end = 2 * omp_get_wtime() - start; omp_get_wtime() < end;) continue;
  }

  std::vector<TaskRange> ranges_;
  std::atomic<bool> is_dismissed_ = false;
  alignas(64) const TaskRef* task_ = nullptr;
  std::atomic<const WeightStreams*> next_weight_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
};

thread_local Team* current_team = nullptr;  // null within a task, where parallel_for is serial

// A region that stays open while the thread that started it does other work.
class OpenRegion {
 public:
  explicit OpenRegion(std::function<void()> body) : body_(std::move(body)) {
    GOMP_parallel_start([](void* own) { static_cast<OpenRegion*>(own)->enter(); }, this, 0);
    if (omp_get_num_threads() == 1) team_.dismiss();
  }
  ~OpenRegion() { team_.serve(0), GOMP_parallel_end(); }

 private:
  void enter() {
    if (const int thread = omp_get_thread_num(); thread > 1) return team_.serve(thread);
    current_team = &team_;
    body_();
    current_team = nullptr;
    team_.dismiss();
  }

  Team team_{omp_get_max_threads()};
  const std::function<void()> body_;
};

thread_local std::unique_ptr<OpenRegion> open_region;

}  // namespace

bool start_team(std::function<void()> body) {
  if (omp_get_level() > 0 || omp_get_max_threads() == 1) return false;
  open_region = std::make_unique<OpenRegion>(std::move(body));
  if (omp_get_num_threads() == 1) join_team();
  return bool(open_region);
}

void join_team() { open_region.reset(); }

void with_team(TaskRef body) {
  if (omp_get_max_threads() == 1) return body(0);
  Team team(omp_get_max_threads());
  std::exception_ptr failure;
  // This always uses the whole team, because libgomp ends the threads that a region leaves out.
#pragma omp parallel
  if (const int thread = omp_get_thread_num()) {
    team.serve(thread);
  } else {
    current_team = &team;
    try {
      body(0);
    } catch (...) {
      failure = std::current_exception();
    }
    current_team = nullptr;
    team.dismiss();
  }
  if (failure) std::rethrow_exception(failure);
}

void parallel_for(int64_t count, TaskRef task) {
  if (count > 1 && current_team) {
    Team* team = std::exchange(current_team, nullptr);
    const double start = timing.now();
    team->distribute(count, task);
    if (timing.is_on) timing.parallel_seconds += timing.now() - start;
    current_team = team;
  } else if (count > 1 && omp_get_max_threads() > 1 && omp_get_level() == 0) {
    with_team([&](int64_t) { parallel_for(count, task); });
  } else {
    for (int64_t index = 0; index < count; index++) task(index);
  }
}

void set_timing(bool is_on) { timing.is_on = is_on; }
REGISTER_HELPER(set_timing, Gil::kKeep);

void set_slow_thread(int64_t thread) { timing.slow_thread = thread; }
REGISTER_HELPER(set_slow_thread, Gil::kKeep);

// The operating system's id of each thread of the calling thread's team, or 0 if it has fewer.
void team_thread_ids(const Output& ids) {
  int32_t* id = ids.dense<int32_t>();
  std::fill_n(id, ids.width(), 0);
#pragma omp parallel
  if (omp_get_thread_num() < ids.width()) id[omp_get_thread_num()] = gettid();
}
REGISTER_HELPER(team_thread_ids, Gil::kRelease);
