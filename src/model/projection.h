#pragma once

#include <string>
#include <vector>

#include "checkpoint/weight_loader.h"

namespace moiety {

// A group of linear modules that read the same input, with their outputs side by side.
class Projection {
 public:
  // One linear module, and the range of its outputs that this rank computes.
  struct Part {
    std::string module;  // The tensors are MODULE.weight and MODULE.bias.
    int outputs = 0;
    bool has_bias = false;
    Range own_outputs{0, outputs};
  };

  Projection() = default;
  // Without `quantized`, the weights stay as they are stored.
  Projection(const std::vector<Part>& parts, int inputs, WeightLoader& loader, bool quantized = true)
      : Projection(parts, inputs, {0, inputs}, loader, quantized) {}

  // Loads a row-parallel slice, which reads only `own_inputs` and gives a partial sum. The first slice has
  // the bias.
  Projection(const std::vector<Part>& parts, int inputs, Range own_inputs, WeightLoader& loader,
             bool quantized = true) {
    std::vector<WeightSlice> sites;
    for (const Part& part : parts) {
      const WeightSlice all = WeightSlice::All(part.module + ".weight", part.outputs, inputs);
      sites.push_back(
          all.Rows(part.own_outputs).Cols(own_inputs).WithBias(part.has_bias && own_inputs.first == 0));
      outputs_ += part.own_outputs.count;
    }
    matrices_ = loader.LoadStacked(sites, quantized);
  }

  int outputs() const { return outputs_; }

  void Forward(Device& device, Tensor x, Tensor out) const {
    int first = 0;
    for (const Matrix& matrix : matrices_) {
      device.Linear(x, matrix, out.Cols(first, matrix.rows));
      first += matrix.rows;
    }
  }

 private:
  std::vector<Matrix> matrices_;
  int outputs_ = 0;
};

}  // namespace moiety
