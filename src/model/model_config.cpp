#include "model/model_config.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"

namespace moiety {
namespace {

// Returns the units that tensor parallelism shares out.
int Slices(const GqaConfig& gqa) { return gqa.heads; }
int Slices(const MlaConfig& mla) { return mla.heads; }
int Slices(const DeltaConfig& delta) { return delta.key_heads; }
int Slices(const CompressedConfig& compressed) { return compressed.output_groups; }

}  // namespace

void ModelConfig::AddMtpHead() {
  if (!mtp) Fail<InvalidArgumentError>("this {} model has no MTP head", type);
  if (std::exchange(has_mtp_head, true)) return;
  specs.push_back(mtp->block);
  storage.renamings.insert(storage.renamings.end(), mtp->renamings.begin(), mtp->renamings.end());
  const Storage of_head{.renamings = mtp->renamings};
  storage.quantization.AddSpellings([&](const std::string& name) { return of_head.UsualName(name); });
}

ResidualConfig ModelConfig::ResidualOf(int layer) const {
  return IsMtpBlock(layer) && !mtp_takes_streams() ? ResidualConfig() : residual;
}

std::vector<int> ModelConfig::experts_per_layer() const {
  std::vector<int> experts(specs.size());
  std::ranges::transform(specs, experts.begin(), &LayerSpec::experts);
  return experts;
}

bool ModelConfig::has_prompt_form() const {
  return std::ranges::any_of(specs,
                             [](const LayerSpec& spec) { return holds_alternative<MlaConfig>(spec.mixer); });
}

int ModelConfig::prompt_form_limit() const {
  int limit = max_positions;
  for (const LayerSpec& spec : specs) {
    const auto* mla = std::get_if<MlaConfig>(&spec.mixer);
    if (mla != nullptr && mla->indexer) limit = std::min(limit, mla->indexer->top_k * mla->indexer->group());
  }
  return limit;
}

int ModelConfig::lookback() const {
  int tokens = 0;
  for (const LayerSpec& spec : specs) tokens = std::max(tokens, spec.ngrams ? spec.ngrams->longest - 1 : 0);
  return tokens;
}

int ModelConfig::most_slices() const {
  int most = std::numeric_limits<int>::max();
  for (const LayerSpec& spec : specs)
    most = std::min(most, std::visit([](const auto& kind) { return Slices(kind); }, spec.mixer));
  return most;
}

bool ModelConfig::CanBeginStage(int layer) const {
  if (IsMtpBlock(layer)) return false;
  const auto next = std::find_if(specs.begin() + layer, specs.end(),
                                 [](const LayerSpec& spec) { return spec.indexer() != nullptr; });
  return next == specs.end() || next->indexer()->keys != IndexerConfig::Keys::kShared;
}

}  // namespace moiety
