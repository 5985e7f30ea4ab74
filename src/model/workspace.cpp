#include "model/workspace.h"

#include <algorithm>

namespace moiety {

Workspace::Workspace(const ModelConfig& config, const ModelWeights& weights, const ModelLimits& limits,
                     Arena& arena)
    : frequencies(arena.TakeTensor(DType::kF32, 1, Count(config.rope.frequencies))),
      expert_load(arena.Take<std::int32_t>(weights.share.layers.count * config.moe.router.experts)) {
  const auto take_rows = [&](int rows) { return arena.TakeTensor(DType::kF32, rows, config.hidden); };
  // Sequences share pages, so their tables together can be longer than the cache.
  const std::int64_t table_entries =
      std::int64_t{limits.max_sequences} * std::min(limits.pages, CeilDiv(config.max_positions, kPageTokens));
  for (int i = 0; i < kMaxMicroBatches; ++i) {
    // The second micro-batch exists only in a step that is split, so it needs half the room.
    const int tokens = CeilDiv(limits.max_tokens, i + 1);
    const int owned = CeilDiv(tokens, weights.share.split.parts);
    const int kept = weights.last_stage ? owned : 0;
    micro_batches[i] = {
        .tokens = arena.Take<std::int32_t>(tokens),
        .positions = arena.Take<std::int32_t>(tokens),
        .slots = arena.Take<std::int32_t>(tokens),
        .pages = arena.Take<std::int32_t>(table_entries),
        .kept_rows = arena.Take<std::int32_t>(kept),
        .segments = arena.Take<AttentionSegment>(2 * limits.max_sequences),
        .angles = arena.TakeTensor(DType::kF32, tokens, 2 * frequencies.cols()),
        .scratch = arena.Take<std::byte>(std::max(weights.AttentionScratchBytes(tokens),
                                                  MoeLayer::ScratchBytes(config.moe.router, tokens))),
        .residual = take_rows(owned),
        .delta = take_rows(owned),
        .kept_residual = take_rows(kept),
        .kept_delta = take_rows(kept)};
  }
  outputs = take_rows(weights.last_stage ? limits.max_tokens : 0);
}

}  // namespace moiety
