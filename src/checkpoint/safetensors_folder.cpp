// A model as transformers saves it: a folder with config.json and safetensors files.

#include <nlohmann/json.hpp>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "checkpoint/json.h"
#include "checkpoint/model_files.h"
#include "checkpoint/safetensors.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

std::optional<DType> ParseDType(const std::string& name) {
  for (int type = 0; type <= static_cast<int>(DType::kI64); ++type) {
    if (name == Name(static_cast<DType>(type))) return static_cast<DType>(type);
  }
  return std::nullopt;
}

// A shard is opened when a tensor in it is first asked for, so tensors that nobody asks for (other ranks'
// experts, multi-token prediction layers) cost nothing.
class SafetensorsFolder final : public ModelFiles {
 public:
  explicit SafetensorsFolder(fs::path folder) : folder_(std::move(folder)) {}

  Format format() const override { return Format::kSafetensors; }
  const fs::path& path() const override { return folder_; }
  fs::path settings_path() const override { return folder_ / "config.json"; }
  ConfigReader Settings() const override { return ConfigReader(settings_path()); }

  std::uint64_t SettingsDigest() const override {
    nlohmann::json config = ReadJsonObject(settings_path());
    for (const char* incidental : {"_name_or_path", "transformers_version"}) config.erase(incidental);
    return Digest(config.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  }

  std::uint64_t SettingsIdentity() const override {
    std::uint64_t identity = SettingsDigest();
    for (const char* name : {"quantize_config.json", "quant_config.json", "hf_quant_config.json"}) {
      std::error_code ignored;
      identity =
          Mix(identity) + (is_regular_file(folder_ / name, ignored) ? File(folder_ / name).identity() : 0);
    }
    return identity;
  }

  std::uint64_t TensorsIdentity() override {
    std::map<std::string, std::uint64_t> tensors_by_shard;
    for (const auto& [tensor, shard] : shard_of_) tensors_by_shard[shard] += Digest(tensor);
    std::uint64_t identity = 0;
    for (const auto& [shard, tensors] : tensors_by_shard) {
      try {
        identity = Mix(identity + tensors) + Shard(shard).file().identity();
      } catch (const CheckpointError&) {
        continue;  // A missing or damaged shard is an error only for whoever needs one of its tensors.
      }
    }
    return identity;
  }

  StoredNames ListTensors(Renamer rename) override {
    StoredNames names;
    if (HasEntry(folder_ / "model.safetensors")) {
      ListShard("model.safetensors", rename, names);
    } else if (const fs::path index = folder_ / "model.safetensors.index.json"; HasEntry(index)) {
      ListIndex(index, rename, names);
    } else {
      std::error_code ignored;
      for (const fs::path& path : fs::directory_iterator(folder_, ignored)) {
        // macOS leaves a "._" file beside each real one on foreign disks.
        if (path.extension() == ".safetensors" && !path.filename().string().starts_with('.'))
          ListShard(path.filename(), rename, names);
      }
      if (shards_.empty())
        Fail<CheckpointError>("{} has no model.safetensors and no shards of one", folder_.string());
    }
    return names;
  }

  std::optional<Description> Describe(const std::string& name) override {
    const auto shard = shard_of_.find(name);
    if (shard == shard_of_.end()) return std::nullopt;
    const auto& entries = Shard(shard->second).entries();
    const auto entry = entries.find(name);
    if (entry == entries.end()) return std::nullopt;
    return Description{ParseDType(entry->second.dtype), entry->second.shape};
  }

  StoredTensor Locate(const std::string& name) override {
    const SafetensorsFile& shard = Shard(shard_of_.at(name));
    StoredTensor tensor{.name = name, .file = &shard.file()};
    const auto found = shard.entries().find(name);
    if (found == shard.entries().end()) tensor.Reject("is missing, though the index puts it in this shard");
    const SafetensorsFile::Entry& entry = found->second;
    const std::optional<DType> dtype = ParseDType(entry.dtype);
    if (!dtype) tensor.Reject(fmt::format("has the unsupported type {}", Quoted(entry.dtype)));
    tensor.dtype = *dtype;
    tensor.shape = entry.shape;
    tensor.offset = entry.offset;
    return tensor;
  }

  void CheckData(const StoredTensor& tensor) override {
    const std::int64_t held = Shard(shard_of_.at(tensor.name)).entries().at(tensor.name).bytes;
    const std::int64_t bytes = SizeOf(tensor.dtype) * tensor.elements();
    if (held != bytes) tensor.Reject(fmt::format("has {} bytes, but its shape needs {}", held, bytes));
  }

 private:
  void ListIndex(const fs::path& index, Renamer rename, StoredNames& names) {
    const nlohmann::json root = ReadJsonObject(index);
    const auto map = root.find("weight_map");
    if (map == root.end() || !map->is_object()) Fail<CheckpointError>("{} has no weight_map", index.string());
    for (const auto& [tensor, shard] : map->items()) {
      const std::string name = shard.is_string() ? shard.get<std::string>() : "";
      if (name.empty() || name.starts_with('/') || ("/" + name).find("/../") != std::string::npos) {
        Fail<CheckpointError>("{}: the shard of {} must be a file in the folder, not {}", index.string(),
                              Quoted(tensor), Quoted(shard.is_string() ? name : shard.dump()));
      }
      names.emplace(rename(tensor), tensor);
      shard_of_.emplace(tensor, name);
    }
  }

  void ListShard(const std::string& file_name, Renamer rename, StoredNames& names) {
    for (const auto& entry : Shard(file_name).entries()) {
      const auto [known, added] = names.emplace(rename(entry.first), entry.first);
      if (!added) {
        Fail<CheckpointError>("{}: tensor {} is in both {} and {}, and no index says which to use",
                              folder_.string(), Quoted(entry.first), shard_of_.at(known->second), file_name);
      }
      shard_of_.emplace(entry.first, file_name);
    }
  }

  const SafetensorsFile& Shard(const std::string& file_name) {
    const auto open = shards_.find(file_name);
    return open != shards_.end() ? open->second
                                 : shards_.emplace(file_name, folder_ / file_name).first->second;
  }

  fs::path folder_;
  std::unordered_map<std::string, std::string> shard_of_;
  std::map<std::string, SafetensorsFile> shards_;
};

}  // namespace

std::unique_ptr<ModelFiles> OpenSafetensorsFolder(const fs::path& folder) {
  return std::make_unique<SafetensorsFolder>(folder);
}

}  // namespace moiety
