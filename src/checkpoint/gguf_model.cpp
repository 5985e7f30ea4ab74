// A model as llama.cpp's converter writes it: one GGUF file, or its parts.

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "checkpoint/block_types.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/gguf_types.h"
#include "checkpoint/model_files.h"

namespace moiety {
namespace {

// The most values that the settings may have together. A few keys have one for each layer.
constexpr std::int64_t kMaxSettingValues = 1 << 16;

nlohmann::json ItemToJson(const GgufValue::Item& item) {
  if (const auto* number = std::get_if<double>(&item); number != nullptr && !std::isfinite(*number))
    return fmt::to_string(*number);  // JSON has no such number, and a string is refused wherever one is due.
  return std::visit([](auto held) { return nlohmann::json(held); }, item);
}

// Returns the bytes of a tensor's data, or 0 if its type is unknown.
std::int64_t DataBytes(const GgufFile::Entry& entry) {
  const std::int64_t elements =
      std::reduce(entry.shape.begin(), entry.shape.end(), std::int64_t{1}, std::multiplies());
  if (const BlockType* blocks = FindBlockType(entry.type)) return elements / blocks->cols * blocks->bytes;
  const std::optional<DType> dtype = PlainGgmlType(entry.type);
  return dtype ? elements * SizeOf(*dtype) : 0;
}

class GgufModel final : public ModelFiles {
 public:
  explicit GgufModel(const std::filesystem::path& path) : first_(GgufFile::FirstPart(path)) {
    CheckKind();
    later_ = first_.OpenLaterParts();
    AddTensors(first_);
    for (const GgufFile& part : later_) AddTensors(part);
  }

  Format format() const override { return Format::kGguf; }
  const std::filesystem::path& path() const override { return first_.file().path(); }
  std::filesystem::path settings_path() const override { return path(); }

  ConfigReader Settings() const override {
    return {std::make_shared<nlohmann::json>(SettingsAsJson()), path()};
  }

  std::uint64_t SettingsDigest() const override {
    return Digest(SettingsAsJson().dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  }

  std::vector<int> FindTokens(std::span<const std::string_view> texts) const override {
    std::vector<int> found;
    const GgufValue* tokens = first_.Find("tokenizer.ggml.tokens");
    if (tokens == nullptr) return found;
    int id = 0;
    tokens->ForEach([&](const GgufValue::Item& item) {
      const auto* text = std::get_if<std::string_view>(&item);
      if (text != nullptr && std::ranges::find(texts, *text) != texts.end()) found.push_back(id);
      ++id;
    });
    return found;
  }

  StoredNames ListTensors(Renamer rename) override {
    StoredNames names;
    for (const auto& [name, part] : part_of_) {
      if (const auto [known, added] = names.emplace(rename(name), name); !added) {
        Fail<CheckpointError>("{} has both {} and {}, which are two names of one tensor", path().string(),
                              Quoted(known->second), Quoted(name));
      }
    }
    return names;
  }

  std::uint64_t TensorsIdentity() override {
    std::uint64_t identity = first_.file().identity();
    for (const GgufFile& part : later_) identity = Mix(identity) + part.file().identity();
    return identity;
  }

  std::optional<Description> Describe(const std::string& name) override {
    const auto part = part_of_.find(name);
    if (part == part_of_.end()) return std::nullopt;
    const GgufFile::Entry& entry = part->second->entries().at(name);
    const bool has_blocks = FindBlockType(entry.type) != nullptr;
    return Description{has_blocks ? DType::kF32 : PlainGgmlType(entry.type), entry.shape, has_blocks};
  }

  StoredTensor Locate(const std::string& name) override {
    const GgufFile& part = *part_of_.at(name);
    const GgufFile::Entry& entry = part.entries().at(name);
    StoredTensor tensor{.name = name, .shape = entry.shape, .file = &part.file(), .offset = entry.offset};
    tensor.blocks = FindBlockType(entry.type);
    if (const std::optional<DType> dtype = PlainGgmlType(entry.type)) {
      tensor.dtype = *dtype;
    } else if (tensor.blocks == nullptr) {
      tensor.Reject(fmt::format("has {}, which moiety does not support", DescribeGgmlType(entry.type)));
    } else if (entry.shape.empty() || entry.shape.back() % tensor.blocks->cols != 0) {
      tensor.Reject(fmt::format("has rows that are not whole {} blocks of {} weights", tensor.blocks->name,
                                tensor.blocks->cols));
    }
    return tensor;
  }

  // A file that is cut anywhere is refused, also if this tensor lies before the cut.
  void CheckData(const StoredTensor& tensor) override {
    const std::int64_t end = end_of_.at(tensor.file);
    if (end > tensor.file->size()) {
      Fail<CheckpointError>("{} is truncated: it has {} bytes, and its tensors need {}",
                            tensor.file->path().string(), tensor.file->size(), end);
    }
  }

 private:
  std::string_view Text(std::string_view key) const {
    const GgufValue* value = first_.Find(key);
    return value == nullptr ? "" : value->AsText().value_or("");
  }

  // Refuses the other things that are published as GGUF, often beside the model.
  void CheckKind() const {
    const auto refuse = [&](std::string_view what) { Fail<CheckpointError>("{} {}", path().string(), what); };
    const std::string_view type = Text("general.type");
    if (type == "mmproj" || Text("general.architecture") == "clip")
      refuse("is an mmproj file, a model's encoder of images or sound: give the language model's file");
    if (type == "adapter") refuse("is a LoRA adapter, not a model: merge it into its base model first");
    if (type == "imatrix") refuse("is an importance matrix, which quantisers read: give the model's file");
    const auto rotation = first_.metadata().lower_bound("prism.hadamard");
    if (rotation != first_.metadata().end() && rotation->first.starts_with("prism.hadamard"))
      refuse("has prism.hadamard keys: its weights are rotated, which moiety does not support");
  }

  void AddTensors(const GgufFile& part) {
    std::int64_t& end = end_of_[&part.file()];
    for (const auto& [name, entry] : part.entries()) {
      end = std::max(end, entry.offset + DataBytes(entry));
      if (const auto [known, added] = part_of_.emplace(name, &part); !added) {
        Fail<CheckpointError>("tensor {} is in both {} and {}", Quoted(name),
                              known->second->file().path().string(), part.file().path().string());
      }
    }
  }

  // Returns the keys that decide what the model computes and where its answers end.
  nlohmann::json SettingsAsJson() const {
    const std::string own_prefix = std::string(Text("general.architecture")) + ".";
    nlohmann::json settings = nlohmann::json::object();
    std::int64_t values = 0;
    for (const auto& [key, value] : first_.metadata()) {
      const bool is_token_id = key.starts_with("tokenizer.ggml.") && key.ends_with("_token_id");
      if (key != "general.architecture" && !key.starts_with(own_prefix) && !is_token_id) continue;
      values += value.size();
      if (values > kMaxSettingValues) {
        Fail<CheckpointError>("{}: with {}, the model's settings have more than the limit of {} values",
                              path().string(), Quoted(key), kMaxSettingValues);
      }
      nlohmann::json items = nlohmann::json::array();
      value.ForEach([&](const GgufValue::Item& item) { items.push_back(ItemToJson(item)); });
      settings[key] = std::move(value.is_array() ? items : items.front());
    }
    return settings;
  }

  GgufFile first_;
  std::vector<GgufFile> later_;
  std::map<std::string, const GgufFile*> part_of_;
  std::map<const File*, std::int64_t> end_of_;  // Where the data of each part's tensors ends.
};

}  // namespace

std::unique_ptr<ModelFiles> OpenGgufModel(const std::filesystem::path& path) {
  return std::make_unique<GgufModel>(path);
}

}  // namespace moiety
