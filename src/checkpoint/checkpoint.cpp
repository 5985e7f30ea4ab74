#include "checkpoint/checkpoint.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/json.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

std::optional<DType> ParseDType(const std::string& name) {
  for (int type = 0; type <= static_cast<int>(DType::kI64); ++type) {
    if (name == Name(static_cast<DType>(type))) return static_cast<DType>(type);
  }
  return std::nullopt;
}

bool SameButForOnes(Shape first, Shape second) {
  std::erase(first, 1);
  std::erase(second, 1);
  return first == second;
}

void CheckTypeAndShape(const StoredTensor& tensor, const Shape& shape, const DTypes& types) {
  if (std::ranges::count(types, tensor.dtype) == 0) {
    std::vector<std::string_view> names;
    for (const DType type : types) names.push_back(Name(type));
    tensor.Reject(fmt::format("has the type {}, but config.json implies {}", Name(tensor.dtype),
                              fmt::join(names, " or ")));
  }
  if (!SameButForOnes(tensor.shape, shape)) {
    tensor.Reject(fmt::format("has shape [{:.200}], but {} [{}]",
                              fmt::to_string(fmt::join(tensor.shape, ", ")),
                              tensor.file != nullptr ? "config.json implies" : "the other arguments imply",
                              fmt::join(shape, ", ")));
  }
}

}  // namespace

std::string Storage::UsualName(std::string name) const {
  for (const auto& [stored, usual] : renamings) {
    const bool anchored = stored.starts_with('^');
    const std::string_view text = std::string_view(stored).substr(anchored ? 1 : 0);
    const std::size_t at = name.find(text);
    if (anchored ? at == 0 : at != std::string::npos) name.replace(at, text.size(), usual);
  }
  return name;
}

Checkpoint::Checkpoint(const fs::path& folder, Storage storage)
    : folder_(folder), storage_(std::move(storage)) {
  if (HasEntry(folder / "model.safetensors")) {
    AddShard("model.safetensors");
  } else if (const fs::path index = folder / "model.safetensors.index.json"; HasEntry(index)) {
    ReadIndex(index);
  } else {
    std::error_code ignored;
    for (const fs::path& path : fs::directory_iterator(folder, ignored)) {
      // macOS leaves a "._" file beside each real one on foreign disks.
      if (path.extension() == ".safetensors" && !path.filename().string().starts_with('.'))
        AddShard(path.filename());
    }
    if (shards_.empty())
      Fail<CheckpointError>("{} has no model.safetensors and no shards of one", folder.string());
  }
}

Checkpoint::Checkpoint(const std::vector<StoredTensor>& tensors) {
  for (const StoredTensor& tensor : tensors) required_.emplace(tensor.name, tensor);
}

void Checkpoint::ReadIndex(const fs::path& index) {
  const nlohmann::json root = ReadJsonObject(index);
  const auto map = root.find("weight_map");
  if (map == root.end() || !map->is_object()) Fail<CheckpointError>("{} has no weight_map", index.string());
  for (const auto& [tensor, shard] : map->items()) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    if (name.empty() || name.starts_with('/') || ("/" + name).find("/../") != std::string::npos) {
      Fail<CheckpointError>("{}: the shard of {} must be a file in the folder, not {}", index.string(),
                            Quoted(tensor), Quoted(shard.is_string() ? name : shard.dump()));
    }
    places_.emplace(storage_.UsualName(tensor), Place{tensor, name});
  }
}

void Checkpoint::AddShard(const std::string& file_name) {
  for (const auto& entry : Shard(file_name).entries()) {
    const auto [known, added] =
        places_.emplace(storage_.UsualName(entry.first), Place{entry.first, file_name});
    if (!added) {
      Fail<CheckpointError>("{}: tensor {} is in both {} and {}, and no index says which to use",
                            folder_.string(), Quoted(entry.first), known->second.shard, file_name);
    }
  }
}

const SafetensorsFile& Checkpoint::Shard(const std::string& file_name) {
  const auto open = shards_.find(file_name);
  return open != shards_.end() ? open->second : shards_.emplace(file_name, folder_ / file_name).first->second;
}

const SafetensorsFile::Entry* Checkpoint::FindEntry(const std::string& name) {
  const auto place = places_.find(name);
  if (place == places_.end()) return nullptr;
  const auto& entries = Shard(place->second.shard).entries();
  const auto entry = entries.find(place->second.stored_name);
  return entry == entries.end() ? nullptr : &entry->second;
}

std::optional<DType> Checkpoint::TypeOf(const std::string& name) {
  if (const auto known = required_.find(name); known != required_.end()) return known->second.dtype;
  const SafetensorsFile::Entry* entry = FindEntry(name);
  return entry == nullptr ? std::nullopt : ParseDType(entry->dtype);
}

Shape Checkpoint::ShapeOf(const std::string& name) {
  const SafetensorsFile::Entry* entry = FindEntry(name);
  return entry == nullptr ? Shape() : entry->shape;
}

StoredTensor Checkpoint::Require(const std::string& name, const Shape& shape, const DTypes& types) {
  if (is_dummy_) return {name, types == kFloatTypes ? storage_.floats : types.front(), shape};
  if (const auto known = required_.find(name); known != required_.end()) {
    CheckTypeAndShape(known->second, shape, types);
    return known->second;
  }
  const auto place = places_.find(name);
  if (place == places_.end()) Fail<CheckpointError>("{}: tensor {} is missing", folder_.string(), name);
  const SafetensorsFile& shard = Shard(place->second.shard);
  StoredTensor tensor{.name = place->second.stored_name, .file = &shard.file()};
  const auto found = shard.entries().find(tensor.name);
  if (found == shard.entries().end()) tensor.Reject("is missing, though the index puts it in this shard");
  const SafetensorsFile::Entry& entry = found->second;

  const std::optional<DType> dtype = ParseDType(entry.dtype);
  if (!dtype) tensor.Reject(fmt::format("has the unsupported type {}", Quoted(entry.dtype)));
  tensor.dtype = *dtype;
  tensor.shape = entry.shape;
  tensor.offset = entry.offset;
  CheckTypeAndShape(tensor, shape, types);
  const std::int64_t bytes = SizeOf(*dtype) * tensor.elements();
  if (entry.bytes != bytes)
    tensor.Reject(fmt::format("has {} bytes, but its shape needs {}", entry.bytes, bytes));
  return required_.emplace(name, std::move(tensor)).first->second;
}

}  // namespace moiety
