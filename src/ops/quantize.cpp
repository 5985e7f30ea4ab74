// The layouts of weights that are rounded while they load.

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

void PanelRows::Quantize(int row, const float* values) {
  static const cpu::QuantizeKernels kernels = cpu::GetQuantizeKernels(cpu::ChooseIsa());
  kernels.quantize(values, layout_, codes(row), scales(row));
}

}  // namespace moiety
