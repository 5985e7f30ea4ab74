#include "base/thread_pool.h"

#include <system_error>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/futex.h"
#include "base/split.h"

namespace moiety {
namespace {

// How long a thread yields before it sleeps. Longer than the gap between two operations of a step, so that
// threads sleep only when the rank idles.
constexpr std::chrono::microseconds kYieldTime{1000};

}  // namespace

ThreadPool::ThreadPool(int threads) : runs_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&ThreadPool::Help, this, thread);
  } catch (const std::system_error& error) {
    Stop();
    Fail("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::Stop() {
  // A forked child has the helpers' handles but not their threads. It can neither join nor destroy them.
  if (process_.forked()) std::ignore = new std::vector(std::exchange(helpers_, {}));
  stopping_ = true;
  ++loops_;
  loops_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::ParallelFor(int count, Task task) {
  if (count <= 1 || helpers_.empty()) {
    for (int i = 0; i < count; ++i, CountProgress()) task(i, 0);
    return;
  }
  task_ = &task;
  unfinished_ = count;
  for (int thread = 0; thread < std::min(count, threads()); ++thread) {
    const Range run = Split{thread, threads()}.Of(count);
    runs_[thread].end_and_next.store(static_cast<std::uint64_t>(run.end()) << 32 | run.first,
                                     std::memory_order_release);
  }
  ++loops_;
  loops_.notify_all();

  RunTasks(0);
  if (!YieldUntil([&] { return unfinished_ == 0; }, kYieldTime)) {
    for (int left = unfinished_; left != 0; left = unfinished_) unfinished_.wait(left);
  }
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::Help(int thread) {
  for (unsigned seen = 0; !stopping_;) {
    if (!YieldUntil([&] { return loops_ != seen; }, kYieldTime)) loops_.wait(seen);
    seen = loops_;
    RunTasks(thread);
  }
}

void ThreadPool::RunTasks(int thread) {
  for (int i = 0; i < Count(runs_) && unfinished_ != 0; ++i) {
    const int done = Drain(runs_[(thread + i) % Count(runs_)], thread);
    if (done > 0 && (unfinished_ -= done) == 0) unfinished_.notify_one();
  }
}

int ThreadPool::Drain(Run& run, int thread) {
  const auto has_task = [](std::uint64_t state) { return static_cast<std::uint32_t>(state) < state >> 32; };
  // Reading before claiming keeps the cache line of a finished run shared between cores.
  for (int done = 0;; ++done) {
    if (!has_task(run.end_and_next.load(std::memory_order_relaxed))) return done;
    const std::uint64_t claim = run.end_and_next++;
    if (!has_task(claim)) return done;
    if (thread == 0) CountProgress();
    try {
      (*task_)(static_cast<int>(static_cast<std::uint32_t>(claim)), thread);
    } catch (...) {
      const std::lock_guard lock(error_mutex_);
      if (!error_) error_ = std::current_exception();
    }
  }
}

}  // namespace moiety
