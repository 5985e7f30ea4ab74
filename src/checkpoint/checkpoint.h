#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/dtype.h"
#include "base/split.h"
#include "checkpoint/model_files.h"
#include "checkpoint/quant_scheme.h"
#include "checkpoint/stored_tensor.h"

namespace moiety {

// The storage format of a checkpoint's tensors, according to its settings.
struct Storage {
  // A substitution: a tensor whose name contains `stored` is asked for with `usual` in its place. With a
  // leading "^", `stored` matches only at the start of a name.
  struct Renaming {
    std::string stored;
    std::string usual;
  };
  // A tensor that is stored as some of the rows of another.
  struct FusedRows {
    std::string stored;
    Range rows;
    int all_rows = 0;
  };

  // Returns the name by which a stored tensor is asked for.
  std::string UsualName(std::string name) const;
  // Undoes UsualName, where the files have only one name for each tensor.
  std::string StoredName(std::string name) const;

  QuantScheme quantization;
  std::vector<Renaming> renamings;  // Each is applied to the result of those before.
  DType floats = DType::kBF16;      // The float type, BF16 or F32. A real tensor's own type overrides it.
  std::map<std::string, FusedRows> fused;  // By usual name.
  // Set where a tensor's presence is itself a setting, as in GGUF, so that one that is never read could
  // change the result. Only those whose stored names contain one of these texts may then go unread.
  std::optional<std::vector<std::string>> spare_tensors;
  std::uint64_t settings_identity = 0;  // ModelFiles::SettingsIdentity, as it was when they were read.
};

using DTypes = std::vector<DType>;
inline const DTypes kFloatTypes = {DType::kBF16, DType::kF32, DType::kF16};

// The tensors of a model's files, under their usual names, whatever the format.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& path, Storage storage);
  // Wraps tensors in the caller's memory.
  Checkpoint(const std::vector<StoredTensor>& tensors, QuantScheme quantization);
  // Returns a checkpoint of dummy weights. It gives a model's size, and its speed, before any weights are on
  // disk. For a GGUF file it has the tensors and types that the headers list, and for a folder any tensor
  // that is required of it.
  static Checkpoint Dummy(const std::filesystem::path& path, Storage storage);

  bool is_dummy() const { return is_dummy_; }
  // Returns a digest that changes with any setting or weight, and reads none. It holds only on this host,
  // since it goes by the files' inodes and times. All files stay open from then on.
  std::uint64_t Identity();
  const QuantScheme& quantization() const { return storage_.quantization; }
  bool Contains(const std::string& name) const { return names_.contains(name) || in_memory_.contains(name); }
  // Returns the name to give a tensor in a message. GGUF's names are too unlike the usual ones to guess.
  std::string ShownName(const std::string& name) const;
  // Returns a tensor's type, or nothing if the tensor is missing or moiety does not know its type.
  std::optional<DType> TypeOf(const std::string& name);
  // Returns a tensor's shape, which is empty if the tensor is missing.
  Shape ShapeOf(const std::string& name);

  // Returns the tensor, and throws unless it has this shape and one of these types. Axes of length 1 are
  // ignored. A dummy tensor that no header lists gets the first of the types, or Storage::floats if they are
  // kFloatTypes.
  StoredTensor Require(const std::string& name, const Shape& shape, const DTypes& types);
  // The tensors that Require has returned, apart from dummy ones that no header lists.
  const std::map<std::string, StoredTensor>& required() const { return required_; }
  // Applies Storage::spare_tensors: throws if a tensor whose usual name `matters` has not been required.
  void CheckAllRequired(FunctionRef<bool(const std::string&)> matters) const;

 private:
  Checkpoint(std::unique_ptr<ModelFiles> files, Storage storage, bool is_dummy);

  bool is_gguf() const { return files_ && files_->format() == ModelFiles::Format::kGguf; }
  std::optional<ModelFiles::Description> Describe(const std::string& name);
  void CheckTypeAndShape(const StoredTensor& tensor, const Shape& shape, const DTypes& types) const;
  void MakeDummy(StoredTensor& tensor);

  std::unique_ptr<ModelFiles> files_;
  Storage storage_;
  bool is_dummy_ = false;
  ModelFiles::StoredNames names_;  // By usual name.
  std::map<std::string, StoredTensor> in_memory_;
  std::map<std::string, StoredTensor> required_;
  std::map<std::pair<const BlockType*, std::int64_t>, File> dummy_blocks_;  // By type and columns.
};

}  // namespace moiety
