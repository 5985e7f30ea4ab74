#pragma once

#include <string>
#include <vector>

#include "model/mixer.h"

namespace moiety {

// A short causal convolution with SiLU, and the state that holds its latest inputs.
class ShortConvolution {
 public:
  // A range of the channels of the tensor MODULE.weight, which is [channels, 1, taps].
  struct Part {
    std::string module;
    int channels = 0;
    Range own_channels{0, channels};
  };

  ShortConvolution() = default;
  ShortConvolution(const std::vector<Part>& parts, int taps, int dilation, const LayerSite& site) {
    std::vector<float> by_channel;
    for (const Part& part : parts) {
      const std::vector<float> weights =
          site.loader.ReadFloats(part.module + ".weight", {part.channels, taps}, part.own_channels * taps,
                                 1 / static_cast<float>(taps));
      by_channel.insert(by_channel.end(), weights.begin(), weights.end());
    }
    const int channels = Count(by_channel) / taps;
    std::vector<float> by_tap(by_channel.size());
    for (int i = 0; i < Count(by_channel); ++i) by_tap[i % taps * channels + i / taps] = by_channel[i];
    convolution_ = {site.loader.StoreRows(by_tap, channels), dilation};
    state_ = site.caches.Add(CacheSpec::State(convolution_.state()));
  }

  int channels() const { return convolution_.taps.cols(); }

  void Forward(Device& device, const BatchCache& cache, Tensor x, Tensor out) const {
    device.Convolve(x, convolution_, cache.State(state_), out);
  }

 private:
  Convolution convolution_;
  CacheId state_ = 0;
};

}  // namespace moiety
