#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "checkpoint/config_reader.h"
#include "ops/matrix.h"

namespace re2 {
class RE2;
}

namespace moiety {

// The convention by which a quantised matrix is stored: which tensors hold it, and how.
enum class Packing {
  kPlain,       // `weight`, with scales beside it.
  kCompressed,  // compressed-tensors' `weight_packed`.
  kAwq,
  kGptq,
  kGptqV2,  // Zero points are stored as they are; kGptq stores them less one.
  kMxfp4Blocks,
  kSmoothQuant,
  kStaticSmoothQuant,
  kWeightOnly,
};

// The format of one quantised matrix in a checkpoint.
struct WeightFormat {
  static constexpr int kWhole = 0;  // As block_rows or group_cols: the whole axis.

  Packing packing = Packing::kPlain;
  Encoding encoding = Encoding::kFp8;
  // The shape of the block of weights that share a scale.
  int block_rows = 1;
  int group_cols = kWhole;
  bool has_zeros = false;
  int subgroup_cols =
      0;  // If set, each so many columns multiply their block's scale by an E4M3 of their own.

  static WeightFormat Nvfp4(Packing packing) { return {packing, Encoding::kFp4, kWhole, kWhole, false, 16}; }

  bool operator==(const WeightFormat&) const = default;
};

// A set of modules, named as quantisers do: in full, by their first or last parts, with `*`, or as
// "re:PATTERN".
class ModuleSet {
 public:
  void Add(const std::string& pattern);
  // Adds another spelling of each module that is listed by name or with `*`.
  void AddSpellings(FunctionRef<std::string(const std::string&)> respell);
  bool Contains(const std::string& module) const;

 private:
  std::set<std::string, std::less<>> names_;
  std::vector<std::string> globs_;
  std::vector<std::shared_ptr<const re2::RE2>> expressions_;
};

// A checkpoint's quantisation, according to its settings. Where its tensors disagree, the tensors win.
struct QuantScheme {
  struct Rule {
    WeightFormat format;
    ModuleSet targets;  // The modules that are likely to have this format, if there are several formats.
  };

  // Reads the settings, and throws an error that names any method that moiety does not support. `configs` are
  // config.json and its part for the text model, if it has one.
  static QuantScheme Read(const std::filesystem::path& folder, const std::vector<ConfigReader>& configs);
  // Reads settings that come without a folder: the JSON of a `quantization_config`, or of a settings file.
  static QuantScheme Parse(std::string_view json);

  bool empty() const { return rules.empty(); }
  void AddSpellings(FunctionRef<std::string(const std::string&)> respell);
  // Returns whether the settings leave a module unquantised.
  bool Skips(const std::string& module) const;
  // Returns the formats that a module may have, the likeliest first.
  std::vector<WeightFormat> FormatsOf(const std::string& module) const;

  std::vector<Rule> rules;    // For a module that no rule targets, the last rule is the likeliest.
  ModuleSet ignored;          // The modules that the settings leave unquantised.
  bool only_targets = false;  // They leave every module unquantised that no rule targets.
  bool has_blocks = false;    // Must be set if tensors may have GGUF block types, which need no rule.
};

}  // namespace moiety
