#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>

namespace moiety {

// Threads that wait for a disk, so that others need not. Tasks start in the order of their submission.
//
// A disk may hang, so a thread may outlive the queue. A task must therefore own what it uses, unless that
// lasts as long as the process.
class IoQueue {
 public:
  // How long the destructor waits for the tasks that are left.
  static constexpr std::chrono::seconds kPatience{10};

  explicit IoQueue(int threads) : threads_(threads) {}
  IoQueue(const IoQueue&) = delete;
  IoQueue& operator=(const IoQueue&) = delete;
  ~IoQueue();

  // Returns a future that holds what the task throws. The threads start with the first task. Not thread-safe.
  std::future<void> Submit(std::function<void()> task);

 private:
  struct Shared;

  int threads_;
  std::shared_ptr<Shared> shared_;
};

}  // namespace moiety
