// Grouped-query attention. Prompt and generated positions take the same path.

#include "model/attention.h"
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
class GroupedQueryAttention final : public Attention {
 public:
  GroupedQueryAttention(const GqaConfig& config, const AttentionSite& site, WeightLoader& loader)
      : config_(config),
        window_(config.windows[site.layer]),
        own_(OwnHeads(config, site.split)),
        // A norm over all heads needs them all. Computing them on every rank is cheaper than an all-reduce.
        projected_(config.norm == QueryKeyNorm::kOverAllHeads ? OwnHeads(config, {}) : own_),
        key_scale_(site.CacheScale("k", config.kv_heads, loader)),
        value_scale_(site.CacheScale("v", config.kv_heads, loader)) {
    const std::string& prefix = site.prefix;
    const int hidden = site.model.hidden;
    const int cols = config.head_cols;
    const bool bias = config.has_input_bias;
    input_ = Projection({{prefix + "q_proj", config.heads * cols, bias, projected_.queries * cols},
                         {prefix + "k_proj", config.kv_heads * cols, bias, projected_.keys * cols},
                         {prefix + "v_proj", config.kv_heads * cols, bias, own_.keys * cols}},
                        hidden, loader);
    if (config.norm != QueryKeyNorm::kNone) {
      const auto load = [&](const char* name, int heads) {
        return loader.LoadNorm(prefix + name, config.norm == QueryKeyNorm::kPerHead ? cols : heads * cols,
                               site.model.norm_epsilon);
      };
      query_norm_ = load("q_norm.weight", config.heads);
      key_norm_ = load("k_norm.weight", config.kv_heads);
    }
    if (config.has_sinks) sinks_ = loader.LoadVector(prefix + "sinks", config.heads, own_.queries);
    output_ = Projection({{prefix + "o_proj", hidden, config.has_output_bias}}, config.heads * cols,
                         own_.queries * cols, loader);
  }

  CacheShape cache_shape() const override { return {own_.keys.count, 2 * config_.head_cols}; }

  std::int64_t ScratchBytes(int tokens) const override {
    Arena counter;
    TakeBuffers(tokens, counter);
    return counter.used();
  }

  void Forward(Device& device, const AttentionBatch& batch, Tensor cache_rows, Tensor x, Arena scratch,
               Tensor out) const override {
    const auto [projected, attended] = TakeBuffers(x.rows(), scratch);
    input_.Forward(device, x, projected);
    const int cols = config_.head_cols;
    const Tensor all_queries = projected.Cols(0, projected_.queries.count * cols);
    const Tensor all_keys = projected.Cols(all_queries.cols(), projected_.keys.count * cols);
    const Tensor values = projected.Cols(all_queries.cols() + all_keys.cols(), own_.keys.count * cols);
    Normalize(device, query_norm_, all_queries);
    Normalize(device, key_norm_, all_keys);
    if (config_.limit) device.Clamp(projected, *config_.limit);

    const auto own_heads = [&](Tensor tensor, Range present, Range own) {
      return tensor.Cols((own.first - present.first) * cols, own.count * cols).SplitHeads(own.count);
    };
    const Tensor queries = own_heads(all_queries, projected_.queries, own_.queries);
    const Tensor keys = own_heads(all_keys, projected_.keys, own_.keys);
    device.Rope(batch.angles, batch.rope_style, queries);
    device.Rope(batch.angles, batch.rope_style, keys);

    const KvCache cache{cache_rows, own_.keys.count, cols,        /*value_offset=*/cols,
                        cols,       key_scale_,      value_scale_};
    device.StoreInCache(keys, batch.slots, cache, 0);
    device.StoreInCache(values.SplitHeads(own_.keys.count), batch.slots, cache, cols);
    device.PagedAttention(queries, {batch.segments, batch.pages, cache, config_.scale, window_, sinks_},
                          attended.SplitHeads(own_.queries.count));
    output_.Forward(device, attended, out);
  }

 private:
  struct Buffers {
    Tensor projected;
    Tensor attended;
  };

  Buffers TakeBuffers(int tokens, Arena& arena) const {
    return {arena.TakeTensor(DType::kF32, tokens, input_.outputs()),
            arena.TakeTensor(DType::kF32, tokens, own_.queries.count * config_.head_cols)};
  }

  static void Normalize(Device& device, const NormWeights& norm, Tensor x) {
    if (norm.gain.empty()) return;
    const Tensor pieces = x.SplitHeads(x.cols() / norm.gain.cols());
    device.Normalize(pieces, norm, pieces);
  }

  GqaConfig config_;
  int window_;
  Heads own_;
  Heads projected_;
  float key_scale_;
  float value_scale_;
  Projection input_;
  NormWeights query_norm_;
  NormWeights key_norm_;
  Tensor sinks_;
  Projection output_;
};

}  // namespace

std::unique_ptr<Attention> LoadAttention(const GqaConfig& config, const AttentionSite& site,
                                         WeightLoader& loader) {
  return std::make_unique<GroupedQueryAttention>(config, site, loader);
}

}  // namespace moiety
