#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/arena.h"
#include "base/thread_pool.h"
#include "checkpoint/stored_rows.h"
#include "ops/device.h"

namespace moiety {

enum class Quantization { kNone, kInt8 };

// Turns a checkpoint's tensors into packed weights on a device.
//
// A loader without a destination checks every name, type and shape and counts the bytes, but reads no data
// and returns views that must not be used. A model is built once that way before any rank starts.
class WeightLoader {
 public:
  struct Destination {
    Device* device = nullptr;
    ThreadPool* pool = nullptr;
    std::int64_t bytes = 0;                       // As counted before.
    std::atomic<std::int64_t>* loaded = nullptr;  // Rises to `bytes`.
  };

  WeightLoader(Checkpoint& checkpoint, Quantization quantization);
  WeightLoader(Checkpoint& checkpoint, Quantization quantization, const Destination& destination);

  bool Has(const std::string& name) const { return checkpoint_.Contains(name); }
  std::int64_t bytes() const { return arena_.used(); }

  // The parts stacked, so that one product computes them all.
  Matrix Load(const std::vector<RowsOf>& parts) { return Load(parts, quantization_); }
  Matrix Load(const std::string& name, int rows, int cols) { return Load({RowsOf::All(name, rows, cols)}); }
  Matrix LoadUnquantized(const std::string& name, int rows, int cols);
  Matrix LoadTransposed(const RowsOf& rows);

  // One row of fp32: the named vectors, of the given lengths, end to end.
  Tensor LoadVectors(const std::vector<std::pair<std::string, int>>& parts);
  NormWeights LoadNorm(const std::string& name, int size, float epsilon) {
    return {LoadVectors({{name, size}}), epsilon};
  }

  // A table that was made on the host.
  template <class T>
  DeviceSpan<T> Store(const std::vector<T>& values) {
    const DeviceSpan<T> table = arena_.Take<T>(std::ssize(values));
    if (loading()) destination_.device->Upload(values.data(), table);
    return table;
  }

 private:
  // Fills in `count` rows from `first` on, in the form that PackPanel takes.
  using RowReader = FunctionRef<void(int first, int count, std::byte* values, float* scales)>;

  bool loading() const { return destination_.device != nullptr; }
  Matrix Load(const std::vector<RowsOf>& parts, Quantization quantization);
  Matrix Pack(const MatrixLayout& layout, RowReader read);

  Checkpoint& checkpoint_;
  Quantization quantization_;
  Destination destination_;
  Arena arena_;
};

}  // namespace moiety
