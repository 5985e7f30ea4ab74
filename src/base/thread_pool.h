#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/arithmetic.h"
#include "base/core.h"
#include "base/fork.h"
#include "base/function_ref.h"
#include "base/split.h"

namespace moiety {

// A work-stealing pool of threads for parallel loops. The calling thread is thread 0 and works too.
//
// Each thread has a run of consecutive tasks with a counter of its own, and steals from the others' runs once
// its own is done. So threads seldom contend, and a task can prefetch what the next one will read. Threads
// that share an L3 form teams. A thread steals within its team first, and one look tells it whether another
// team has anything left.
//
// A loop ends when its tasks are done, not when every thread has shown up, so a thread that is asleep or
// has no core when a loop begins delays nobody.
class ThreadPool {
 public:
  using Task = FunctionRef<void(int task, int thread)>;

  // The size of a parallel loop.
  struct Loop {
    int tasks = 0;
    std::int64_t bytes = 0;  // The weights and cache that it reads, by which its importance can be judged.
  };

  // `cores` are reserved for this pool. If there is one for each thread, the helpers are pinned to them, and
  // spin while they wait. The first is left to the caller, unpinned, since the threads that it starts would
  // inherit the pinning.
  explicit ThreadPool(int threads, std::span<const Core> cores = {});
  virtual ~ThreadPool();

  int threads() const { return Count(runs_); }

  // Returns a counter that rises as long as loops make progress. Any thread may read it.
  std::uint64_t progress() const { return progress_; }
  // Raises that counter. A task that may take a second calls this as it goes.
  void CountProgress() { progress_.fetch_add(1, std::memory_order_relaxed); }

  // Runs the loop's tasks, then rethrows the first exception that one threw. Not reentrant.
  virtual void Run(Loop loop, Task task);
  void ParallelFor(int tasks, Task task) { Run({tasks}, task); }

 private:
  // One thread's share of a loop's tasks. Its end is in the high half of the word and its next task in the
  // low half, so that claiming a task is a single addition.
  struct alignas(64) TaskRun {
    std::atomic<std::uint64_t> end_and_next{0};
  };

  // Neighbouring threads. They count their tasks together, so that few threads write to any one counter.
  struct alignas(64) Team {
    Range threads;
    std::atomic<int> open_runs{0};  // The runs that have unclaimed tasks.
    std::atomic<int> unfinished{0};
  };

  void FormTeams(std::span<const Core> cores);
  // The main loop of a helper thread.
  void Help(int thread, int team);
  void RunTasks(int thread, int own_team);
  // Claims and runs tasks of `run` until none is left. Returns the number of tasks run.
  int Drain(Team& team, TaskRun& run, int thread);
  // Waits without sleeping, for a short while. Returns whether `ready` came true.
  template <class Ready>
  bool AwaitBriefly(const Ready& ready) const;
  void Stop();

  std::vector<TaskRun> runs_;
  std::deque<Team> teams_;
  bool owns_cores_;

  // The current loop's body. A thread reads it only after claiming a task, which keeps the loop from ending.
  alignas(64) const Task* task_ = nullptr;
  alignas(64) std::atomic<int> unfinished_teams_{0};
  alignas(64) std::atomic<unsigned> loops_{0};
  std::atomic<bool> stopping_{false};

  alignas(64) std::atomic<std::uint64_t> progress_{0};

  std::mutex error_mutex_;
  std::exception_ptr error_;
  ForkCheck process_;
  std::vector<std::thread> helpers_;
};

}  // namespace moiety
