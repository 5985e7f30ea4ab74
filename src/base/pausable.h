#pragma once

#include <coroutine>
#include <utility>

namespace moiety {

using Pause = std::suspend_always;

// A function that can `co_await Pause()`. It runs only within Resume, and may be dropped at any pause.
class Pausable {
 public:
  struct promise_type {  // NOLINT: the language's names
    Pausable get_return_object() { return Pausable(Handle::from_promise(*this)); }
    static Pause initial_suspend() { return {}; }
    static Pause final_suspend() noexcept { return {}; }
    static void return_void() {}
    static void unhandled_exception() { throw; }
  };

  Pausable() = default;
  Pausable(Pausable&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Pausable& operator=(Pausable&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Pausable() {
    if (handle_) handle_.destroy();
  }

  bool done() const { return !handle_ || handle_.done(); }
  void Resume() {
    if (!done()) handle_.resume();
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit Pausable(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace moiety
