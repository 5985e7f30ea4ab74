#pragma once

#include "ops/device.h"

namespace moiety {

// The weights per second that the device gets through as it would an expert's: too many for any cache, and
// with a few rows each. It takes a third of a second.
double MeasureSpeed(Device& device);

}  // namespace moiety
