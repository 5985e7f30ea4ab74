#pragma once

#include <atomic>
#include <cstdint>
#include <string>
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
    std::atomic<std::int64_t>* loaded = nullptr;  // Rises by the bytes of the matrices.
  };

  WeightLoader(Checkpoint& checkpoint, Quantization quantization);
  // `memory` has as many bytes as a counting loader took.
  WeightLoader(Checkpoint& checkpoint, Quantization quantization, const Destination& destination,
               DeviceBytes memory);

  bool Has(const std::string& name) const { return checkpoint_.Contains(name); }
  std::int64_t bytes() const { return arena_.used(); }
  std::int64_t parameters() const { return parameters_; }
  // Cutting a width at multiples of this splits no block of weights or of activations that share a scale.
  int granule() const;

  // The parts stacked, so that one product computes them all.
  Matrix Load(const std::vector<RowsOf>& parts) { return Load(parts, quantization_); }
  Matrix LoadUnquantized(const RowsOf& rows) { return Load({rows}, Quantization::kNone); }
  // A second form of weights that have been loaded already.
  Matrix LoadTransposed(const RowsOf& rows);

  struct VectorPart {
    std::string name;
    int size = 0;
    Range range{0, size};
  };
  // One row of fp32: the parts, end to end.
  Tensor LoadVectors(const std::vector<VectorPart>& parts);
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
  std::int64_t parameters_ = 0;
};

}  // namespace moiety
