#pragma once

#include <vector>

#include "ops/device.h"

namespace moiety {

// An array that the host fills for each step, and its place on the device. Both keep their memory.
template <class T>
class StagedArray {
 public:
  StagedArray() = default;
  StagedArray(Arena& arena, std::int64_t capacity) : room_(arena.Take<T>(capacity)) {}

  // Uploads `host`, or other values in its place.
  DeviceSpan<T> Upload(Device& device) { return Upload(device, host); }
  DeviceSpan<T> Upload(Device& device, const std::vector<T>& values) {
    if (std::ssize(values) > room_.size())
      Fail("a step has {} entries where {} fit", values.size(), room_.size());
    uploaded_ = room_.First(std::ssize(values));
    device.Upload(values.data(), uploaded_);
    return uploaded_;
  }
  DeviceSpan<T> uploaded() const { return uploaded_; }

  std::vector<T> host;

 private:
  DeviceSpan<T> room_;
  DeviceSpan<T> uploaded_;
};

}  // namespace moiety
