#pragma once

#include <optional>

#include "ops/device.h"

namespace moiety {

// Returns the device's speed, in weights per second, on a GEMM like an expert's in decode: a few rows, and
// too many weights for any cache. The measurement takes a third of a second.
double MeasureSpeed(Device& device);

// Returns the bytes a second at which that many threads of this host, or all, read weights for one token.
// Times one NUMA node, and takes the others to be like it.
double MeasureHostBandwidth(std::optional<int> threads);

}  // namespace moiety
