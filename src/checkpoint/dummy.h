#pragma once

#include <cstdint>

#include "checkpoint/checkpoint.h"

namespace moiety {

// Values for a tensor that is in no file: its constant, else noise that keeps activations near their
// size. They depend on the tensor's name and the index alone, so every layout computes the same model.
void FillDummyValues(const StoredTensor& tensor, std::int64_t first, std::int64_t count, void* target);

}  // namespace moiety
