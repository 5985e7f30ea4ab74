#pragma once

#include <string>

#include "checkpoint/weight_loader.h"
#include "moe/moe_config.h"
#include "moe/placement.h"

// Loading feed-forward blocks from a checkpoint. A slice of a block is a range of its intermediate width.

namespace moiety {

// Returns the naming that the checkpoint uses for this layer.
const MoeNames& ChooseNames(const MoeConfig& config, int layer, const WeightLoader& loader);

// Returns `site`, with a bias if the checkpoint has one or must have one.
WeightSlice WithAnyBias(const WeightSlice& site, const MoeConfig& config, const WeightLoader& loader);

// Loads a slice of a dense FFN, or of the shared experts.
Ffn LoadDenseFfn(WeightLoader& loader, const MoeConfig& config, int layer, const FfnNames& names, int width,
                 Split split);

Ffn LoadExpert(WeightLoader& loader, const MoeConfig& config, const ExpertShard& shard, int slices);

}  // namespace moiety
