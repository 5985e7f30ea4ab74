#include "model/workspace.h"

#include <algorithm>

namespace moiety {

Workspace::Workspace(const ModelConfig& config, const ModelWeights& weights, const ModelLimits& limits,
                     const CacheLayout& cache, Arena& arena)
    : expert_load(arena.Take<std::int32_t>(weights.share.layers.count * config.moe.router.experts)) {
  for (const RopeConfig& rope : config.ropes)
    frequencies.push_back(arena.TakeFloats(1, Count(rope.frequencies)));
  std::int64_t most_selected = 0;
  bool has_two_outputs = false;
  for (const LayerSpec& spec : config.specs) {
    if (spec.indexer() != nullptr)
      most_selected = std::max<std::int64_t>(most_selected, spec.indexer()->top_k);
    has_two_outputs |= spec.experts > 0 && spec.dense_width > 0;
  }
  for (int i = 0; i < kMaxMicroBatches; ++i) {
    // The second micro-batch exists only in a step that is split, so it needs half the room.
    const int tokens = CeilDiv(limits.max_tokens, i + 1);
    const int owned = CeilDiv(tokens, weights.share.split.parts);
    const int kept = weights.last_stage ? owned : 0;
    // Replayed rows count against the step's tokens, but may all be in either micro-batch.
    const int scratch_tokens = cache.has_state() ? limits.max_tokens : tokens;
    micro_batches[i] = {
        .tokens = {arena, tokens},
        .positions = {arena, tokens},
        .kept_rows = {arena, weights.mtp ? tokens : kept},
        .cache = BatchCache(cache, limits, config.max_positions, arena),
        .selection = arena.Take<std::int32_t>(tokens * most_selected),
        .scratch = arena.Take<std::byte>(std::max(weights.ScratchBytes(scratch_tokens),
                                                  MoeLayer::ScratchBytes(config.moe.router, tokens))),
        .residual = arena.TakeFloats(owned, config.residual_cols()),
        .residual_weights = arena.TakeFloats(owned, ResidualLink::WeightCols(config.residual)),
        .output = arena.TakeFloats(owned, config.hidden),
        .dense_output = arena.TakeFloats(has_two_outputs ? owned : 0, config.hidden),
        .kept_residual = arena.TakeFloats(kept, config.residual_cols()),
        .kept_output = arena.TakeFloats(kept, config.hidden)};
    for (const RopeConfig& rope : config.ropes)
      micro_batches[i].angles.push_back(arena.TakeFloats(tokens, rope.cols()));
  }
  outputs = arena.TakeFloats(weights.last_stage ? limits.max_tokens : 0, config.hidden);
  if (!weights.mtp) return;
  mtp_hidden = arena.TakeFloats(limits.max_tokens, config.mtp_cols());
  mtp_rows = {arena, limits.max_tokens};
}

}  // namespace moiety
