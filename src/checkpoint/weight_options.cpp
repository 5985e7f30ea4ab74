#include "checkpoint/weight_options.h"

#include "base/require.h"

namespace moiety {

WeightOptions WeightOptions::Parse(const std::string& dtype, const std::optional<std::string>& quantization,
                                   const std::string& activation_dtype) {
  WeightOptions options;
  options.precision =
      ParseChoice<Precision>("dtype", dtype, {{"auto", Precision::kAuto}, {"float32", Precision::kFloat32}});
  if (quantization) {
    options.quantization = ParseChoice<Encoding>("quantization", *quantization,
                                                 {{"int8", Encoding::kInt8},
                                                  {"int5", Encoding::kInt5},
                                                  {"int4", Encoding::kInt4},
                                                  {"int3", Encoding::kNormal3},
                                                  {"fp8", Encoding::kFp8}});
  }
  options.fp8_activations =
      ParseChoice<bool>("activation_dtype", activation_dtype, {{"auto", false}, {"fp8", true}});
  Require(!options.fp8_activations || options.precision == Precision::kAuto, "activation_dtype",
          Quoted(activation_dtype), "auto where dtype is float32");
  return options;
}

// The dense weights are a small part of a model's bytes, but an error in them reaches every token. Each
// further bit leaves a quarter of the squared error.
std::optional<Encoding> WeightOptions::QuantizationOf(WeightRole role) const {
  if (!quantization || role == WeightRole::kRoutedExpert || BitsOf(*quantization) == 8) return quantization;
  if (quantization == Encoding::kInt5) return Encoding::kInt8;
  return quantization == Encoding::kInt4 ? Encoding::kInt6 : Encoding::kInt5;
}

}  // namespace moiety
