#pragma once

#include <string>
#include <vector>

#include "checkpoint/weight_loader.h"

namespace moiety {

// Linear modules that read the same input, computed as one product.
class Projection {
 public:
  struct Part {
    std::string module;  // Its tensors are MODULE.weight and MODULE.bias.
    int outputs = 0;
    bool has_bias = false;  // Parts with a bias come last.
    Range own_outputs{0, outputs};
  };

  Projection() = default;
  Projection(const std::vector<Part>& parts, int inputs, WeightLoader& loader)
      : Projection(parts, inputs, {0, inputs}, loader) {}

  // With only some of the inputs, the result is a part of a sum. The first part has the bias.
  Projection(const std::vector<Part>& parts, int inputs, Range own_inputs, WeightLoader& loader) {
    std::vector<RowsOf> weights;
    std::vector<WeightLoader::VectorPart> biases;
    for (const Part& part : parts) {
      weights.push_back(
          RowsOf::All(part.module + ".weight", part.outputs, inputs).Rows(part.own_outputs).Cols(own_inputs));
      if (part.has_bias && own_inputs.first == 0) {
        biases.push_back({part.module + ".bias", part.outputs, part.own_outputs});
      }
    }
    weights_ = loader.Load(weights);
    if (!biases.empty()) bias_ = loader.LoadVectors(biases);
  }

  int outputs() const { return weights_.rows; }

  void Forward(Device& device, Tensor x, Tensor out) const {
    device.Linear(x, weights_, out);
    if (!bias_.empty()) device.AddBias(bias_, out.Cols(outputs() - bias_.cols(), bias_.cols()));
  }

 private:
  Matrix weights_;
  Tensor bias_;
};

}  // namespace moiety
