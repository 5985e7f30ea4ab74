#pragma once

#include <cstdint>

#include "checkpoint/checkpoint.h"

namespace moiety {

// Generates dummy weights: the tensor's dummy_constant if it has one, else noise scaled to keep the
// activations' magnitude. A value depends on the tensor's name and its index alone, so every parallel layout
// computes the same model.
void FillDummyValues(const StoredTensor& tensor, std::int64_t first, std::int64_t count, void* target);

}  // namespace moiety
