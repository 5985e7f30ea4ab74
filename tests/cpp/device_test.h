#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "base/thread_pool.h"
#include "ops/cpu/isa.h"
#include "ops/device.h"

// The conformance suite: every back end passes the same test bodies, which see only the Device interface.

namespace moiety::test {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

// A device under test, and its precision.
struct Backend {
  std::optional<cpu::Isa> isa;  // Unset for CUDA.
  Precision precision;
};

// A packed matrix, and the values that it stands for, worked out without the code under test.
struct TestMatrix {
  Matrix packed;
  Floats values;  // [rows][padded columns], and rotated if the matrix is.
};

// The suite's fixture: a device, helpers that move data to and from it, and reference computations.
class DeviceTest : public testing::TestWithParam<Backend> {
 public:
  template <class T>
  DeviceSpan<T> PutArray(const std::vector<T>& values) {
    const DeviceSpan<T> array(static_cast<T*>(Allocate(values.size() * sizeof(T))), std::ssize(values));
    device().Upload(values.data(), array);
    return array;
  }

 protected:
  void SetUp() override;

  // Replaces a CPU device with one that has this many threads. Memory stays valid.
  void UseThreads(int threads);
  Device& device() { return *device_; }
  static DType storage() { return StorageType(GetParam().precision); }

  Floats Random(std::int64_t count, float deviation = 1);
  int RandomBelow(int end) { return std::uniform_int_distribution(0, end - 1)(random_); }
  // Returns a random matrix in this format. The format's own size is ignored.
  TestMatrix RandomMatrix(MatrixLayout format, int rows, int cols);

  Tensor Zeros(int rows, int cols, DType dtype = DType::kF32);
  Tensor Put(const Floats& values, int cols, DType dtype = DType::kF32);
  Floats Get(Tensor tensor);

  template <class T>
  std::vector<T> GetArray(DeviceSpan<T> array) {
    std::vector<T> values(array.size());
    device().Download(array, values.data());
    return values;
  }

  // Returns matrix * x, with x rounded as the back end rounds it.
  Floats Product(const TestMatrix& matrix, Floats x);
  // Rounds values to the type that the KV cache and the wire hold.
  static Floats Stored(Floats values);

 private:
  // Allocates each buffer alone, with no padding in which an overrun could hide.
  void* Allocate(std::int64_t bytes) {
    return memory_.emplace_back(device().Allocate(bytes)).bytes.address();
  }

  std::mt19937 random_{1};
  std::unique_ptr<ThreadPool> pool_;
  std::unique_ptr<Device> device_;
  std::vector<DeviceMemory> memory_;
};

// Returns the reference rotation: each 64 values times the Hadamard matrix of order 64, divided by 8.
Floats Rotated(const Floats& values);
// Rounds to the nearest E4M3 value, by search.
float NearestFp8(float value);

inline Floats Narrowed(const Doubles& values) { return {values.begin(), values.end()}; }
inline double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

Floats Slice(const Floats& values, std::int64_t first, int count);

// Succeeds if the error's L2 norm, relative to that of `expected`, is within the tolerance.
testing::AssertionResult Near(const Floats& actual, const Floats& expected, double tolerance = 1e-5);

}  // namespace moiety::test
