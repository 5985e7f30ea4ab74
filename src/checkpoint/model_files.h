#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/function_ref.h"
#include "checkpoint/config_reader.h"
#include "checkpoint/stored_tensor.h"

namespace moiety {

// The files of one model: its settings, its identity and its tensors, under the names that the files use.
// Every failure is a CheckpointError that names a file.
class ModelFiles {
 public:
  enum class Format { kSafetensors, kGguf };

  // What a header says of a tensor.
  struct Description {
    std::optional<DType> dtype;  // Unset if moiety does not know the type.
    Shape shape;
    bool has_blocks = false;
  };
  using Renamer = FunctionRef<std::string(const std::string&)>;
  using StoredNames = std::unordered_map<std::string, std::string>;

  // Opens a folder with config.json and safetensors files, or a GGUF file, or any part of a split one.
  static std::unique_ptr<ModelFiles> Open(const std::filesystem::path& path);

  ModelFiles() = default;
  ModelFiles(const ModelFiles&) = delete;
  ModelFiles& operator=(const ModelFiles&) = delete;
  virtual ~ModelFiles() = default;

  virtual Format format() const = 0;
  virtual const std::filesystem::path& path() const = 0;

  virtual std::filesystem::path settings_path() const = 0;
  virtual ConfigReader Settings() const = 0;
  // Returns a digest of the settings that does not depend on how they are spelled or where they came from.
  virtual std::uint64_t SettingsDigest() const = 0;
  // Returns a digest that changes with the settings, also with those in other files beside them.
  virtual std::uint64_t SettingsIdentity() const { return SettingsDigest(); }
  // Returns the ids of the tokens that have one of these texts, if the vocabulary is among the settings.
  virtual std::vector<int> FindTokens(std::span<const std::string_view> /*texts*/) const { return {}; }

  // Returns each tensor's stored name, by what `rename` makes of it. A folder needs this call first.
  virtual StoredNames ListTensors(Renamer rename) = 0;
  // Opens all files of the listed tensors, and returns a digest of their File::identity.
  virtual std::uint64_t TensorsIdentity() = 0;
  // Returns nothing if the tensor is missing.
  virtual std::optional<Description> Describe(const std::string& name) = 0;
  // Returns a tensor that has been listed, and throws if its type is unsupported. Needs only headers.
  virtual StoredTensor Locate(const std::string& name) = 0;
  // Throws unless the files hold the data of a tensor from Locate. Its shape must have been checked.
  virtual void CheckData(const StoredTensor& tensor) = 0;
};

// The two implementations.
std::unique_ptr<ModelFiles> OpenSafetensorsFolder(const std::filesystem::path& folder);
std::unique_ptr<ModelFiles> OpenGgufModel(const std::filesystem::path& path);

}  // namespace moiety
