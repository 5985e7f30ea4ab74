#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/arena.h"
#include "base/thread_pool.h"
#include "checkpoint/matrix_reader.h"
#include "ops/device.h"

namespace moiety {

// What is made of a checkpoint's weights.
struct WeightOptions {
  // From the public options' words. Throws if one is unknown.
  static WeightOptions Parse(const std::string& dtype, const std::optional<std::string>& quantization,
                             const std::string& activation_dtype);

  Precision precision = Precision::kAuto;
  // What float and FP8 weights are rounded to. Integer and FP4 ones stay as they are.
  std::optional<Encoding> quantization;
  bool fp8_cache = false;
  bool fp8_activations = false;  // For FP8 weights.
};

// Turns a checkpoint's tensors into packed weights on a device.
//
// A loader without a destination checks every name, type and shape and counts the bytes, but reads no weights
// and returns views that must not be used. A model is built once that way before any rank starts.
class WeightLoader {
 public:
  struct Destination {
    Device* device = nullptr;
    ThreadPool* pool = nullptr;
    std::atomic<std::int64_t>* loaded = nullptr;  // Rises by the bytes of the matrices.
  };

  WeightLoader(Checkpoint& checkpoint, const WeightOptions& options)
      : checkpoint_(checkpoint), options_(options) {}
  // `memory` has as many bytes as a counting loader took.
  WeightLoader(Checkpoint& checkpoint, const WeightOptions& options, const Destination& destination,
               DeviceBytes memory)
      : checkpoint_(checkpoint), options_(options), destination_(destination), arena_(memory) {}

  bool Has(const std::string& name) const { return checkpoint_.Contains(name); }
  // In any format.
  bool HasMatrix(const std::string& name) const;
  std::int64_t bytes() const { return arena_.used(); }
  std::int64_t parameters() const { return parameters_; }
  // Cutting a width at multiples of this splits no group of weights or of activations that share a scale.
  int granule() const;

  // Matrices with the same inputs: as one, so that one product computes them all, if their formats allow it.
  std::vector<Matrix> LoadStacked(const std::vector<WeightSlice>& sites);
  Matrix Load(const WeightSlice& rows) { return LoadStacked({rows}).front(); }
  // Neither it nor its inputs are rounded.
  Matrix LoadExact(const WeightSlice& rows);
  // One that Embed can read.
  Matrix LoadTable(const WeightSlice& rows, bool quantized);
  // A second form of weights that have been loaded already.
  Matrix LoadTransposed(const WeightSlice& rows);
  // A slice of an FFN's width. Only the first has the bias of `down`.
  Ffn LoadFfn(const std::optional<WeightSlice>& gate, const WeightSlice& up, const WeightSlice& down,
              Split split);

  // One row of fp32.
  Tensor LoadVector(const std::string& name, int size, std::optional<Range> part = {}, float factor = 1);
  NormWeights LoadNorm(const std::string& name, int size, float epsilon) {
    return {LoadVector(name, size), epsilon};
  }
  // Each is from 0 to below `end`.
  DeviceInts LoadIndices(const std::string& name, const Shape& shape, int end);
  // For an FP8 cache, the first of these tensors that the checkpoint has; else 1. Of one for each head, the
  // largest.
  float ReadCacheScale(const std::vector<std::string>& names, int heads);

  // A table that was made on the host.
  template <class T>
  DeviceSpan<T> Store(const std::vector<T>& values) {
    const DeviceSpan<T> table = arena_.Take<T>(std::ssize(values));
    if (loading()) destination_.device->Upload(values.data(), table);
    return table;
  }

 private:
  // Rows that go into a packed matrix.
  struct Part {
    WeightSlice site;
    StoredMatrix stored;
    ColumnPlan plan;
    std::optional<Encoding> rounded_to;
    std::vector<int> rows;  // -1 is a row of zeros.

    MatrixLayout Layout(InputRounding rounding) const;
    Range RowSpan() const;
  };

  bool loading() const { return destination_.device != nullptr; }
  Part Describe(const WeightSlice& rows, std::optional<Encoding> quantization);
  Matrix Pack(std::span<const Part> parts, InputRounding rounding, bool inputs_in_order = false);
  // `fill` gives rows of the encoding `given`. If that is not the layout's, they are rounded to it.
  Matrix PackPanels(const MatrixLayout& layout, InputRounding rounding, Encoding given,
                    FunctionRef<void(Range rows, PanelRows&)> fill);
  DeviceSpan<float> LoadBias(std::span<const Part> parts);

  Checkpoint& checkpoint_;
  WeightOptions options_;
  Destination destination_;
  Arena arena_;
  std::int64_t parameters_ = 0;
};

}  // namespace moiety
