#pragma once

#include <array>
#include <string_view>

namespace moiety::cpu {

enum class Isa {
  kPortable,
  kNeon,  // With the dot product instructions.
  kAvx2,
  kAvx512,      // With VNNI.
  kAvx512Bf16,  // Also with BF16 and VBMI.
};

// The best first.
inline constexpr std::array kIsas = {Isa::kAvx512Bf16, Isa::kAvx512, Isa::kAvx2, Isa::kNeon, Isa::kPortable};

constexpr std::string_view Name(Isa isa) {
  constexpr std::array kNames = {"portable", "neon", "avx2", "avx512", "avx512bf16"};
  return kNames[static_cast<int>(isa)];
}

bool IsSupported(Isa isa);

// The one that MOIETY_ISA names, else the best that this processor has.
Isa ChooseIsa();

}  // namespace moiety::cpu
