#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/dtype.h"
#include "checkpoint/config_reader.h"
#include "checkpoint/safetensors.h"

namespace moiety {

// The block of weights that share one FP8 scale.
struct ScaleBlock {
  int rows = 0;
  int cols = 0;
};

// The checkpoint's own quantisation: block-wise FP8, or none. Any other kind is refused by name.
std::optional<ScaleBlock> ReadQuantization(const std::filesystem::path& folder, const ConfigReader& config);

struct StoredTensor {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  const File* file = nullptr;  // Null if the values are made up.
  std::int64_t offset = 0;

  std::int64_t elements() const;
  // Counts in elements.
  void Read(std::int64_t first, std::int64_t count, void* target) const;
  void ReadWidened(std::int64_t first, std::int64_t count, float* target) const;
  // Throws "FILE: tensor NAME PROBLEM".
  [[noreturn]] void Reject(std::string_view problem) const;
};

// The tensors of a model folder. A shard is opened when a tensor in it is first asked for, so tensors that
// nobody asks for (other ranks' experts, multi-token prediction layers) cost nothing.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& folder, std::optional<ScaleBlock> fp8_block);

  // A stand-in that has every tensor, with made-up values. Those that cannot be FP8 are `floats`: F32 or
  // BF16. It gives a model's size, and its speed, before any weights are on disk.
  static Checkpoint Assumed(std::optional<ScaleBlock> fp8_block, DType floats) { return {fp8_block, floats}; }

  const std::optional<ScaleBlock>& fp8_block() const { return fp8_block_; }
  bool Contains(const std::string& name) const { return shard_of_.contains(name); }

  enum class Accept { kFloats, kFloatsOrFp8 };
  StoredTensor Require(const std::string& name, const Shape& shape, Accept accept);
  // The tensors in files that Require has returned.
  const std::map<std::string, StoredTensor>& required() const { return required_; }

 private:
  Checkpoint(std::optional<ScaleBlock> fp8_block, DType floats) : fp8_block_(fp8_block), assumed_(floats) {}

  void ReadIndex(const std::filesystem::path& index);
  void AddShard(const std::string& file_name);
  const SafetensorsFile& Shard(const std::string& file_name);

  std::filesystem::path folder_;
  std::optional<ScaleBlock> fp8_block_;
  std::optional<DType> assumed_;
  std::unordered_map<std::string, std::string> shard_of_;
  std::map<std::string, SafetensorsFile> shards_;
  std::map<std::string, StoredTensor> required_;
};

}  // namespace moiety
