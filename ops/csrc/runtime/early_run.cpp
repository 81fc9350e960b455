#include "runtime/early_run.h"

#include <sched.h>

#include "threads.h"

namespace {

thread_local std::shared_ptr<EarlyRun> current;

}  // namespace

void EarlyRun::start(const std::shared_ptr<EarlyRun>& run) {
  drop();
  run->is_running_ = true;
  if (start_team([run] { run->lead(); }))
    current = run;
  else
    run->is_running_ = false;
}

void EarlyRun::lead() {
  const double start = omp_get_wtime();
  try {
    while (next_call_ < program_.calls().size() && !must_pause_)
      next_call_ = program_.run_from(next_call_, tokens_, inputs_);
  } catch (...) {
    has_failed_ = true;  // a plain run will report it, if this step is wanted
  }
  seconds_ = omp_get_wtime() - start;
  is_running_ = false;
}

double EarlyRun::finish() {
  const bool is_current = current.get() == this;
  drop();
  if (!is_current || has_failed_) return -1;
  program_.run(tokens_, inputs_, next_call_);
  return seconds_;
}

void EarlyRun::drop() {
  if (!current) return;
  current->must_pause_ = true;
  join_team();
  current.reset();
}

void EarlyRun::halt() {
  if (current.get() == this) drop();
  for (must_pause_ = true; is_running_;) sched_yield();
}

void drop_early_run() { EarlyRun::drop(); }
REGISTER_HELPER(drop_early_run, Gil::kKeep);
