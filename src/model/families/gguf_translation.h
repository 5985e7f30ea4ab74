#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/model_files.h"
#include "model/model_config.h"

namespace moiety {

// A GGUF file's keys on their way to becoming the config that a family reads. Keys are named without the
// architecture in front. Each must be taken by one of the methods, or the file is refused: a key that moiety
// passed over could change the result.
class GgufTranslation {
 public:
  using Value = ConfigReader::Translated::Value;

  // `keys` are the settings of `files`, which has the architecture `architecture`.
  GgufTranslation(ModelFiles& files, ConfigReader keys, std::string_view architecture);

  // The layers of the model itself, without those for multi-token prediction.
  int layers() const { return layers_; }
  void set_layers(int layers) { layers_ = layers; }

  // Returns a tensor's shape, which is empty if the tensor is missing.
  Shape ShapeOf(const std::string& tensor) const;
  bool HasTensor(const std::string& tensor) const { return files_.Describe(tensor).has_value(); }
  bool HasTensor(int layer, std::string_view tensor) const;
  bool AnyLayerHas(std::string_view tensor) const;

  bool Has(std::string_view key) const { return keys_.Has(Full(key)); }
  // Each of these takes a key. Number accepts a list that has the same number for every layer.
  std::optional<double> Number(std::string_view key);
  int Int(std::string_view key, IntRange range, std::optional<int> fallback = {});
  std::vector<double> List(std::string_view key);
  // Returns a number for each layer. A single one holds for all.
  std::vector<double> ByLayer(std::string_view key);
  std::vector<std::int64_t> LongInts(std::string_view key);
  std::string_view Choice(std::string_view key, const std::vector<std::string_view>& choices,
                          std::string_view fallback);
  // Takes keys that cannot change the result.
  void Pass(std::initializer_list<std::string_view> keys);
  // Takes a key, and refuses any value but this one.
  void Expect(std::string_view key, double value);

  // Gives the config's `setting` the number at `key`.
  void Copy(std::string setting, std::string_view key, std::optional<double> fallback = {});
  // Gives the config's `setting` a value. Errors about it name `origin`.
  void Set(std::string setting, Value value, std::string_view origin = "block_count");
  // Sets a list that has `yes` for the layers that pass `test`, and `no` for the others.
  void SetByLayer(std::string setting, const char* yes, const char* no, FunctionRef<bool(int)> test,
                  std::string_view origin);

  [[noreturn]] void Reject(std::string_view key, std::string_view objection) const {
    keys_.Reject(Full(key), objection);
  }

  // Has the family read the config.
  ModelConfig Read(std::string_view model_type);
  // Throws if a key has not been taken.
  void CheckAllTaken() const;

 private:
  std::string Full(std::string_view key) const { return prefix_ + std::string(key); }
  const std::string& Take(std::string_view key) { return *taken_.insert(Full(key)).first; }

  ModelFiles& files_;
  ConfigReader keys_;
  std::string prefix_;
  int layers_ = 0;
  std::set<std::string> taken_;
  std::vector<ConfigReader::Translated> settings_;
};

// Gives the model the names and the layout that llama.cpp's converter gives its tensors.
void SetGgufStorage(const GgufTranslation& file, ModelConfig& model);

// An architecture of GGUF's, and the function that translates its keys and reads them.
struct GgufArchitecture {
  std::string_view name;
  ModelConfig (*read)(GgufTranslation&);
};
std::span<const GgufArchitecture> GgufArchitectures();

}  // namespace moiety
