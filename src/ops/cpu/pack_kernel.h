#pragma once

#include "ops/cpu/isa.h"
#include "ops/panel.h"

namespace moiety::cpu {

// Packs a panel. `rows` is the first row of a PanelRows. Every instruction set gives the same bytes.
using PackKernel = void (*)(const MatrixLayout& layout, const CodedRow& rows, std::byte* panel);

PackKernel GetPackKernel(Isa isa);

}  // namespace moiety::cpu
