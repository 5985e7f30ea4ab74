#pragma once

#include <string>

#include "checkpoint/weight_loader.h"
#include "moe/moe_config.h"
#include "moe/placement.h"

// Finding feed-forward blocks in a checkpoint. A slice of one is a run of its width.

namespace moiety {

// What the names of a layer's tensors start with.
std::string LayerPrefix(int layer);

// The naming that the checkpoint uses for this layer.
const MoeNames& ChooseNames(const MoeConfig& config, int layer, const WeightLoader& loader);

// Loads a slice of PREFIX{gate,up,down}_proj.weight.
Ffn LoadDenseFfn(WeightLoader& loader, const std::string& prefix, int hidden, int width, Split split);

Ffn LoadExpert(WeightLoader& loader, const MoeConfig& config, int hidden, const Unit& unit, int slices);

}  // namespace moiety
