#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

// The clock for deadlines, and three ways to wait: sleeping on a futex, yielding, and spinning.

namespace moiety {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

// Sleeps while `word` holds `seen`, at most until the deadline; it may return early. Works between
// processes, also on a read-only mapping.
void FutexWait(const std::atomic<std::uint32_t>& word, std::uint32_t seen, Deadline deadline);
void FutexWakeAll(std::atomic<std::uint32_t>& word);

// Yields until `ready` is true or the timeout has passed, and returns whether it came true. Use it before
// sleeping: yielding is nearly as quick as spinning on an idle core, and does not starve the awaited thread
// when there are more threads than cores.
template <class Ready>
bool YieldUntil(Ready ready, std::chrono::microseconds timeout) {
  if (ready()) return true;
  for (const Deadline end = Clock::now() + timeout; Clock::now() < end;) {
    std::this_thread::yield();
    if (ready()) return true;
  }
  return false;
}

// YieldUntil without giving up the core, for a thread that has one to itself.
template <class Ready>
bool SpinUntil(Ready ready, std::chrono::microseconds timeout) {
  if (ready()) return true;
  for (const Deadline end = Clock::now() + timeout; Clock::now() < end;) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (ready()) return true;
  }
  return false;
}

}  // namespace moiety
