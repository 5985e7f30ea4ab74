#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/arithmetic.h"
#include "base/fork.h"
#include "base/function_ref.h"

namespace moiety {

// A work-stealing pool of threads for parallel loops. The calling thread is thread 0 and works too.
//
// Each thread has a run of consecutive tasks with a counter of its own, and steals from the others' runs once
// its own is done. So threads seldom contend, and a task can prefetch what the next one will read.
//
// A loop ends when its tasks are done, not when every thread has shown up, so a thread that is asleep or
// has lost its core delays nobody.
class ThreadPool {
 public:
  using Task = FunctionRef<void(int task, int thread)>;

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return Count(helpers_) + 1; }

  // Returns a counter that rises as long as loops make progress. Any thread may read it.
  std::uint64_t progress() const { return progress_; }

  // Runs tasks 0 to count - 1, then rethrows the first exception that a task threw. Not reentrant.
  void ParallelFor(int count, Task task);

 private:
  // One thread's share of a loop's tasks. Its end is in the high half of the word and its next task in the
  // low half, so that claiming a task is a single addition.
  struct alignas(64) Run {
    std::atomic<std::uint64_t> end_and_next{0};
  };

  // The main loop of a helper thread.
  void Help(int thread);
  void RunTasks(int thread);
  // Claims and runs tasks of `run` until none is left. Returns the number of tasks run.
  int Drain(Run& run, int thread);
  void Stop();
  void CountProgress() {
    progress_.store(progress_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

  // The current loop's body. A thread reads it only after claiming a task, which keeps the loop from ending.
  const Task* task_ = nullptr;

  std::vector<Run> runs_;

  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<unsigned> loops_{0};
  std::atomic<bool> stopping_{false};

  alignas(64) std::atomic<std::uint64_t> progress_{0};

  std::mutex error_mutex_;
  std::exception_ptr error_;
  ForkCheck process_;
  std::vector<std::thread> helpers_;
};

}  // namespace moiety
