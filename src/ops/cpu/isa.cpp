#include "ops/cpu/isa.h"

#include <fmt/ranges.h>
#include <hwy/targets.h>
#include <sys/auxv.h>

#include <cstdlib>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "ops/cpu/amx.h"

#if HWY_ARCH_X86
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace moiety::cpu {

#if HWY_ARCH_X86
namespace {

bool HasAmx() {
  constexpr unsigned kTileAndInt8 = 3U << 24;
  std::array<unsigned, 4> words{};
  __get_cpuid_count(7, 0, words.data(), &words[1], &words[2], &words[3]);
  return IsSupported(Isa::kAvx512Bf16) && (words[3] & kTileAndInt8) == kTileAndInt8;
}

// Linux lets a process use the tiles only once it has asked.
bool EnableAmx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  if (!HasAmx() || syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return false;
  if (AmxMatchesVnni()) return true;
  LogWarning("AMX is not used, since its test product differs from that of AVX-512");
  return false;
}

}  // namespace
#endif

bool IsSupported(Isa isa) {
#if HWY_ARCH_X86
  const std::int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
  const bool avx512 = (targets & HWY_AVX3) != 0 && __builtin_cpu_supports("avx512vnni");
  if (isa == Isa::kAmx) {
    static const bool enabled = EnableAmx();
    return enabled;
  }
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
  // Only the set that is named is tried, so that naming another keeps AMX untouched.
  for (const Isa isa : kIsas) {
    if ((forced.empty() || Name(isa) == forced) && IsSupported(isa)) return isa;
  }
  std::vector<std::string_view> supported;
  for (const Isa isa : kIsas) {
    if (IsSupported(isa)) supported.push_back(Name(isa));
  }
  Fail<InvalidArgumentError>("MOIETY_ISA is {}, but this processor can run only {}", Quoted(forced),
                             fmt::join(supported, ", "));
}

}  // namespace moiety::cpu
