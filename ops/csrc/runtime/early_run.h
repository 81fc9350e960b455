// A program's run that the team's other threads begin, while the calling thread is in Python.
#pragma once
#include <atomic>
#include <memory>

#include "runtime/program.h"

class EarlyRun {
 public:
  EarlyRun(Program& program, int64_t tokens, std::vector<Tensor> inputs)
      : program_(program), tokens_(tokens), inputs_(std::move(inputs)) {}

  // The program and the inputs must live until the run is finished, dropped or halted.
  static void start(const std::shared_ptr<EarlyRun>& run);
  // Runs the rest with the whole team, and returns the seconds that it had run before. If it was
  // dropped or never began, nothing runs, and the result is negative.
  double finish();
  // Ends this thread's early run, if it has one, after the call that it is in.
  static void drop();
  // Any thread may call this. Afterwards the run reads and writes nothing.
  void halt();

 private:
  void lead();

  Program& program_;
  const int64_t tokens_;
  const std::vector<Tensor> inputs_;
  size_t next_call_ = 0;
  double seconds_ = 0;
  bool has_failed_ = false;
  std::atomic<bool> must_pause_ = false, is_running_ = false;
};
