#pragma once

#include <array>
#include <string_view>

// The instruction sets that the CPU kernels are compiled for, and the choice of one at run time.

namespace moiety::cpu {

enum class Isa {
  kPortable,
  kNeon,  // With the dot product instructions.
  kAvx2,
  kAvx512,      // With VNNI.
  kAvx512Bf16,  // With VNNI, BF16 and VBMI.
};

// All instruction sets, the best first.
inline constexpr std::array kIsas = {Isa::kAvx512Bf16, Isa::kAvx512, Isa::kAvx2, Isa::kNeon, Isa::kPortable};

constexpr std::string_view Name(Isa isa) {
  constexpr std::array kNames = {"portable", "neon", "avx2", "avx512", "avx512bf16"};
  return kNames[static_cast<int>(isa)];
}

bool IsSupported(Isa isa);

// Returns the instruction set that MOIETY_ISA names, else the best that this processor has. Throws if the
// processor cannot run the one named.
Isa ChooseIsa();

}  // namespace moiety::cpu
