// Quantisation of weights while they load: the layouts, and the call into the CPU kernel.

#include "ops/cpu/kernels.h"
#include "ops/panel.h"

namespace moiety {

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
