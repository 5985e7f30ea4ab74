#include "base/thread_pool.h"

#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/futex.h"

namespace moiety {
namespace {

// Longer than the gap between two operations of a step, so that threads sleep only when the rank idles.
constexpr std::chrono::microseconds kPatience{1000};

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&ThreadPool::Help, this, thread);
  } catch (const std::system_error& error) {
    Stop();
    Fail("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::Stop() {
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
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  ++loops_;
  loops_.notify_all();

  RunTasks(0);
  if (!YieldUntil([&] { return unfinished_ == 0; }, kPatience)) {
    for (int left = unfinished_; left != 0; left = unfinished_) unfinished_.wait(left);
  }
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::Help(int thread) {
  for (unsigned seen = 0; !stopping_;) {
    if (!YieldUntil([&] { return loops_ != seen; }, kPatience)) loops_.wait(seen);
    seen = loops_;
    RunTasks(thread);
  }
}

void ThreadPool::RunTasks(int thread) {
  int done = 0;
  for (int left = unclaimed_--; left > 0; left = unclaimed_--, ++done) {
    if (thread == 0) CountProgress();
    try {
      (*task_)(count_ - left, thread);
    } catch (...) {
      const std::lock_guard lock(error_mutex_);
      if (!error_) error_ = std::current_exception();
    }
  }
  if (done > 0 && (unfinished_ -= done) == 0) unfinished_.notify_one();
}

}  // namespace moiety
