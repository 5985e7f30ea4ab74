#include "checkpoint/quant_scheme.h"

#include <re2/re2.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/file.h"
#include "checkpoint/json.h"

namespace moiety {
namespace {

constexpr int kWhole = WeightFormat::kWhole;
constexpr IntRange kBlockSizes{1, 1 << 20};
constexpr int kMxCols = 32;
constexpr WeightFormat kMxfp8{.encoding = Encoding::kFp8, .group_cols = kMxCols};
constexpr std::size_t kMaxRules = 1024;
constexpr std::size_t kMaxExpressions = 4096;
constexpr const char* kRoutedExperts = R"(re:.*\.experts\.)";

void AddRule(QuantScheme& scheme, const WeightFormat& format, const std::vector<std::string>& targets = {}) {
  if (scheme.rules.size() == kMaxRules)
    Fail<CheckpointError>("the quantisation has more than {} groups", kMaxRules);
  QuantScheme::Rule& rule = scheme.rules.emplace_back(QuantScheme::Rule{format});
  for (const std::string& target : targets) rule.targets.Add(target);
}

// Settings may list every expert, so modules of one format share a rule.
void AddTarget(QuantScheme& scheme, const WeightFormat& format, const std::string& target) {
  if (std::ranges::count(scheme.rules, format, &QuantScheme::Rule::format) == 0) AddRule(scheme, format);
  std::ranges::find(scheme.rules, format, &QuantScheme::Rule::format)->targets.Add(target);
}

Encoding ReadIntegerBits(const ConfigReader& settings, std::string_view key,
                         std::optional<int> fallback = {}) {
  const int bits = settings.Int(key, {1, 32}, fallback);
  if (bits != 4 && bits != 8) settings.Reject(key, "moiety supports only 4 and 8");
  return bits == 4 ? Encoding::kInt4 : Encoding::kInt8;
}

int ReadGroupCols(const ConfigReader& settings, std::string_view key, int fallback) {
  const int cols = settings.Int(key, {-1, kBlockSizes.max}, fallback);
  return cols <= 1 ? kWhole : cols;
}

void ReadBlock(const ConfigReader& settings, std::string_view key, WeightFormat& format) {
  const std::vector<int> block = settings.Ints(key, kBlockSizes);
  if (block.size() != 2) settings.Reject(key, "it must be [rows, columns]");
  format.block_rows = block[0];
  format.group_cols = block[1];
}

void ReadFp8(const ConfigReader& settings, const ConfigReader& config, QuantScheme& scheme) {
  settings.Choice("fmt", {"e4m3", "float8_e4m3fn"}, "e4m3");
  const WeightFormat fp4{.encoding = Encoding::kFp4, .group_cols = kMxCols};
  if (config.Choice("expert_dtype", {"fp4", "fp8"}, "fp8") == "fp4") AddRule(scheme, fp4, {kRoutedExperts});
  // The first configs of such checkpoints lack the key, so there the format is a rule with no targets. As
  // the first such rule, it is the least likely.
  if (!config.Has("expert_dtype") && settings.Has("scale_fmt")) AddRule(scheme, fp4);
  WeightFormat format;
  if (settings.Has("weight_block_size")) {
    ReadBlock(settings, "weight_block_size", format);
  } else {
    AddRule(scheme, format);  // Per-row and per-tensor scales have the same settings, so allow both.
    format.block_rows = kWhole;
  }
  AddRule(scheme, format);
}

WeightFormat ReadCompressedWeights(const ConfigReader& weights, const ConfigReader& with_format) {
  const bool is_float = weights.Choice("type", {"int", "float"}, "int") == "float";
  const Encoding integer = ReadIntegerBits(weights, "num_bits", 8);
  const std::string_view name = with_format.Choice(
      "format", {"float-quantized", "int-quantized", "naive-quantized", "dense", "pack-quantized",
                 "mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"});
  const bool packed = name.ends_with("pack-quantized");
  if (is_float && integer == Encoding::kInt4) {
    const int group_cols = weights.Int("group_size", kBlockSizes, 16);
    if (group_cols == 16) return WeightFormat::Nvfp4(Packing::kCompressed);
    if (group_cols != kMxCols) weights.Reject("group_size", "NVFP4 has 16, and MXFP4 32");
  }
  WeightFormat format{.packing = packed ? Packing::kCompressed : Packing::kPlain,
                      .encoding = packed ? integer : Encoding::kInt8,
                      .has_zeros = !is_float && !weights.Bool("symmetric", true)};
  if (is_float) format.encoding = integer == Encoding::kInt4 ? Encoding::kFp4 : Encoding::kFp8;
  const auto strategy = weights.Choice("strategy", {"tensor", "channel", "group", "block"},
                                       weights.Has("group_size") ? "group" : "tensor");
  if (strategy == "tensor") format.block_rows = kWhole;
  if (strategy == "group") format.group_cols = ReadGroupCols(weights, "group_size", -1);
  if (strategy == "block") ReadBlock(weights, "block_structure", format);
  return format;
}

void ReadCompressedTensors(const ConfigReader& settings, QuantScheme& scheme) {
  if (settings.Object("transform_config"))
    settings.Reject("transform_config", "moiety applies no transforms");
  if (const auto sparsity = settings.Object("sparsity_config"))
    sparsity->Choice("format", {"dense"}, "dense");
  const std::optional<ConfigReader> groups = settings.Object("config_groups");
  if (!groups) return;  // Only the KV cache is quantised.
  for (const std::string& name : groups->Keys()) {
    const std::optional<ConfigReader> group = groups->Object(name);
    const std::optional<ConfigReader> weights = group ? group->Object("weights") : std::nullopt;
    if (!group || !weights) continue;
    AddRule(scheme, ReadCompressedWeights(*weights, group->Has("format") ? *group : settings),
            group->Strings("targets"));
  }
}

void ReadAwq(const ConfigReader& settings, QuantScheme& scheme) {
  settings.Choice(settings.Spelling({"version", "format"}), {"gemm"}, "gemm");
  const std::string_view bits = settings.Spelling({"bits", "w_bit"});
  if (ReadIntegerBits(settings, bits, 4) != Encoding::kInt4) settings.Reject(bits, "AWQ's gemm layout has 4");
  AddRule(scheme, {Packing::kAwq, Encoding::kInt4, 1,
                   ReadGroupCols(settings, settings.Spelling({"group_size", "q_group_size"}), 128),
                   settings.Bool("zero_point", true)});
}

void ReadGptq(const ConfigReader& settings, QuantScheme& scheme) {
  const auto kind =
      settings.Choice(settings.Spelling({"checkpoint_format", "format"}), {"gptq", "gptq_v2"}, "gptq");
  settings.Choice("pack_dtype", {"int32"}, "int32");
  // A symmetric zero point is the middle code. Some checkpoints store it without the offset that their format
  // implies, so it is not read.
  const WeightFormat usual{kind == "gptq" ? Packing::kGptq : Packing::kGptqV2,
                           ReadIntegerBits(settings, "bits"), 1, ReadGroupCols(settings, "group_size", 128),
                           /*has_zeros=*/!settings.Bool("sym", false)};
  // `dynamic` maps module patterns to settings of their own, or, after "-:", to no quantisation.
  if (const std::optional<ConfigReader> dynamic = settings.Object("dynamic")) {
    for (const std::string& key : dynamic->Keys()) {
      if (key.starts_with("-:")) scheme.ignored.Add("re:" + key.substr(2));
      const std::optional<ConfigReader> own = dynamic->Object(key);
      if (!own) continue;
      WeightFormat format = usual;
      format.encoding = ReadIntegerBits(*own, "bits", BitsOf(usual.encoding));
      format.group_cols = ReadGroupCols(*own, "group_size", usual.group_cols);
      format.has_zeros = !own->Bool("sym", !usual.has_zeros);
      AddRule(scheme, format, {"re:" + key.substr(key.starts_with("+:") ? 2 : 0)});
    }
  }
  AddRule(scheme, usual);
}

// Returns the format that auto-round gives a module. `own` has the settings in which it differs from `usual`.
WeightFormat ReadAutoRoundFormat(const ConfigReader& usual, const ConfigReader& own) {
  const auto with = [&](std::string_view key) -> const ConfigReader& { return own.Has(key) ? own : usual; };
  const std::string_view packing = usual.Choice(
      "packing_format", {"auto_round", "auto_round:gptqmodel", "auto_round:auto_gptq", "auto_round:gptq",
                         "auto_round:auto_awq", "auto_round:awq", "auto_round:llm_compressor"});
  const Encoding encoding = ReadIntegerBits(with("bits"), "bits");
  const int group_cols = ReadGroupCols(with("group_size"), "group_size", 128);
  if (packing.ends_with("llm_compressor")) {
    const auto type = with("data_type").Choice("data_type", {"int", "mx_fp", "mx_fp4", "mx_fp_rceil"}, "int");
    if (type == "int") return {Packing::kCompressed, encoding, 1, group_cols, !with("sym").Bool("sym", true)};
    if (encoding != Encoding::kInt4)
      with("bits").Reject("bits", "of the MX formats moiety supports only MXFP4");
    return {Packing::kCompressed, Encoding::kFp4, 1, kMxCols};
  }
  with("data_type").Choice("data_type", {"int", "int_sym", "int_asym"}, "int");
  if (packing.ends_with("awq") && encoding != Encoding::kInt4)
    with("bits").Reject("bits", "AWQ's gemm layout has 4");
  const Packing layout = packing.ends_with("awq")    ? Packing::kAwq
                         : packing.ends_with("gptq") ? Packing::kGptq
                                                     : Packing::kGptqV2;
  return {layout, encoding, 1, group_cols, /*has_zeros=*/true};
}

void ReadAutoRound(const ConfigReader& settings, QuantScheme& scheme) {
  for (const char* key : {"rotation_config", "spinquant_config"}) {
    if (settings.Has(key)) settings.Reject(key, "moiety applies no transforms");
  }
  // `extra_config` maps modules, or patterns of them, to settings of their own.
  const std::optional<ConfigReader> extra = settings.Object("extra_config");
  for (const std::string& key : extra ? extra->Keys() : std::vector<std::string>()) {
    const std::optional<ConfigReader> own = extra ? extra->Object(key) : std::nullopt;
    if (!own) continue;
    const std::string pattern = key.find_first_of(R"(*+?\[(|^$)") == std::string::npos ? key : "re:.*" + key;
    if (own->Int("bits", {1, 32}, 0) >= 16) {
      scheme.ignored.Add(pattern);
      continue;
    }
    AddTarget(scheme, ReadAutoRoundFormat(settings, *own), pattern);
  }
  AddRule(scheme, ReadAutoRoundFormat(settings, settings));
}

void ReadSmoothQuant(const ConfigReader& settings, QuantScheme& scheme) {
  const auto precision = [&](std::string_view key, std::string_view fallback) {
    return settings.Choice(key, {"int8", "int4", "fp8"}, fallback);
  };
  const auto encoding = [](std::string_view name) {
    return name == "fp8" ? Encoding::kFp8 : name == "int4" ? Encoding::kInt4 : Encoding::kInt8;
  };
  const Packing packing =
      settings.Choice("input_quant_method", {"per_token", "per_tensor"}, "per_token") == "per_token"
          ? Packing::kSmoothQuant
          : Packing::kStaticSmoothQuant;
  const int group_cols = ReadGroupCols(settings, "group_size", 1);
  const std::string_view usual = precision("weight_precision", "int8");
  AddRule(scheme, {packing, encoding(precision("expert_weight_precision", usual)), 1, group_cols},
          {kRoutedExperts});
  AddRule(scheme,
          {settings.Bool("force_use_weightonly_except_expert", false) ? Packing::kWeightOnly : packing,
           encoding(usual), 1, settings.Bool("only_expert_per_group", false) ? kWhole : group_cols});
}

WeightFormat ReadModelOptFormat(const ConfigReader& settings) {
  const std::string_view name = settings.Choice("quant_algo", {"nvfp4", "w4a16_nvfp4", "fp8", "mxfp8"});
  if (name == "mxfp8") return kMxfp8;
  if (name == "fp8") return {.block_rows = kWhole};
  if (settings.Int("group_size", kBlockSizes, 16) != 16) settings.Reject("group_size", "NVFP4 has 16");
  return WeightFormat::Nvfp4(Packing::kPlain);
}

// Without `quant_algo`, only the KV cache is quantised.
bool QuantizesAllModules(const ConfigReader& model_opt) {
  return model_opt.Has("quant_algo") && model_opt.String("quant_algo") != "MIXED_PRECISION";
}

void ReadModelOpt(const ConfigReader& settings, QuantScheme& scheme) {
  if (QuantizesAllModules(settings)) {
    AddRule(scheme, ReadModelOptFormat(settings));
    for (const std::string& glob : settings.Strings(settings.Spelling({"exclude_modules", "ignore"})))
      scheme.ignored.Add(glob);
  } else if (settings.Has("quant_algo")) {
    const std::optional<ConfigReader> layers = settings.Object("quantized_layers");
    if (!layers) settings.Reject("quantized_layers", "mixed precision needs it");
    for (const std::string& module : layers->Keys()) {
      if (const std::optional<ConfigReader> own = layers->Object(module))
        AddTarget(scheme, ReadModelOptFormat(*own), module);
    }
  }
}

bool IsOnlyModelOpt(const ConfigReader& settings) {
  return settings.Has("quant_method") ? settings.String("quant_method").starts_with("modelopt")
                                      : settings.Has("quant_algo");
}

std::string_view MethodOf(const ConfigReader& settings) {
  if (settings.Has("quant_mode")) return settings.Choice("quant_mode", {"smoothquant", "weightonly"});
  // The quantisers' own settings files are older than the key `quant_method`.
  const auto implied = settings.Has("w_bit")      ? "awq"
                       : settings.Has("desc_act") ? std::optional("gptq")
                                                  : std::nullopt;
  return settings.Choice(
      "quant_method",
      {"fp8", "fbgemm_fp8", "compressed-tensors", "awq", "gptq", "mxfp4", "mxfp8", "auto-round"}, implied);
}

void ReadMethod(const ConfigReader& settings, const ConfigReader& config, QuantScheme& scheme) {
  const std::string_view method = MethodOf(settings);
  if (method == "mxfp8") AddRule(scheme, kMxfp8);
  if (method == "fp8" || method == "fbgemm_fp8") ReadFp8(settings, config, scheme);
  if (method == "compressed-tensors") ReadCompressedTensors(settings, scheme);
  if (method == "awq") ReadAwq(settings, scheme);
  if (method == "gptq") ReadGptq(settings, scheme);
  if (method == "auto-round") ReadAutoRound(settings, scheme);
  if (method == "mxfp4") AddRule(scheme, {Packing::kMxfp4Blocks, Encoding::kFp4, 1, kMxCols});
  if (method == "smoothquant") ReadSmoothQuant(settings, scheme);
  if (method == "weightonly") AddRule(scheme, {Packing::kWeightOnly, ReadIntegerBits(settings, "bits")});
  // Beside `quant_algo`, the list says what ModelOpt left in the publisher's format.
  if (settings.Has("quant_algo")) return;
  for (const char* key : {"ignore", "ignored_layers", "modules_to_not_convert"}) {
    for (const std::string& pattern : settings.Strings(key)) scheme.ignored.Add(pattern);
  }
}

std::optional<ConfigReader> FindSettings(const std::filesystem::path& folder,
                                         const std::vector<ConfigReader>& configs) {
  for (const ConfigReader& config : configs) {
    if (auto settings = config.Object(config.Spelling({"quantization_config", "compression_config"})))
      return settings;
  }
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    if (HasEntry(folder / name)) return ConfigReader(folder / name);
  }
  return std::nullopt;
}

std::optional<ConfigReader> IfModelOpt(const std::optional<ConfigReader>& settings) {
  return settings && (settings->Has("quant_algo") || IsOnlyModelOpt(*settings)) ? settings : std::nullopt;
}

// ModelOpt's settings have a file of their own, and config.json may omit or contradict them.
std::optional<ConfigReader> FindModelOptSettings(const std::filesystem::path& folder,
                                                 const std::optional<ConfigReader>& settings) {
  if (const auto path = folder / "hf_quant_config.json"; HasEntry(path)) {
    const ConfigReader file(path);
    return file.Object("quantization").value_or(file);
  }
  return IfModelOpt(settings);
}

QuantScheme ReadScheme(const std::optional<ConfigReader>& settings,
                       const std::optional<ConfigReader>& model_opt, const ConfigReader& config) {
  QuantScheme scheme;
  const bool has_method = settings && !(model_opt && IsOnlyModelOpt(*settings));
  // What ModelOpt leaves alone is in the publisher's format. ModelOpt's rules must be the likelier ones: the
  // first of those with targets, or the last of those without.
  const bool has_targets = model_opt && !QuantizesAllModules(*model_opt);
  if (has_targets) ReadModelOpt(*model_opt, scheme);
  if (has_method) ReadMethod(*settings, config, scheme);
  if (model_opt && !has_targets) ReadModelOpt(*model_opt, scheme);
  scheme.only_targets = has_targets && !has_method;
  return scheme;
}

}  // namespace

void ModuleSet::Add(const std::string& pattern) {
  std::string expression;
  if (pattern.starts_with("re:")) {
    expression = pattern.substr(3);
    RE2::GlobalReplace(&expression, R"(\\Z)", "$");  // Python's spelling of the end of the text.
  } else if (pattern.find('*') != std::string::npos) {
    globs_.push_back(pattern);
    expression = RE2::QuoteMeta(pattern) + R"((\.|$))";
    RE2::GlobalReplace(&expression, R"(\\\*)", ".*");
  } else {
    names_.insert(pattern);
    return;
  }
  if (expressions_.size() == kMaxExpressions) {
    Fail<CheckpointError>("the quantisation has more than {} patterns", kMaxExpressions);
  }
  // A pattern that RE2 cannot compile matches nothing. That can only make a plan's sizes less exact.
  RE2::Options options(RE2::Quiet);
  options.set_max_mem(64 << 10);
  expressions_.push_back(std::make_shared<RE2>(expression, options));
}

void ModuleSet::AddSpellings(FunctionRef<std::string(const std::string&)> respell) {
  for (const std::string& name : std::set(names_)) names_.insert(respell(name));
  for (const std::string& glob : std::vector(globs_)) {
    if (respell(glob) != glob) Add(respell(glob));
  }
}

bool ModuleSet::Contains(const std::string& module) const {
  const std::string_view name = module;
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    if (names_.contains(name.substr(0, dot)) || names_.contains(name.substr(dot + 1))) return true;
  }
  return names_.contains(name) || std::ranges::any_of(expressions_, [&](const auto& expression) {
           return expression->Match(module, 0, module.size(), RE2::ANCHOR_START, nullptr, 0);
         });
}

QuantScheme QuantScheme::Read(const std::filesystem::path& folder, const std::vector<ConfigReader>& configs) {
  const std::optional<ConfigReader> settings = FindSettings(folder, configs);
  return ReadScheme(settings, FindModelOptSettings(folder, settings), configs.back());
}

QuantScheme QuantScheme::Parse(std::string_view json) {
  const std::string name = "quantization_config";
  const ConfigReader all(std::make_shared<nlohmann::json>(ParseJsonObject(json, name)), name);
  const ConfigReader settings = all.Object("quantization").value_or(all);
  return ReadScheme(settings, IfModelOpt(settings), settings);
}

void QuantScheme::AddSpellings(FunctionRef<std::string(const std::string&)> respell) {
  ignored.AddSpellings(respell);
  for (Rule& rule : rules) rule.targets.AddSpellings(respell);
}

bool QuantScheme::Skips(const std::string& module) const {
  const auto targets_it = [&](const Rule& rule) { return rule.targets.Contains(module); };
  return only_targets ? std::ranges::none_of(rules, targets_it) : ignored.Contains(module);
}

std::vector<WeightFormat> QuantScheme::FormatsOf(const std::string& module) const {
  std::vector<WeightFormat> formats;
  std::vector<WeightFormat> others;
  for (const Rule& rule : rules) (rule.targets.Contains(module) ? formats : others).push_back(rule.format);
  formats.insert(formats.end(), others.rbegin(), others.rend());
  return formats;
}

}  // namespace moiety
