#include "ep/library/rows.h"

#include <array>

namespace moiety::ep {

DType TypeOf(Element element) {
  constexpr std::array kTypes = {DType::kBF16, DType::kF16, DType::kF32, DType::kF8E4M3};
  RequireRange("the element type", static_cast<int>(element), 0, kTypes.size() - 1);
  return kTypes[static_cast<int>(element)];
}

const cpu::WireKernels& Kernels() {
  static const cpu::WireKernels kernels = cpu::GetWireKernels(cpu::ChooseIsa());
  return kernels;
}

void RequireRange(std::string_view name, std::int64_t value, std::int64_t min, std::int64_t max) {
  if (value < min || value > max)
    Fail<InvalidArgumentError>("{} is {}, but it must be from {} to {}", name, value, min, max);
}

void RequireSize(std::string_view name, std::size_t size, std::int64_t expected) {
  if (static_cast<std::int64_t>(size) != expected) {
    Fail<InvalidArgumentError>("{} has size {}, but it must have {}", name, size, expected);
  }
}

void RequireRoom(std::string_view name, std::size_t size, std::int64_t needed) {
  if (static_cast<std::int64_t>(size) < needed) {
    Fail<InvalidArgumentError>("{} has size {}, but it must have at least {}", name, size, needed);
  }
}

void RequireSummable(Element element) {
  if (TypeOf(element) == DType::kF8E4M3)
    Fail<InvalidArgumentError>("these rows must be BF16, F16 or F32, not FP8");
}

void RequireExpertIds(std::span<const std::int64_t> ids, int top_k, int experts) {
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < -1 || ids[i] >= experts) {
      Fail<InvalidArgumentError>("token {} has expert id {}, but there are {} experts", i / top_k, ids[i],
                                 experts);
    }
  }
}

}  // namespace moiety::ep
