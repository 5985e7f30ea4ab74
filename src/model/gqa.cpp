// Grouped-query attention. Prompt and generated positions take the same path.

#include "model/attention.h"
#include "model/projection.h"

namespace moiety {
namespace {

class GroupedQueryAttention final : public Attention {
 public:
  GroupedQueryAttention(const GqaConfig& config, int hidden, const std::string& prefix, WeightLoader& loader)
      : config_(config),
        query_cols_(config.heads * config.head_cols),
        kv_cols_(config.kv_heads * config.head_cols),
        input_({{prefix + "q_proj", query_cols_, config.has_bias},
                {prefix + "k_proj", kv_cols_, config.has_bias},
                {prefix + "v_proj", kv_cols_, config.has_bias}},
               hidden, loader),
        output_({{prefix + "o_proj", hidden, config.has_bias}}, query_cols_, loader) {}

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

  GqaConfig config_;
  int query_cols_;
  int kv_cols_;
  Projection input_;
  Projection output_;
};

}  // namespace

std::unique_ptr<Attention> LoadAttention(const GqaConfig& config, int hidden, const std::string& prefix,
                                         WeightLoader& loader) {
  return std::make_unique<GroupedQueryAttention>(config, hidden, prefix, loader);
}

}  // namespace moiety
