#include "model/families/gguf_translation.h"

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <utility>

#include "base/error.h"
#include "model/families/families.h"

namespace moiety {
namespace {

// A file has keys for at most three end tokens, so llama.cpp also knows them by their texts. These are the
// ones of the supported families. "</s>" is not among them: where it ends an answer it has a key, and
// elsewhere it is an HTML tag.
constexpr auto kEndTokenTexts = std::to_array<std::string_view>(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>",
     "<|calls|>", "<|flush|>", "[EOS]", "[EOT]", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",
     "<｜end▁of▁sentence｜>", "[e~["});

std::vector<TokenId> ReadGgufEndTokens(const ModelFiles& files, const ConfigReader& keys) {
  std::vector<int> tokens = files.FindTokens(kEndTokenTexts);
  for (const char* kind : {"eos", "eot", "eom"}) {
    // Some writers mark the lack of a token with the largest unsigned number.
    for (const double id : keys.Numbers(fmt::format("tokenizer.ggml.{}_token_id", kind))) {
      if (id >= 0 && id <= std::numeric_limits<int>::max()) tokens.push_back(static_cast<int>(id));
    }
  }
  std::ranges::sort(tokens);
  return {tokens.begin(), std::unique(tokens.begin(), tokens.end())};
}

const GgufArchitecture& FindGgufArchitecture(const ConfigReader& keys) {
  constexpr std::string_view kKey = "general.architecture";
  const std::string name = keys.String(kKey);
  if (std::ranges::none_of(keys.Numbers(name + ".expert_count"), [](double count) { return count > 0; }))
    keys.Reject(kKey, "moiety runs only models with experts, and this one is dense");
  std::vector<std::string_view> names;
  for (const GgufArchitecture& architecture : GgufArchitectures()) names.push_back(architecture.name);
  return *std::ranges::find(GgufArchitectures(), keys.Choice(kKey, names), &GgufArchitecture::name);
}

}  // namespace

ModelConfig ReadGguf(ModelFiles& files) {
  const ConfigReader keys = files.Settings();
  const GgufArchitecture& architecture = FindGgufArchitecture(keys);
  GgufTranslation file(files, keys, architecture.name);
  ModelConfig model = architecture.read(file);
  file.CheckAllTaken();
  SetGgufStorage(file, model);
  for (const auto& [name, stored] : files.ListTensors(std::identity()))
    model.storage.quantization.has_blocks |=
        files.Describe(name).value_or(ModelFiles::Description()).has_blocks;
  model.end_tokens = ReadGgufEndTokens(files, keys);
  return model;
}

GgufTranslation::GgufTranslation(ModelFiles& files, ConfigReader keys, std::string_view architecture)
    : files_(files), keys_(std::move(keys)), prefix_(std::string(architecture) + ".") {
  const int blocks = Int("block_count", {1, 512});
  layers_ = blocks - Int("nextn_predict_layers", {0, blocks - 1}, 0);
  const std::string path = files.path().string();
  if (HasTensor(layers_, "nextn.eh_proj.weight") && !AnyLayerHas("ffn_gate_inp.weight"))
    Fail<CheckpointError>("{} has only the layers for multi-token prediction: give the model's file", path);
  // Not every architecture has a key for the vocabulary's size.
  const Shape embedding = ShapeOf("token_embd.weight");
  if (embedding.size() != 2 || embedding.front() < 1 || embedding.front() > kVocabularies.max) {
    Fail<CheckpointError>(
        "{}: tensor token_embd.weight {}", path,
        embedding.empty() ? "is missing" : fmt::format("must have from 1 to {} rows", kVocabularies.max));
  }
  Set("vocab_size", static_cast<double>(embedding.front()), "vocab_size");
  Pass({"vocab_size"});
}

Shape GgufTranslation::ShapeOf(const std::string& tensor) const {
  return files_.Describe(tensor).value_or(ModelFiles::Description()).shape;
}

bool GgufTranslation::HasTensor(int layer, std::string_view tensor) const {
  return HasTensor(fmt::format("blk.{}.{}", layer, tensor));
}

bool GgufTranslation::AnyLayerHas(std::string_view tensor) const {
  for (int layer = 0; layer < layers_; ++layer) {
    if (HasTensor(layer, tensor)) return true;
  }
  return false;
}

std::vector<double> GgufTranslation::List(std::string_view key) { return keys_.Numbers(Take(key)); }

std::vector<double> GgufTranslation::ByLayer(std::string_view key) {
  std::vector<double> numbers = List(key);
  if (numbers.size() != 1 && Count(numbers) < layers_)
    Reject(key, fmt::format("it must have a value for each of the {} layers", layers_));
  numbers.resize(layers_, double{numbers.front()});
  return numbers;
}

std::optional<double> GgufTranslation::Number(std::string_view key) {
  if (!Has(key)) return std::nullopt;
  const std::vector<double> numbers = ByLayer(key);
  if (std::ranges::count(numbers, numbers.front()) != layers_)
    Reject(key, "moiety needs the same value for every layer");
  return numbers.front();
}

int GgufTranslation::Int(std::string_view key, IntRange range, std::optional<int> fallback) {
  return keys_.Int(Take(key), range, fallback);
}

std::vector<std::int64_t> GgufTranslation::LongInts(std::string_view key) {
  return keys_.LongInts(Take(key));
}

std::string_view GgufTranslation::Choice(std::string_view key, const std::vector<std::string_view>& choices,
                                         std::string_view fallback) {
  return keys_.Choice(Take(key), choices, fallback);
}

void GgufTranslation::Pass(std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) Take(key);
}

void GgufTranslation::Expect(std::string_view key, double value) {
  // The file's floats are fp32.
  if (const double found = Number(key).value_or(value); found != value && found != static_cast<float>(value))
    Reject(key, fmt::format("moiety supports only {} in this architecture", value));
}

void GgufTranslation::Copy(std::string setting, std::string_view key, std::optional<double> fallback) {
  const std::optional<double> number = Has(key) ? Number(key) : fallback;
  Set(std::move(setting), number ? Value(*number) : Value(), key);
}

void GgufTranslation::Set(std::string setting, Value value, std::string_view origin) {
  settings_.push_back({std::move(setting), std::move(value), Full(origin)});
}

void GgufTranslation::SetByLayer(std::string setting, const char* yes, const char* no,
                                 FunctionRef<bool(int)> test, std::string_view origin) {
  std::vector<std::string> kinds(layers_);
  for (int layer = 0; layer < layers_; ++layer) kinds[layer] = test(layer) ? yes : no;
  Set(std::move(setting), std::move(kinds), origin);
}

ModelConfig GgufTranslation::Read(std::string_view model_type) {
  Set("model_type", std::string(model_type));
  Set("num_hidden_layers", static_cast<double>(layers_));
  return ReadFamily(keys_.Translate(settings_));
}

void GgufTranslation::CheckAllTaken() const {
  for (const std::string& key : keys_.Keys()) {
    if (key.starts_with(prefix_) && !taken_.contains(key)) {
      Fail<CheckpointError>("{} has the key {}, which moiety does not support in this architecture",
                            files_.path().string(), Quoted(key));
    }
  }
}

}  // namespace moiety
