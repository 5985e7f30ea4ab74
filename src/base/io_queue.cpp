#include "base/io_queue.h"

#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace moiety {

struct IoQueue::Shared {
  void Work() {
    // A limit on the size of files then fails the write, where SIGXFSZ would end the process.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    std::unique_lock lock(mutex);
    for (;;) {
      has_work.wait(lock, [&] { return closing || !tasks.empty(); });
      if (tasks.empty()) break;
      auto [task, done] = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      try {
        // The task is destroyed before its future is ready, so what it held is free by then.
        std::exchange(task, {})();
        done.set_value();
      } catch (...) {
        done.set_exception(std::current_exception());
      }
      lock.lock();
    }
    ++ended;
    has_ended.notify_one();
  }

  std::mutex mutex;
  std::condition_variable has_work;
  std::condition_variable has_ended;
  std::deque<std::pair<std::function<void()>, std::promise<void>>> tasks;
  std::vector<std::thread> threads;
  std::size_t ended = 0;
  bool closing = false;
};

IoQueue::~IoQueue() {
  if (!shared_) return;
  std::unique_lock lock(shared_->mutex);
  shared_->closing = true;
  shared_->has_work.notify_all();
  const bool have_ended =
      shared_->has_ended.wait_for(lock, kPatience, [&] { return shared_->ended == shared_->threads.size(); });
  shared_->tasks.clear();
  lock.unlock();
  for (std::thread& thread : shared_->threads) have_ended ? thread.join() : thread.detach();
}

std::future<void> IoQueue::Submit(std::function<void()> task) {
  if (!shared_) shared_ = std::make_shared<Shared>();
  std::unique_lock lock(shared_->mutex);
  while (std::ssize(shared_->threads) < threads_) shared_->threads.emplace_back(&Shared::Work, shared_);
  std::future<void> done =
      shared_->tasks.emplace_back(std::move(task), std::promise<void>()).second.get_future();
  lock.unlock();
  shared_->has_work.notify_one();
  return done;
}

}  // namespace moiety
