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
  kAmx,         // The same, with AMX for integer weights.
};

// All instruction sets, the best first.
inline constexpr std::array kIsas = {Isa::kAmx,  Isa::kAvx512Bf16, Isa::kAvx512,
                                     Isa::kAvx2, Isa::kNeon,       Isa::kPortable};

constexpr std::string_view Name(Isa isa) {
  constexpr std::array kNames = {"portable", "neon", "avx2", "avx512", "avx512bf16", "amx"};
  return kNames[static_cast<int>(isa)];
}

// Returns whether the instruction sets with these names give the same bits.
constexpr bool GiveSameBits(std::string_view first, std::string_view second) {
  const auto plain = [](std::string_view name) {
    return name == Name(Isa::kAmx) ? Name(Isa::kAvx512Bf16) : name;
  };
  return plain(first) == plain(second);
}

bool IsSupported(Isa isa);

// Returns the instruction set that MOIETY_ISA names, else the best that this processor has. Throws if the
// processor cannot run the one named.
Isa ChooseIsa();

}  // namespace moiety::cpu
