// Grouped-query attention. Prompt and generated positions take the same path.

#include "model/attention.h"
#include "model/projection.h"

namespace moiety {
namespace {

struct Heads {
  Range queries;
  Range keys;
};

// Whole groups while there are enough. Otherwise a group's queries are shared out, and its keys repeated.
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

class GroupedQueryAttention final : public Attention {
 public:
  GroupedQueryAttention(const GqaConfig& whole, int hidden, const std::string& prefix, Heads own,
                        WeightLoader& loader)
      : config_(whole),
        query_cols_(own.queries.count * whole.head_cols),
        kv_cols_(own.keys.count * whole.head_cols) {
    config_.heads = own.queries.count;
    config_.kv_heads = own.keys.count;
    const int cols = whole.head_cols;
    input_ = Projection({{prefix + "q_proj", whole.heads * cols, whole.has_bias, own.queries * cols},
                         {prefix + "k_proj", whole.kv_heads * cols, whole.has_bias, own.keys * cols},
                         {prefix + "v_proj", whole.kv_heads * cols, whole.has_bias, own.keys * cols}},
                        hidden, loader);
    output_ = Projection({{prefix + "o_proj", hidden, whole.has_bias}}, whole.heads * cols,
                         own.queries * cols, loader);
  }

  CacheShape cache_shape() const override { return {config_.kv_heads, 2 * config_.head_cols}; }

  std::int64_t ScratchBytes(int tokens) const override {
    Arena counter;
    TakeBuffers(tokens, counter);
    return counter.used();
  }

  void Forward(Device& device, const AttentionBatch& batch, Tensor cache_rows, Tensor x, Arena scratch,
               Tensor out) const override {
    const auto [projected, attended] = TakeBuffers(x.rows(), scratch);
    input_.Forward(device, x, projected);
    const Tensor queries = projected.Cols(0, query_cols_).SplitHeads(config_.heads);
    const Tensor keys = projected.Cols(query_cols_, kv_cols_).SplitHeads(config_.kv_heads);
    const Tensor values = projected.Cols(query_cols_ + kv_cols_, kv_cols_).SplitHeads(config_.kv_heads);
    device.Rope(batch.angles, batch.rope_style, queries);
    device.Rope(batch.angles, batch.rope_style, keys);

    const int cols = config_.head_cols;
    const KvCache cache{cache_rows, config_.kv_heads, cols, /*value_offset=*/cols, cols};
    device.StoreInCache(keys, batch.slots, cache, 0);
    device.StoreInCache(values, batch.slots, cache, cols);
    device.PagedAttention(queries, {batch.segments, batch.pages, cache, config_.scale, config_.window},
                          attended.SplitHeads(config_.heads));
    output_.Forward(device, attended, out);
  }

 private:
  struct Buffers {
    Tensor projected;
    Tensor attended;
  };

  Buffers TakeBuffers(int tokens, Arena& arena) const {
    return {arena.TakeTensor(DType::kF32, tokens, input_.outputs()),
            arena.TakeTensor(DType::kF32, tokens, query_cols_)};
  }

  GqaConfig config_;  // With this rank's head counts.
  int query_cols_;
  int kv_cols_;
  Projection input_;
  Projection output_;
};

}  // namespace

std::unique_ptr<Attention> LoadAttention(const GqaConfig& config, int hidden, const std::string& prefix,
                                         Split split, WeightLoader& loader) {
  return std::make_unique<GroupedQueryAttention>(config, hidden, prefix, OwnHeads(config, split), loader);
}

}  // namespace moiety
