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
#include "checkpoint/stored_tensor.h"

namespace moiety {

// The storage format of a checkpoint's tensors, according to config.json.
struct Storage {
  // A substitution: a tensor whose name contains `stored` is asked for with `usual` in its place. With a
  // leading "^", `stored` matches only at the start of a name.
  struct Renaming {
    std::string stored;
    std::string usual;
  };

  // Returns the name by which a stored tensor is asked for.
  std::string UsualName(std::string name) const;

  QuantScheme quantization;
  std::vector<Renaming> renamings;  // Each is applied to the result of those before.
  DType floats = DType::kBF16;      // The float type, BF16 or F32. A real tensor's own type overrides it.
};

using DTypes = std::vector<DType>;
inline const DTypes kFloatTypes = {DType::kBF16, DType::kF32, DType::kF16};

// The tensors of a model folder. A shard is opened when a tensor in it is first asked for, so tensors that
// nobody asks for (other ranks' experts, multi-token prediction layers) cost nothing.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& folder, Storage storage);
  // Wraps tensors in the caller's memory.
  explicit Checkpoint(const std::vector<StoredTensor>& tensors);
  // Returns a checkpoint of dummy weights, which has any tensor that is required of it. It gives a model's
  // size, and its speed, before any weights are on disk.
  static Checkpoint Dummy(Storage storage) { return Checkpoint(std::move(storage)); }

  bool is_dummy() const { return is_dummy_; }
  const QuantScheme& quantization() const { return storage_.quantization; }
  bool Contains(const std::string& name) const { return places_.contains(name) || required_.contains(name); }
  // Returns a tensor's type, or nothing if the tensor is missing or moiety does not know its type.
  std::optional<DType> TypeOf(const std::string& name);
  // Returns a tensor's shape, which is empty if the tensor is missing.
  Shape ShapeOf(const std::string& name);

  // Returns the tensor, and throws unless it has this shape and one of these types. Axes of length 1 are
  // ignored. A dummy tensor gets the first of the types, or Storage::floats if they are kFloatTypes.
  StoredTensor Require(const std::string& name, const Shape& shape, const DTypes& types);
  // The tensors that Require has returned, apart from dummy ones.
  const std::map<std::string, StoredTensor>& required() const { return required_; }

 private:
  // The location of a tensor: its shard file, and its name there.
  struct Place {
    std::string stored_name;
    std::string shard;
  };

  explicit Checkpoint(Storage storage) : storage_(std::move(storage)), is_dummy_(true) {}

  void ReadIndex(const std::filesystem::path& index);
  void AddShard(const std::string& file_name);
  const SafetensorsFile& Shard(const std::string& file_name);
  const SafetensorsFile::Entry* FindEntry(const std::string& name);

  std::filesystem::path folder_;
  Storage storage_;
  bool is_dummy_ = false;
  std::unordered_map<std::string, Place> places_;
  std::map<std::string, SafetensorsFile> shards_;
  std::map<std::string, StoredTensor> required_;
};

}  // namespace moiety
