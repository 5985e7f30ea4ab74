#include "checkpoint/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"
#include "checkpoint/json.h"
#include "checkpoint/made_up.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

std::optional<DType> ParseDType(const std::string& name, Checkpoint::Accept accept) {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    if (name == Name(dtype)) return dtype;
  }
  if (accept == Checkpoint::Accept::kFloatsOrFp8 && name == Name(DType::kF8E4M3)) return DType::kF8E4M3;
  return std::nullopt;
}

}  // namespace

std::optional<ScaleBlock> ReadQuantization(const fs::path& folder, const ConfigReader& config) {
  // NVIDIA's checkpoints keep their settings here, and may say nothing in config.json.
  if (const fs::path other = folder / "hf_quant_config.json"; HasEntry(other)) {
    const ConfigReader file(other);
    file.Object("quantization").value_or(file).Reject("quant_algo", "moiety supports only block-wise fp8");
  }
  const std::optional<ConfigReader> settings = config.Object("quantization_config");
  if (!settings) return std::nullopt;
  settings->Choice("quant_method", {"fp8"});
  settings->Choice("fmt", {"e4m3"}, "e4m3");
  const std::vector<int> block = settings->Ints("weight_block_size", {1, 1 << 20});
  if (block.size() != 2)
    settings->Reject("weight_block_size", "moiety supports only fp8 in blocks of [rows, columns]");
  return ScaleBlock{block[0], block[1]};
}

std::int64_t StoredTensor::elements() const {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

void StoredTensor::Read(std::int64_t first, std::int64_t count, void* target) const {
  if (file == nullptr) return MakeUpValues(*this, first, count, target);
  file->Read(offset + first * SizeOf(dtype), count * SizeOf(dtype), target);
}

void StoredTensor::ReadWidened(std::int64_t first, std::int64_t count, float* target) const {
  thread_local std::vector<std::byte> stored;
  stored.resize(count * SizeOf(dtype));
  Read(first, count, stored.data());
  Widen(stored.data(), dtype, count, target);
}

void StoredTensor::Reject(std::string_view problem) const {
  Fail<CheckpointError>("{}: tensor {} {}", file->path().string(), name, problem);
}

Checkpoint::Checkpoint(const fs::path& folder, std::optional<ScaleBlock> fp8_block)
    : folder_(folder), fp8_block_(fp8_block) {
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
    shard_of_.emplace(tensor, name);
  }
}

void Checkpoint::AddShard(const std::string& file_name) {
  for (const auto& entry : Shard(file_name).entries()) {
    const auto [known, added] = shard_of_.emplace(entry.first, file_name);
    if (!added) {
      Fail<CheckpointError>("{}: tensor {} is in both {} and {}, and no index says which to use",
                            folder_.string(), Quoted(entry.first), known->second, file_name);
    }
  }
}

const SafetensorsFile& Checkpoint::Shard(const std::string& file_name) {
  const auto open = shards_.find(file_name);
  return open != shards_.end() ? open->second : shards_.emplace(file_name, folder_ / file_name).first->second;
}

StoredTensor Checkpoint::Require(const std::string& name, const Shape& shape, Accept accept) {
  if (assumed_)
    return {name, fp8_block_ && accept == Accept::kFloatsOrFp8 ? DType::kF8E4M3 : *assumed_, shape};

  const auto shard_name = shard_of_.find(name);
  if (shard_name == shard_of_.end())
    Fail<CheckpointError>("{}: tensor {} is missing", folder_.string(), name);
  const SafetensorsFile& shard = Shard(shard_name->second);
  StoredTensor tensor{.name = name, .shape = shape, .file = &shard.file()};
  const auto found = shard.entries().find(name);
  if (found == shard.entries().end()) tensor.Reject("is missing, though the index puts it in this shard");
  const SafetensorsFile::Entry& entry = found->second;

  const std::optional<DType> dtype = ParseDType(entry.dtype, accept);
  if (!dtype) tensor.Reject(fmt::format("has the unsupported type {}", Quoted(entry.dtype)));
  if (entry.shape != shape) {
    tensor.Reject(fmt::format("has shape [{:.200}], but config.json implies [{}]",
                              fmt::to_string(fmt::join(entry.shape, ", ")), fmt::join(shape, ", ")));
  }
  const std::int64_t bytes = SizeOf(*dtype) * tensor.elements();
  if (entry.bytes != bytes)
    tensor.Reject(fmt::format("has {} bytes, but its shape needs {}", entry.bytes, bytes));
  tensor.dtype = *dtype;
  tensor.offset = entry.offset;
  required_.try_emplace(name, tensor);
  return tensor;
}

}  // namespace moiety
