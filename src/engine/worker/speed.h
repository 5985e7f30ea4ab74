#pragma once

#include "ops/device.h"

namespace moiety {

// Returns the device's speed, in weights per second, on a GEMM like an expert's in decode: a few rows, and
// too many weights for any cache. The measurement takes a third of a second.
double MeasureSpeed(Device& device);

}  // namespace moiety
