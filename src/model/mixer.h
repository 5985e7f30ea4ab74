#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/timeline.h"
#include "checkpoint/weight_loader.h"
#include "model/batch_cache.h"
#include "model/model_config.h"

namespace moiety {

// What a layer knows about a micro-batch. Rows in the prompt (prefill) form come first.
struct MixerBatch {
  const BatchCache& cache;
  int prompt_segments = 0;
  int prompt_rows = 0;
  Tensor angles;  // Each row's cosines and sines, for the layer's RoPE.
  RopeStyle rope_style = RopeStyle::kHalves;
  DeviceInts selection;  // Room for an indexer's choice, which stays there for the later layers.
  Timeline& timeline;
};

// One layer's token mixer, from the normalised input to what is written to the residual. Under tensor
// parallelism, it has some of the heads and gives a partial sum.
class Mixer {
 public:
  virtual ~Mixer() = default;

  virtual Activity activity() const { return Activity::kAttention; }
  virtual std::int64_t ScratchBytes(int tokens) const = 0;
  virtual void Forward(Device& device, const MixerBatch& batch, Tensor x, Arena scratch,
                       Tensor out) const = 0;
};

// The layer that is being loaded, and its tensor-parallel slice. Its parts declare their caches in `caches`.
struct LayerSite {
  const ModelConfig& model;
  int layer;
  Split split;
  WeightLoader& loader;
  CacheSpecs& caches;

  std::string Prefix(const char* module = "self_attn.") const { return model.moe.Prefix(layer) + module; }
  const RopeConfig& rope() const { return model.ropes[model.specs[layer].rope]; }

  // Loads MODULE.weight as one of the model's usual RMSNorms.
  NormWeights LoadNorm(const std::string& module, int size) const {
    return loader.LoadNorm(module + ".weight", size, model.norm_epsilon, model.norm_offset);
  }

  // Returns the checkpoint's scale for an FP8 KV cache, else 1. `part` is "k" or "v".
  float CacheScale(const std::string& part, int heads) const {
    const std::string prefix = Prefix();
    const std::string scale = part + "_scale";
    return loader.ReadCacheScale({prefix + scale, prefix + "attn." + scale, prefix + part + "_proj." + scale,
                                  prefix + part + "_proj.output_scale", prefix + "kv_scale"},
                                 heads);
  }
};

std::unique_ptr<Mixer> LoadMixer(const GqaConfig& config, const LayerSite& site);
std::unique_ptr<Mixer> LoadMixer(const MlaConfig& config, const LayerSite& site);
std::unique_ptr<Mixer> LoadMixer(const DeltaConfig& config, const LayerSite& site);
std::unique_ptr<Mixer> LoadMixer(const CompressedConfig& config, const LayerSite& site);

}  // namespace moiety
