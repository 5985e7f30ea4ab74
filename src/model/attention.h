#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "checkpoint/weight_loader.h"
#include "model/model_config.h"

namespace moiety {

// The attention metadata of a micro-batch. Rows in the prompt (prefill) form come first.
struct AttentionBatch {
  DeviceSpan<AttentionSegment> segments;
  int prompt_segments = 0;
  int prompt_rows = 0;
  DeviceInts pages;  // The sequences' page tables, end to end.
  DeviceInts slots;  // The KV cache slot of each row.
  Tensor angles;     // Each row's RoPE cosines and sines.
  RopeStyle rope_style = RopeStyle::kHalves;
};

// The shape of one token's entry in a layer's KV cache.
struct CacheShape {
  int heads = 0;
  int cols = 0;
};

// One layer's attention block, from the normalised input to what is added to the residual stream. Under
// tensor parallelism, it has some of the heads and gives a partial sum.
class Attention {
 public:
  virtual ~Attention() = default;

  virtual CacheShape cache_shape() const = 0;
  virtual std::int64_t ScratchBytes(int tokens) const = 0;
  virtual void Forward(Device& device, const AttentionBatch& batch, Tensor cache, Tensor x, Arena scratch,
                       Tensor out) const = 0;
};

// The attention block to load: its layer, its tensor-parallel slice and the prefix of its tensors' names.
struct AttentionSite {
  const ModelConfig& model;
  int layer;
  Split split;
  std::string prefix = model.moe.Prefix(layer) + "self_attn.";

  // Returns the checkpoint's scale for an FP8 KV cache, else 1. `part` is "k" or "v".
  float CacheScale(const std::string& part, int heads, WeightLoader& loader) const {
    const std::string scale = part + "_scale";
    return loader.ReadCacheScale({prefix + scale, prefix + "attn." + scale, prefix + part + "_proj." + scale,
                                  prefix + part + "_proj.output_scale", prefix + "kv_scale"},
                                 heads);
  }
};

std::unique_ptr<Attention> LoadAttention(const GqaConfig& config, const AttentionSite& site,
                                         WeightLoader& loader);
std::unique_ptr<Attention> LoadAttention(const MlaConfig& config, const AttentionSite& site,
                                         WeightLoader& loader);

}  // namespace moiety
