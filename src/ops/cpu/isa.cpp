#include "ops/cpu/isa.h"

#include <fmt/ranges.h>
#include <hwy/targets.h>
#include <sys/auxv.h>

#include <cstdlib>
#include <vector>

#include "base/error.h"

namespace moiety::cpu {

bool IsSupported(Isa isa) {
#if HWY_ARCH_X86
  const std::int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
  const bool avx512 = (targets & HWY_AVX3) != 0 && __builtin_cpu_supports("avx512vnni");
  if (isa == Isa::kAvx2) return (targets & HWY_AVX2) != 0;
  if (isa == Isa::kAvx512) return avx512;
  if (isa == Isa::kAvx512Bf16) {
    return avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
  }
#elif HWY_ARCH_ARM_A64
  if (isa == Isa::kNeon) return (HWY_TARGETS & HWY_NEON) != 0 && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return isa == Isa::kPortable;
}

Isa ChooseIsa() {
  const char* variable = std::getenv("MOIETY_ISA");
  const std::string_view forced = variable == nullptr ? "" : variable;
  std::vector<std::string_view> supported;
  for (const Isa isa : kIsas) {
    if (!IsSupported(isa)) continue;
    if (forced.empty() || Name(isa) == forced) return isa;
    supported.push_back(Name(isa));
  }
  Fail<InvalidArgumentError>("MOIETY_ISA is {}, but this processor can run only {}", Quoted(forced),
                             fmt::join(supported, ", "));
}

}  // namespace moiety::cpu
