// The emulated build's replacement for src/ops/cpu/isa.cpp: it reports AVX-512 and AMX on any processor.

#include "ops/cpu/isa.h"

namespace moiety::cpu {

bool IsSupported(Isa isa) { return isa >= Isa::kAvx512; }
Isa ChooseIsa() { return Isa::kAvx512Bf16; }

}  // namespace moiety::cpu
