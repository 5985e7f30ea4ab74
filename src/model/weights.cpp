#include "model/weights.h"

#include <algorithm>

#include "base/error.h"
#include "moe/ffn_weights.h"

namespace moiety {
namespace {

WeightSlice EmbeddingOf(const ModelConfig& config) {
  return WeightSlice::All("model.embed_tokens.weight", config.vocab_size, config.hidden);
}

WeightSlice HeadOf(const ModelConfig& config) {
  return WeightSlice::All("lm_head.weight", config.vocab_size, config.hidden);
}

std::vector<float> LoadFrequencies(const RopeConfig& rope, WeightLoader& loader) {
  std::vector<float> frequencies = rope.frequencies;
  if (rope.divisors.empty()) return frequencies;
  const std::vector<float> divisors = loader.ReadFloats(rope.divisors, {Count(frequencies)});
  for (int i = 0; i < Count(frequencies); ++i) {
    if (!(divisors[i] > 0))
      Fail<CheckpointError>("tensor {} holds {}, which is not positive", rope.divisors, divisors[i]);
    frequencies[i] /= divisors[i];
  }
  return frequencies;
}

}  // namespace

bool HasOwnHead(const ModelConfig& config, Checkpoint& checkpoint) {
  const WeightLoader loader(checkpoint, {});
  const WeightSlice embedding = EmbeddingOf(config);
  const WeightSlice head = HeadOf(config);
  return loader.HasMatrix(embedding.name) && loader.HasMatrix(head.name) &&
         !HaveEqualValues(StoredMatrix::Find(checkpoint, embedding), StoredMatrix::Find(checkpoint, head));
}

DecoderLayer::DecoderLayer(const LayerSite& site) {
  const auto& [config, layer, split, loader, caches] = site;
  const LayerSpec& spec = config.specs[layer];
  if (spec.ngrams) ngrams.emplace(*spec.ngrams, site);
  mixer_link = ResidualLink::Load(config, layer, Sublayer::kMixer, loader);
  mixer = std::visit([&](const auto& kind) { return LoadMixer(kind, site); }, spec.mixer);
  ffn_link = ResidualLink::Load(config, layer, Sublayer::kFfn, loader);
  if (spec.experts > 0) moe.emplace(config.moe, layer, split, loader);
  if (spec.dense_width > 0)
    dense = LoadDenseFfn(loader, config.moe, layer, FfnNames::Projections("mlp."), spec.dense_width, split);
  if (!moe || !dense) return;
  dense_norm = site.LoadNorm(site.Prefix("post_feedforward_layernorm_1"), config.hidden);
  moe_norm = site.LoadNorm(site.Prefix("post_feedforward_layernorm_2"), config.hidden);
}

ModelWeights::ModelWeights(const ModelConfig& config, const ModelShare& own, WeightLoader& loader)
    : share(own),
      first_stage(own.layers.first == 0),
      last_stage(own.layers.end() == config.layers()),
      vocabulary(own.split.Of(config.vocab_size)) {
  const WeightSlice embedding_rows = EmbeddingOf(config).Rows(vocabulary);
  const WeightSlice head_rows = HeadOf(config).Rows(vocabulary);
  if (last_stage && config.has_mtp_head)
    mtp.emplace(LayerSite{config, config.decoder_layers(), own.split, loader, caches}, vocabulary);
  if (config.tied_embeddings) {
    // A checkpoint may keep either one of two tied tensors.
    const bool only_head = !loader.HasMatrix(embedding_rows.name) && loader.HasMatrix(head_rows.name);
    if (first_stage || last_stage)
      embedding = head = loader.LoadTable(only_head ? head_rows : embedding_rows, /*quantized=*/true);
  } else {
    // A step reads one row per token, so quantising the table would gain no speed.
    if (first_stage || (mtp && !mtp->embedding()))
      embedding = loader.LoadTable(embedding_rows, /*quantized=*/false);
    if (last_stage) head = loader.Load(head_rows);
  }
  for (const RopeConfig& rope : config.ropes) frequencies.push_back(LoadFrequencies(rope, loader));
  for (int layer = own.layers.first; layer < own.layers.end(); ++layer) {
    layers.emplace_back(LayerSite{config, layer, own.split, loader, caches});
  }
  if (last_stage) head_link = ResidualLink::Load(config, 0, Sublayer::kHead, loader);
}

std::int64_t ModelWeights::ScratchBytes(int tokens) const {
  const int owned = CeilDiv(tokens, share.split.parts);
  std::int64_t bytes =
      std::max(head_link ? head_link->ScratchBytes(owned) : 0, mtp ? mtp->ScratchBytes(owned) : 0);
  for (const DecoderLayer& layer : layers) {
    bytes = std::max({bytes, layer.ngrams ? layer.ngrams->ScratchBytes(tokens) : 0,
                      layer.mixer->ScratchBytes(tokens), layer.mixer_link->ScratchBytes(owned),
                      layer.ffn_link->ScratchBytes(owned)});
  }
  return bytes;
}

}  // namespace moiety
