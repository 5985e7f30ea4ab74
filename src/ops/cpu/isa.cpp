#include "ops/cpu/isa.h"

#include <hwy/targets.h>

#include <cstdlib>

#include "base/error.h"

namespace moiety::cpu {

std::string_view Name(Isa isa) { return isa == Isa::kAvx2 ? "avx2" : "portable"; }

bool IsSupported(Isa isa) {
  return isa == Isa::kPortable || (hwy::SupportedTargets() & HWY_TARGETS & HWY_AVX2) != 0;
}

Isa ChooseIsa() {
  const char* forced = std::getenv("MOIETY_ISA");
  const bool any = forced == nullptr || *forced == '\0';
  for (const Isa isa : {Isa::kAvx2, Isa::kPortable}) {
    if (IsSupported(isa) && (any || Name(isa) == forced)) return isa;
  }
  Fail<InvalidArgumentError>("MOIETY_ISA is {}, but this processor can run only {}",
                             Quoted(any ? "" : forced),
                             IsSupported(Isa::kAvx2) ? "avx2 and portable" : "portable");
}

}  // namespace moiety::cpu
