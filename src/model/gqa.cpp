// Grouped-query attention. Prompt and generated positions take the same path.

#include "model/indexer.h"
#include "model/projection.h"

namespace moiety {
namespace {

// A range of query heads, and the KV heads that they read.
struct Heads {
  Range queries;
  Range keys;
};

// Returns a tensor slice's heads. Slices take whole KV groups while there are enough. Otherwise a group's
// query heads are shared out, and its KV head is replicated.
Heads OwnHeads(const GqaConfig& config, Split split) {
  const int group = config.heads / config.kv_heads;
  if (split.parts <= config.kv_heads) return {split.Of(config.kv_heads) * group, split.Of(config.kv_heads)};
  for (int key = 0;; ++key) {
    const Range ranks = Split{key, config.kv_heads}.Of(split.parts);
    if (split.part >= ranks.end()) continue;
    const Range queries = Split{split.part - ranks.first, ranks.count}.Of(group);
    return {{key * group + queries.first, queries.count}, {key, 1}};
  }
}

// One tensor-parallel slice of a grouped-query attention block.
class GroupedQueryAttention final : public Mixer {
 public:
  GroupedQueryAttention(const GqaConfig& config, const LayerSite& site)
      : config_(config),
        own_(OwnHeads(config, site.split)),
        // A norm over all heads needs them all. Computing them on every rank is cheaper than an all-reduce.
        projected_(config.norm == QueryKeyNorm::kOverAllHeads ? OwnHeads(config, {}) : own_) {
    WeightLoader& loader = site.loader;
    const std::string prefix = site.Prefix();
    const int hidden = site.model.hidden;
    const int cols = config.head_cols;
    const bool bias = config.has_input_bias;
    std::vector<Projection::Part> parts = {
        {prefix + "q_proj", config.heads * query_stride(), bias, projected_.queries * query_stride()},
        {prefix + "k_proj", config.kv_heads * cols, bias, projected_.keys * cols}};
    if (!config.values_are_keys)
      parts.push_back({prefix + "v_proj", config.kv_heads * cols, bias, own_.keys * cols});
    input_ = Projection(parts, hidden, loader);
    if (config.norm != QueryKeyNorm::kNone) {
      const bool per_head = config.norm == QueryKeyNorm::kPerHead;
      query_norm_ = site.LoadNorm(prefix + "q_norm", per_head ? cols : config.heads * cols);
      key_norm_ = site.LoadNorm(prefix + "k_norm", per_head ? cols : config.kv_heads * cols);
    }
    if (config.normalizes_values) value_norm_ = loader.PlainNorm(cols, site.model.norm_epsilon);
    if (config.has_sinks) sinks_ = loader.LoadVector(prefix + "sinks", config.heads, own_.queries);
    output_ = Projection({{prefix + "o_proj", hidden, config.has_output_bias}}, config.heads * cols,
                         own_.queries * cols, loader);
    cache_ = site.caches.Add(CacheSpec::Pages({.heads = own_.keys.count,
                                               .key_cols = cols,
                                               .value_offset = cols,
                                               .value_cols = cols,
                                               .key_scale = site.CacheScale("k", config.kv_heads),
                                               .value_scale = site.CacheScale("v", config.kv_heads)},
                                              config.window));
    if (config.indexer) indexer_.emplace(*config.indexer, hidden, site);
  }

  std::int64_t ScratchBytes(int tokens) const override {
    return Arena::Measure([&](Arena& arena) { TakeBuffers(tokens, arena); }) +
           (indexer_ ? indexer_->ScratchBytes(tokens) : 0);
  }

  void Forward(Device& device, const MixerBatch& batch, Tensor x, Arena scratch, Tensor out) const override {
    const auto [projected, attended] = TakeBuffers(x.rows(), scratch);
    input_.Forward(device, x, projected);
    const int cols = config_.head_cols;
    const Tensor all_queries = projected.Cols(0, projected_.queries.count * query_stride());
    const Tensor all_keys = projected.Cols(all_queries.cols(), projected_.keys.count * cols);
    const auto own_heads = [](Tensor tensor, Range present, Range own) {
      const int stride = tensor.cols() / present.count;
      return tensor.Cols((own.first - present.first) * stride, own.count * stride).SplitHeads(own.count);
    };
    const Tensor gated_queries = own_heads(all_queries, projected_.queries, own_.queries);
    const Tensor queries = gated_queries.Cols(0, cols);
    const Tensor keys = own_heads(all_keys, projected_.keys, own_.keys);
    const Tensor values = projected.Cols(all_queries.cols() + all_keys.cols(), own_.keys.count * cols)
                              .SplitHeads(own_.keys.count);

    if (config_.values_are_keys) device.Copy(keys, values);
    if (config_.normalizes_values) device.Normalize(values, value_norm_, values);
    if (config_.norm != QueryKeyNorm::kNone) {
      const bool per_head = config_.norm == QueryKeyNorm::kPerHead;
      device.Normalize(per_head ? queries : all_queries, query_norm_, per_head ? queries : all_queries);
      device.Normalize(per_head ? keys : all_keys, key_norm_, per_head ? keys : all_keys);
    }
    if (config_.limit) device.Clamp(projected, *config_.limit);
    device.Rope(batch.angles, batch.rope_style, queries);
    device.Rope(batch.angles, batch.rope_style, keys);

    AttentionArgs args = batch.cache.Pages(cache_);
    args.scale = config_.scale;
    args.sinks = sinks_;
    device.StoreInCache(keys, batch.cache.Slots(cache_), args.cache, 0);
    device.StoreInCache(values, batch.cache.Slots(cache_), args.cache, cols);
    if (indexer_) args.selection = indexer_->Select(device, batch, x, x, scratch);
    const Tensor heads = attended.SplitHeads(own_.queries.count);
    device.PagedAttention(queries, args, heads);
    if (config_.has_output_gate)
      device.Gate({Pointwise::Function::kSigmoid}, gated_queries.Cols(cols, cols), heads);
    output_.Forward(device, attended, out);
  }

 private:
  struct Buffers {
    Tensor projected;  // Queries with any gates, keys, and values.
    Tensor attended;
  };

  // Returns the columns from one head's query to the next one's.
  int query_stride() const { return config_.head_cols * (config_.has_output_gate ? 2 : 1); }

  Buffers TakeBuffers(int tokens, Arena& arena) const {
    const int copied_cols = config_.values_are_keys ? own_.keys.count * config_.head_cols : 0;
    return {arena.TakeFloats(tokens, input_.outputs() + copied_cols),
            arena.TakeFloats(tokens, own_.queries.count * config_.head_cols)};
  }

  GqaConfig config_;
  Heads own_;
  Heads projected_;
  Projection input_;
  NormWeights query_norm_;
  NormWeights key_norm_;
  NormWeights value_norm_;
  Tensor sinks_;
  Projection output_;
  CacheId cache_ = 0;
  std::optional<Indexer> indexer_;
};

}  // namespace

std::unique_ptr<Mixer> LoadMixer(const GqaConfig& config, const LayerSite& site) {
  return std::make_unique<GroupedQueryAttention>(config, site);
}

}  // namespace moiety
