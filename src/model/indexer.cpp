#include "model/indexer.h"

namespace moiety {

using IndexKeys = IndexerConfig::Keys;

Indexer::Indexer(const IndexerConfig& config, int query_inputs, const LayerSite& site)
    : config_(config), rotated_cols_{0, site.rope().cols()} {
  if (config.keys == IndexKeys::kShared) return;
  WeightLoader& loader = site.loader;
  const std::string prefix = site.Prefix("self_attn.indexer.");
  const int hidden = site.model.hidden;
  const int cols = config.head_cols;
  const int query_cols = config.heads * cols;

  if (config.keys == IndexKeys::kMean) {
    const WeightSlice both = WeightSlice::All(prefix + "index_qk_proj.weight", query_cols + cols, hidden);
    const WeightSlice own_queries = WeightSlice::All(prefix + "q_proj.weight", query_cols, hidden);
    const WeightSlice own_keys = WeightSlice::All(prefix + "k_proj.weight", cols, hidden);
    const bool apart = loader.HasMatrix(own_queries.name) || loader.HasMatrix(own_keys.name);
    query_ = loader.Load(apart ? own_queries : both.Rows({0, query_cols}));
    query_norm_ = site.LoadNorm(prefix + "q_layernorm", cols);
    compressor_.emplace(Compressor::Recipe{.ratio = config.ratio,
                                           .values = apart ? own_keys : both.Rows({query_cols, cols}),
                                           .norm = site.LoadNorm(prefix + "k_layernorm", cols),
                                           .rope = site.rope()},
                        site);
    return;
  }

  query_ = loader.Load(WeightSlice::All(prefix + "wq_b.weight", query_cols, query_inputs));
  head_weights_ = loader.LoadExact(WeightSlice::All(prefix + "weights_proj.weight", config.heads, hidden));
  if (config.keys == IndexKeys::kCompressed) {
    compressor_.emplace(
        Compressor::RecipeAt(prefix + "compressor.", cols, config.ratio, /*overlaps=*/true, site), site);
    rotated_cols_.first = cols - rotated_cols_.count;
    return;
  }

  const WeightSlice key = WeightSlice::All(prefix + "wk.weight", cols, hidden);
  key_norm_ = loader.LoadNorm(prefix + "k_norm.weight", cols, 1e-6F);
  key_norm_.bias = loader.LoadVector(prefix + "k_norm.bias", cols);
  if (config.keys == IndexKeys::kGatedMean) {
    compressor_.emplace(
        Compressor::Recipe{.ratio = config.ratio,
                           .values = key,
                           .value_norm = key_norm_,
                           .logits = WeightSlice::All(prefix + "index_kpool_compress_gate", cols, hidden),
                           .logit_bias = prefix + "index_kpool_compress_ape"},
        site);
    return;
  }
  key_ = loader.Load(key);
  cache_ = site.caches.Add(CacheSpec::Pages({.key_cols = cols}));
}

Indexer::Buffers Indexer::TakeBuffers(int tokens, Arena& arena) const {
  return {arena.TakeFloats(tokens, key_.rows), arena.TakeFloats(tokens, query_.rows),
          arena.TakeFloats(tokens, head_weights_.rows)};
}

std::int64_t Indexer::ScratchBytes(int tokens) const {
  return Arena::Measure([&](Arena& arena) { TakeBuffers(tokens, arena); }) +
         (compressor_ ? compressor_->ScratchBytes(tokens) : 0);
}

// The models' own code scales the scores by positive constants, left out here as they keep the order.
Selection Indexer::Select(Device& device, const MixerBatch& batch, Tensor x, Tensor query_inputs,
                          Arena scratch, int first_segment, int first_row) const {
  const Selection selection{batch.selection, config_.top_k, config_.group()};
  if (config_.keys == IndexKeys::kShared) return selection;
  const auto timed = batch.timeline.Time(Activity::kIndexer);
  const Buffers buffers = TakeBuffers(x.rows(), scratch);
  AttentionArgs keys = batch.cache.Pages(compressor_ ? compressor_->cache() : cache_);
  if (compressor_) {
    compressor_->Store(device, batch, x, scratch);
  } else {
    device.Linear(x, key_, buffers.keys);
    device.Normalize(buffers.keys, key_norm_, buffers.keys);
    device.Rope(batch.angles, config_.rope_style, buffers.keys);
    device.StoreInCache(buffers.keys, batch.cache.Slots(cache_), keys.cache, 0);
  }

  const auto sparse = [&](Tensor tensor) { return tensor.Rows(first_row, x.rows() - first_row); };
  const Tensor queries = buffers.queries.SplitHeads(config_.heads);
  device.Linear(sparse(query_inputs), query_, sparse(buffers.queries));
  if (query_norm_) device.Normalize(sparse(queries), *query_norm_, sparse(queries));
  device.Rope(sparse(batch.angles), config_.rope_style,
              sparse(queries).Cols(rotated_cols_.first, rotated_cols_.count));
  if (head_weights_.rows > 0) device.Linear(sparse(x), head_weights_, sparse(buffers.weights));
  keys.segments = keys.segments.Slice(first_segment, keys.segments.size() - first_segment);
  device.SelectPositions({queries, buffers.weights}, keys, selection);
  return selection;
}

}  // namespace moiety
