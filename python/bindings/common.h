// What the bindings share: array types, conversions, and objects that run without the GIL.

#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>

#include "gil.h"

namespace moiety {

void BindEngine(nanobind::module_& module);
void BindGguf(nanobind::module_& module);
namespace ep {
void Bind(nanobind::module_& module);
void BindGpu(nanobind::module_& module);
}  // namespace ep
namespace moe {
void Bind(nanobind::module_& module);
}

// Dense arrays in host memory.
using AnyInput = nanobind::ndarray<nanobind::ro, nanobind::c_contig, nanobind::device::cpu>;
using AnyOutput = nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu>;
template <class T>
using ArrayOf = nanobind::ndarray<T, nanobind::c_contig, nanobind::device::cpu>;

// An array's elements, or none for None.
template <class T>
std::span<T> Items(const ArrayOf<T>& array) {
  return {array.data(), array.is_valid() ? array.size() : 0};
}

// A copy of `items` as a numpy array.
template <class T>
auto Copied(std::span<const T> items) {
  return nanobind::ndarray<nanobind::numpy, const T>(items.data(), {items.size()})
      .cast(nanobind::rv_policy::copy);
}

// A numpy view of `bytes` that keeps their owner alive.
inline nanobind::ndarray<nanobind::numpy, std::uint8_t> Shared(std::span<std::byte> bytes,
                                                               std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  const nanobind::capsule capsule(new Owner(std::move(owner)),
                                  [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return {bytes.data(), {bytes.size()}, capsule};
}

// A C++ object whose calls run without the GIL, one at a time.
template <class Object>
class Guarded {
 public:
  template <class... Args>
  explicit Guarded(const Args&... args) {
    const ReleasedGil released;
    object_ = std::make_shared<Object>(args...);
  }

  template <class Call>
  auto operator()(const Call& call) {
    const ReleasedGil released;
    const std::lock_guard lock(mutex_);
    return call(*object_);
  }

  // Lets other threads make calls while `wait` runs. For a callback from within a call.
  template <class Wait>
  auto Unlocked(const Wait& wait) {
    mutex_.unlock();
    const std::shared_ptr<std::mutex> relock(&mutex_, std::mem_fn(&std::mutex::lock));
    return wait();
  }

  const std::shared_ptr<Object>& object() const { return object_; }

 private:
  std::mutex mutex_;
  std::shared_ptr<Object> object_;
};

// Bytes as a Python string, with escapes where they are not UTF-8: a path or a host's name need not be.
inline nanobind::str TextOf(std::string_view bytes) {
  return nanobind::steal<nanobind::str>(
      PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
}

inline void* PointerOf(std::uintptr_t number) {
  return reinterpret_cast<void*>(number);  // NOLINT: torch gives addresses and streams as integers
}

// The memory of a dense CUDA tensor, or nothing for None.
template <class T>
std::span<T> OnGpu(nanobind::handle tensor) {
  if (tensor.is_none()) return {};
  return {static_cast<T*>(PointerOf(nanobind::cast<std::uintptr_t>(tensor.attr("data_ptr")()))),
          nanobind::cast<std::size_t>(tensor.attr("nbytes")) / sizeof(T)};
}

// A timeout from Python, where a negative number means no limit.
inline std::optional<std::chrono::microseconds> Timeout(std::int64_t microseconds) {
  return microseconds < 0 ? std::nullopt : std::optional(std::chrono::microseconds(microseconds));
}

}  // namespace moiety
