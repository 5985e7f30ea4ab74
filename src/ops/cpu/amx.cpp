#include "ops/cpu/amx.h"

#include <algorithm>
#include <vector>

#include "base/mix.h"
#include "ops/cpu/kernels.h"
#include "ops/panel.h"

namespace moiety::cpu {

bool AmxMatchesVnni() {
  constexpr int kCols = 256;
  std::uint64_t random = 0;
  std::vector<float> values((kStripOutputs + kAmxRows) * kCols);
  for (float& value : values) value = static_cast<float>(static_cast<std::int16_t>(random = Mix(random + 1)));

  // Codes of 8 bits go to a tile from where they lie, and narrower ones by way of a buffer.
  return std::ranges::all_of(std::array{Encoding::kInt8, Encoding::kInt4}, [&](Encoding encoding) {
    const MatrixLayout layout = QuantizedLayout(encoding).Sized(kStripOutputs, kCols);
    std::vector<std::byte> packed(layout.bytes());
    for (int panel = 0; panel < layout.panels(); ++panel) {
      const auto* floats = reinterpret_cast<const std::byte*>(&values[panel * kPanelRows * kCols]);
      GetQuantizeKernels(Isa::kAvx512)
          .quantize(Encoding::kF32, floats, layout, &packed[panel * layout.panel_bytes()]);
    }
    const Matrix weights{layout, {packed.data(), layout.bytes()}};
    const auto multiply = [&](Isa isa) {
      const Product product = GetIntegerGemmKernels(isa).choose(weights, InputRounding::kFast, isa);
      std::vector<std::byte> staged(kAmxRows * product.form.row_bytes());
      const StagedRows x{staged.data(), kAmxRows, product.form};
      x.ForEachRow({0, kAmxRows}, [&](int row, StagedRow target) {
        GetRowKernels(isa).stage(&values[(kStripOutputs + row) * kCols], kCols, product.form, target);
      });
      std::vector<float> out(kAmxRows * kStripOutputs);
      product.multiply(x, weights, {0, kStripOutputs}, {out.data(), kStripOutputs}, nullptr);
      return out;
    };
    return multiply(Isa::kAmx) == multiply(Isa::kAvx512Bf16);
  });
}

}  // namespace moiety::cpu
