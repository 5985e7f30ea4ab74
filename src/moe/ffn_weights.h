#pragma once

#include <string>

#include "checkpoint/weight_loader.h"
#include "moe/moe_config.h"
#include "moe/placement.h"

// Finding feed-forward blocks in a checkpoint. A slice of one is a run of its width.

namespace moiety {

// The naming that the checkpoint uses for this layer.
const MoeNames& ChooseNames(const MoeConfig& config, int layer, const WeightLoader& loader);

// `site`, with a bias if the checkpoint has one or must have one.
WeightSlice WithAnyBias(const WeightSlice& site, const MoeConfig& config, const WeightLoader& loader);

// A dense block, or the shared experts.
Ffn LoadDenseFfn(WeightLoader& loader, const MoeConfig& config, int layer, const FfnNames& names, int width,
                 Split split);

Ffn LoadExpert(WeightLoader& loader, const MoeConfig& config, const ExpertShard& shard, int slices);

}  // namespace moiety
