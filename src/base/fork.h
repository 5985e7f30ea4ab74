#pragma once

#include <pthread.h>

#include <atomic>

namespace moiety {

// A check of whether this process is a fork of the one that created the object. A forked child has a copy of
// the object's owner, but not its threads. Cheaper than getpid, which is a system call.
class ForkCheck {
 public:
  bool forked() const { return Forks() != forks_; }

 private:
  static int Forks() {
    static std::atomic<int> forks = 0;
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
    return forks;
  }

  int forks_ = Forks();
};

}  // namespace moiety
