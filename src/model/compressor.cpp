#include "model/compressor.h"

namespace moiety {

Compressor::Recipe Compressor::RecipeAt(const std::string& prefix, int cols, int ratio, bool overlaps,
                                        const LayerSite& site) {
  const int projected = overlaps ? 2 * cols : cols;
  return {.ratio = ratio,
          .overlaps = overlaps,
          .values = WeightSlice::All(prefix + "wkv.weight", projected, site.model.hidden),
          .logits = WeightSlice::All(prefix + "wgate.weight", projected, site.model.hidden),
          .logit_bias = prefix + "ape",
          .norm = site.LoadNorm(prefix + "norm", cols),
          .rope = site.rope(),
          .first_rotated_col = cols - site.rope().cols()};
}

Compressor::Compressor(const Recipe& recipe, const LayerSite& site)
    : values_(site.loader.Load(recipe.values)),
      value_norm_(recipe.value_norm),
      pooling_{.cols = values_.rows / (recipe.overlaps ? 2 : 1),
               .overlaps = recipe.overlaps,
               .gain = recipe.norm.gain,
               .epsilon = recipe.norm.epsilon,
               .frequencies = site.loader.StoreRows(recipe.rope.frequencies, Count(recipe.rope.frequencies)),
               .amplitude = recipe.rope.amplitude,
               .style = recipe.rope.style,
               .first_rotated_col = recipe.first_rotated_col},
      cache_(site.caches.Add(
          CacheSpec::Pages({.key_cols = pooling_.cols, .value_cols = pooling_.cols, .ratio = recipe.ratio}))),
      state_(site.caches.Add(CacheSpec::State(pooling_.state()))),
      draft_inputs_(site.model.hidden, site) {
  if (!recipe.logits) return;
  WeightLoader& loader = site.loader;
  logits_ = loader.Load(*recipe.logits);
  pooling_.bias =
      loader.StoreRows(loader.ReadFloats(recipe.logit_bias, {recipe.ratio, logits_.rows}), logits_.rows);
}

Compressor::Buffers Compressor::TakeBuffers(int tokens, Arena& arena) const {
  return {arena.TakeFloats(tokens, values_.rows), arena.TakeFloats(tokens, logits_.rows)};
}

std::int64_t Compressor::ScratchBytes(int tokens) const {
  return draft_inputs_.ScratchBytes(tokens) +
         Arena::Measure([&](Arena& arena) { TakeBuffers(tokens, arena); });
}

void Compressor::Store(Device& device, const MixerBatch& batch, Tensor x, Arena scratch) const {
  x = draft_inputs_.WithReplayed(device, batch.cache, x, scratch);
  const auto [values, logits] = TakeBuffers(x.rows(), scratch);
  device.Linear(x, values_, values);
  if (value_norm_) device.Normalize(values, *value_norm_, values);
  if (!logits.empty()) device.Linear(x, logits_, logits);
  const AttentionArgs entries = batch.cache.Pages(cache_);
  device.StorePooled(values, logits, pooling_, batch.cache.State(state_), entries.pages, entries.cache);
}

}  // namespace moiety
