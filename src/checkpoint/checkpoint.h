#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/dtype.h"
#include "checkpoint/quant_scheme.h"
#include "checkpoint/safetensors.h"

namespace moiety {

// It is in a file or in memory. If in neither, its values are made up.
struct StoredTensor {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  const File* file = nullptr;
  std::int64_t offset = 0;
  const std::byte* memory = nullptr;
  std::optional<float> dummy_constant;

  std::int64_t elements() const;
  // Counts in elements.
  void Read(std::int64_t first, std::int64_t count, void* target) const;
  void ReadWidened(std::int64_t first, std::int64_t count, float* target) const;
  // Throws "FILE: tensor NAME PROBLEM".
  [[noreturn]] void Reject(std::string_view problem) const;
};

// What config.json says of how the tensors are stored.
struct Storage {
  // Names that start with `stored` are asked for with `usual` in its place.
  struct Renaming {
    std::string stored;
    std::string usual;
  };

  QuantScheme quantization;
  std::vector<Renaming> renamings;
  DType floats = DType::kBF16;  // Or F32. Only the tensors themselves are sure.
};

using DTypes = std::vector<DType>;
inline const DTypes kFloatTypes = {DType::kBF16, DType::kF32, DType::kF16};

// The tensors of a model folder. A shard is opened when a tensor in it is first asked for, so tensors that
// nobody asks for (other ranks' experts, multi-token prediction layers) cost nothing.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& folder, Storage storage);
  // Tensors in the caller's memory.
  explicit Checkpoint(const std::vector<StoredTensor>& tensors);
  // A stand-in that has any tensor that is required of it, with made-up values. It gives a model's size, and
  // its speed, before any weights are on disk.
  static Checkpoint Dummy(Storage storage) { return Checkpoint(std::move(storage)); }

  bool is_dummy() const { return is_dummy_; }
  const QuantScheme& quantization() const { return storage_.quantization; }
  bool Contains(const std::string& name) const { return places_.contains(name) || required_.contains(name); }
  // Unset for a tensor that is missing, or of a type that moiety does not know.
  std::optional<DType> TypeOf(const std::string& name);

  // Axes of length 1 do not count in the shape. An assumed tensor has the first of the types.
  StoredTensor Require(const std::string& name, const Shape& shape, const DTypes& types);
  // The real tensors that Require has returned.
  const std::map<std::string, StoredTensor>& required() const { return required_; }

 private:
  struct Place {
    std::string stored_name;
    std::string shard;
  };

  explicit Checkpoint(Storage storage) : storage_(std::move(storage)), is_dummy_(true) {}

  void ReadIndex(const std::filesystem::path& index);
  void AddShard(const std::string& file_name);
  std::string UsualName(const std::string& stored) const;
  const SafetensorsFile& Shard(const std::string& file_name);

  std::filesystem::path folder_;
  Storage storage_;
  bool is_dummy_ = false;
  std::unordered_map<std::string, Place> places_;
  std::map<std::string, SafetensorsFile> shards_;
  std::map<std::string, StoredTensor> required_;
};

}  // namespace moiety
