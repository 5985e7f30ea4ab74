#pragma once

#include <string_view>

namespace moiety::cpu {

enum class Isa { kPortable, kAvx2 };

std::string_view Name(Isa isa);
bool IsSupported(Isa isa);

// The one that MOIETY_ISA names, else the best that this processor has.
Isa ChooseIsa();

}  // namespace moiety::cpu
