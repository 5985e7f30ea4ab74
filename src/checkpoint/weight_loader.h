#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/arena.h"
#include "base/thread_pool.h"
#include "checkpoint/mapped_table.h"
#include "checkpoint/matrix_reader.h"
#include "checkpoint/weight_digest.h"
#include "checkpoint/weight_options.h"
#include "ops/device.h"

namespace moiety {

// A loader that turns a checkpoint's tensors into packed weights on a device.
//
// A loader without a destination checks every name, type and shape and counts the bytes, but reads no weights
// and returns views that must not be used. A model is built once that way before any rank starts.
class WeightLoader {
 public:
  // The device that gets the weights, and the threads that pack them.
  struct Destination {
    Device* device = nullptr;
    ThreadPool* pool = nullptr;
    std::atomic<std::int64_t>* loaded = nullptr;   // A progress counter, in bytes of packed matrices.
    std::atomic<std::int64_t>* written = nullptr;  // An optional one, in bytes added to the weight cache.
  };

  WeightLoader(Checkpoint& checkpoint, const WeightOptions& options)
      : checkpoint_(checkpoint), options_(options) {}
  // `memory` has as many bytes as a counting loader took.
  WeightLoader(Checkpoint& checkpoint, const WeightOptions& options, const Destination& destination,
               DeviceBytes memory)
      : checkpoint_(checkpoint), options_(options), destination_(destination), arena_(memory) {}

  // Declares that the memory has the matrices already, as a loader with these matrix_checksums() left them.
  void AssumePacked(std::span<const std::uint64_t> checksums) { packed_checksums_ = checksums; }
  // Has the matrices read from there, as far as it holds them.
  void ReadFrom(const ReadAhead& read_ahead) { read_ahead_ = &read_ahead; }

  bool Has(const std::string& name) const { return checkpoint_.Contains(name); }
  // Returns whether the checkpoint has this matrix, in any format.
  bool HasMatrix(const std::string& name) const;
  std::int64_t bytes() const { return arena_.used(); }
  std::int64_t parameters() const { return parameters_; }
  // The part of parameters() that is in mapped tables.
  std::int64_t mapped_parameters() const { return mapped_parameters_; }
  // Whether a routed expert so far was stored as integers or FP4, which are never quantised again.
  bool has_integer_experts() const { return has_integer_experts_; }
  // The digests of all that has been loaded from the checkpoint.
  const WeightDigests& digests() const { return digests_; }
  // The checksums of the matrices among them.
  const std::vector<std::uint64_t>& matrix_checksums() const { return matrix_checksums_; }
  // The extents of the checkpoint's files that hold the last FFN's matrices, also when only counting.
  const std::vector<FileExtent>& extents() const { return extents_; }
  // Returns the unit for slicing a width: a cut at a multiple of it splits no group of weights or of
  // activations that share a scale.
  int granule() const;

  // Loads matrices that read the same inputs. If their formats allow it, they are stacked into one, so that
  // one GEMM computes them all. Without `quantized`, they stay as they are stored.
  std::vector<Matrix> LoadStacked(const std::vector<WeightSlice>& sites, bool quantized = true);
  Matrix Load(const WeightSlice& rows) { return LoadStacked({rows}).front(); }
  // Loads a matrix without quantising it, and marks its inputs as never to be rounded.
  Matrix LoadExact(const WeightSlice& rows);
  // Loads an embedding table, in a layout that Device::Embed can read.
  Matrix LoadTable(const WeightSlice& rows, bool quantized);
  // Loads the transpose of weights that have been loaded already, so it does not add to parameters().
  Matrix LoadTransposed(const WeightSlice& rows);
  // Loads a slice of an FFN's width. Only the first slice has the bias of `down`.
  Ffn LoadFfn(const std::optional<WeightSlice>& gate, const WeightSlice& up, const WeightSlice& down,
              Split split, WeightRole role);

  // Maps a table that is too large to load. Only a sample of its rows is digested.
  MappedTable MapTable(const std::string& module, std::int64_t rows, int cols);

  // Reads a small tensor, or a `part` of its elements, into host memory. A dummy tensor, and any that is only
  // counted, has `dummy` in every element.
  std::vector<float> ReadFloats(const std::string& name, const Shape& shape, std::optional<Range> part = {},
                                float dummy = 1);
  // Reads a vector of 64-bit integers, also when only counting. Returns nothing for a dummy tensor.
  std::optional<std::vector<std::int64_t>> ReadIntegers(const std::string& name, int size);
  // Loads a vector, or `part` of it, as one row of fp32.
  Tensor LoadVector(const std::string& name, int size, std::optional<Range> part = {});
  // Loads an RMSNorm whose gain is (weight + offset) * factor.
  NormWeights LoadNorm(const std::string& name, int size, float epsilon, float offset = 0, float factor = 1);
  // Returns an RMSNorm that has no weights.
  NormWeights PlainNorm(int size, float epsilon, float gain = 1) {
    return {StoreRows(std::vector(size, gain), size), epsilon};
  }
  // Loads a table of integers, and throws unless each is in [0, end).
  DeviceInts LoadIndices(const std::string& name, const Shape& shape, int end);
  // Returns the FP8 KV cache's scale from the first of these tensors that the checkpoint has, or 1 without
  // such a tensor or cache. If the tensor has a scale for each head, returns the largest.
  float ReadCacheScale(const std::vector<std::string>& names, int heads);

  // Uploads a table that was made on the host into the weights' memory.
  template <class T>
  DeviceSpan<T> Store(const std::vector<T>& values) {
    const DeviceSpan<T> table = arena_.Take<T>(std::ssize(values));
    if (loading()) destination_.device->Upload(values.data(), table);
    return table;
  }
  // Stores values as rows of `cols`.
  Tensor StoreRows(const std::vector<float>& values, int cols);

 private:
  // A run of a packed matrix's rows that come from one stored matrix.
  struct Part {
    WeightSlice site;
    StoredMatrix stored;
    ColumnPlan plan;
    std::optional<Encoding> rounded_to;
    std::vector<int> rows;  // The stored rows to take. -1 is a row of zeros.

    MatrixLayout Layout(InputRounding rounding) const;
    Range RowSpan() const;
  };

  // The rows of a matrix that is to be packed. They are quantised if its layout has another encoding.
  struct PanelSource {
    Encoding encoding;
    FunctionRef<void(Range rows, PanelRows&)> fill;
    bool has_gaps = false;  // Whether `fill` leaves some rows as they are, for zeros.
  };

  bool loading() const { return destination_.device != nullptr; }
  bool packing() const { return loading() && !packed_checksums_; }
  Part Describe(const WeightSlice& rows, bool quantized = true, WeightRole role = WeightRole::kDense);
  Matrix Pack(std::span<const Part> parts, InputRounding rounding, bool inputs_in_order = false);
  // Allocates a matrix, and packs it unless that has been done.
  Matrix PackPanels(const std::string& name, bool is_whole, const MatrixLayout& layout,
                    InputRounding rounding, const PanelSource& source);
  // Packs a matrix panel by panel, and returns the checksum of its weights.
  std::uint64_t FillPanels(const Matrix& matrix, const PanelSource& source);
  DeviceSpan<float> LoadBias(std::span<const Part> parts);
  // Adds the digest of values that have been read, and returns them.
  template <class T>
  const std::vector<T>& Digested(const std::string& name, const std::vector<T>& values,
                                 bool is_whole = false);

  Checkpoint& checkpoint_;
  WeightOptions options_;
  Destination destination_;
  Arena arena_;
  std::int64_t parameters_ = 0;
  std::int64_t mapped_parameters_ = 0;
  bool has_integer_experts_ = false;
  WeightDigests digests_;
  std::vector<std::uint64_t> matrix_checksums_;
  std::optional<std::span<const std::uint64_t>> packed_checksums_;
  const ReadAhead* read_ahead_ = nullptr;
  std::vector<FileExtent> extents_;
};

}  // namespace moiety
