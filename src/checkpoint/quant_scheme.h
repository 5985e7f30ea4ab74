#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/config_reader.h"
#include "ops/matrix.h"

namespace re2 {
class RE2;
}

namespace moiety {

// Which tensors hold a quantised matrix, and how.
enum class Packing {
  kPlain,       // `weight`, with scales beside it.
  kCompressed,  // compressed-tensors' `weight_packed`.
  kAwq,
  kGptq,
  kGptqV2,  // Its zero points are stored as they are, not less one.
  kMxfp4Blocks,
  kSmoothQuant,
  kStaticSmoothQuant,
  kWeightOnly,
};

struct WeightFormat {
  static constexpr int kWhole = 0;

  Packing packing = Packing::kPlain;
  Encoding encoding = Encoding::kFp8;
  // The weights that share a scale.
  int block_rows = 1;
  int group_cols = kWhole;
  bool has_zeros = false;
};

// Modules, as quantisers name them: in full, by their first or last parts, with `*`, or as "re:PATTERN".
class ModuleSet {
 public:
  void Add(const std::string& pattern);
  bool Contains(const std::string& module) const;

 private:
  std::vector<std::string> names_;
  std::vector<std::shared_ptr<const re2::RE2>> expressions_;
};

// What a checkpoint's settings say of its quantisation. Its tensors have the last word.
struct QuantScheme {
  struct Rule {
    WeightFormat format;
    ModuleSet targets;  // Those that are likely to have it, if it is not the only one.
  };

  // Refuses any kind that moiety does not have, by name. `configs` are config.json and its part for the text
  // model, if it has one.
  static QuantScheme Read(const std::filesystem::path& folder, const std::vector<ConfigReader>& configs);

  bool empty() const { return rules.empty(); }
  // The formats that a module may have, the likeliest first.
  std::vector<WeightFormat> FormatsOf(const std::string& module) const;

  std::vector<Rule> rules;  // Without a match, the last is the likeliest.
  ModuleSet ignored;
};

}  // namespace moiety
