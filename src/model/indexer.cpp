#include "model/indexer.h"

namespace moiety {

Indexer::Indexer(const IndexerConfig& config, int hidden, int query_latent_cols, const std::string& prefix,
                 WeightLoader& loader)
    : config_(config),
      key_({{prefix + "wk", config.head_cols}}, hidden, loader),
      key_norm_(loader.LoadNorm(prefix + "k_norm.weight", config.head_cols, 1e-6F)),
      query_({{prefix + "wq_b", config.heads * config.head_cols}}, query_latent_cols, loader),
      head_weights_(
          loader.LoadExact(WeightSlice::All(prefix + "weights_proj.weight", config.heads, hidden))) {
  key_norm_.bias = loader.LoadVector(prefix + "k_norm.bias", config.head_cols);
}

Indexer::Buffers Indexer::TakeBuffers(int tokens, Arena& arena) const {
  const auto take = [&](int cols) { return arena.TakeTensor(DType::kF32, tokens, cols); };
  return {take(config_.head_cols),
          take(query_.outputs()),
          take(config_.heads),
          {arena.Take<std::int32_t>(std::int64_t{tokens} * config_.top_k), config_.top_k}};
}

std::int64_t Indexer::ScratchBytes(int tokens) const {
  Arena counter;
  TakeBuffers(tokens, counter);
  return counter.used();
}

// The model's own code scales the scores by positive constants, left out here as they keep the order.
Selection Indexer::Select(Device& device, const AttentionBatch& batch, const AttentionArgs& args,
                          int first_row, Tensor x, Tensor query_latents, Arena scratch) const {
  const Buffers buffers = TakeBuffers(x.rows(), scratch);
  key_.Forward(device, x, buffers.keys);
  device.Normalize(buffers.keys, key_norm_, buffers.keys);
  device.Rope(batch.angles, RopeStyle::kHalves, buffers.keys);
  device.StoreInCache(buffers.keys, batch.slots, args.cache, args.cache.key_cols);

  const auto sparse = [&](Tensor tensor) { return tensor.Rows(first_row, x.rows() - first_row); };
  const Tensor queries = buffers.queries.SplitHeads(config_.heads);
  query_.Forward(device, sparse(query_latents), sparse(buffers.queries));
  device.Rope(sparse(batch.angles), RopeStyle::kHalves, sparse(queries));
  device.Linear(sparse(x), head_weights_, sparse(buffers.weights));
  device.SelectPositions({queries, buffers.weights, args.cache.key_cols}, args, buffers.selection);
  return buffers.selection;
}

}  // namespace moiety
