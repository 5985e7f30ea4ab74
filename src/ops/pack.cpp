// Packing and quantising weights while they load: the layouts, and the calls into the CPU kernels.

#include "ops/cpu/kernels.h"
#include "ops/cpu/pack_kernel.h"
#include "ops/panel.h"

namespace moiety {

void PanelRows::Pack(std::byte* panel) {
  static const cpu::PackKernel pack = cpu::GetPackKernel(cpu::ChooseIsa());
  pack(layout_, (*this)[0], panel);
}

MatrixLayout QuantizedLayout(Encoding encoding, InputRounding rounding) {
  if (encoding == Encoding::kFp8)
    return {.encoding = encoding, .group_cols = kMaxGroupCols, .scale_type = DType::kBF16};
  const bool fine = rounding != InputRounding::kFast;
  return {.encoding = encoding,
          .group_cols = fine ? kMinGroupCols : kRotatedCols,
          .scale_type = DType::kBF16,
          .rotated = true};
}

void QuantizePanel(Encoding from, const std::byte* floats, const MatrixLayout& layout, std::byte* panel) {
  static const cpu::QuantizeKernels kernels = cpu::GetQuantizeKernels(cpu::ChooseIsa());
  kernels.quantize(from, floats, layout, panel);
}

}  // namespace moiety
