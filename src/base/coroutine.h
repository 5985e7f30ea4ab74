#pragma once

#include <coroutine>
#include <utility>

namespace moiety {

using Pause = std::suspend_always;

// A coroutine that can `co_await Pause()`. It runs only within Resume, and may be destroyed at any pause.
class Coroutine {
 public:
  struct promise_type {  // NOLINT: the language's names
    Coroutine get_return_object() { return Coroutine(Handle::from_promise(*this)); }
    static Pause initial_suspend() { return {}; }
    static Pause final_suspend() noexcept { return {}; }
    static void return_void() {}
    static void unhandled_exception() { throw; }
  };

  Coroutine() = default;
  Coroutine(Coroutine&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Coroutine& operator=(Coroutine&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Coroutine() {
    if (handle_) handle_.destroy();
  }

  bool done() const { return !handle_ || handle_.done(); }
  void Resume() {
    if (!done()) handle_.resume();
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit Coroutine(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace moiety
