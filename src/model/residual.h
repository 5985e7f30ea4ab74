#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "checkpoint/weight_loader.h"
#include "model/model_config.h"

namespace moiety {

// The residual of the rows that a rank owns: one stream, or several side by side.
struct Residual {
  // Adds any pending output to the stream.
  void Settle(Device& device) {
    if (pending) device.Add(*std::exchange(pending, std::nullopt), pending_scale, streams);
  }

  Tensor streams;
  // A sublayer's output that is yet to be added, so that the next norm can do that in the same pass.
  std::optional<Tensor> pending;
  float pending_scale = 1;
  Tensor weights;  // Room for what a link's Read works out for its Write.
};

// Applies an RMSNorm to each stream by itself, with its own part of the gain. `out` may be `x`.
void NormalizeStreams(Device& device, Tensor x, const NormWeights& norm, int streams, Tensor out);

// What reads the residual, and but for the LM head also writes to it.
enum class Sublayer { kMixer, kFfn, kHead };

// The link between the residual and one sublayer, with the norms and gates on the way in and out.
class ResidualLink {
 public:
  // Returns the columns of Residual::weights.
  static int WeightCols(const ResidualConfig& config) {
    return config.streams == 1 ? 0 : config.streams * (config.streams + 2);
  }
  // With kHead, the layer of the MTP head's block gives that head's link, and any other layer the model's.
  static std::unique_ptr<ResidualLink> Load(const ModelConfig& model, int layer, Sublayer sublayer,
                                            WeightLoader& loader);

  virtual ~ResidualLink() = default;

  virtual std::int64_t ScratchBytes(int /*rows*/) const { return 0; }
  // Computes the sublayer's input. Nothing is pending afterwards.
  virtual void Read(Device& device, Residual& residual, Arena scratch, Tensor out) const = 0;
  // Takes the sublayer's output, which it may change, and which must stay until the next Read or Settle.
  virtual void Write(Device& device, Tensor output, Residual& residual) const = 0;
};

}  // namespace moiety
