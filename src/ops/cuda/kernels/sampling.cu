#include "ops/cuda/kernels/sampling.h"
#include "ops/cuda/kernels/values.cuh"

namespace moiety::cuda {

// Nothing is sorted: top-k, top-p and the final sample are each a search for a threshold.
MOIETY_KERNEL(SampleTokens) {
  const SamplerArgs sampler = args.samplers[Block()];
  const float* logits = As(args.logits.At(Block()));
  const int count = args.logits.cols;
  const auto answer = [&](int token) {
    if (Thread() == 0) args.tokens[Block()] = token;
  };

  constexpr Key kNotFinite = ~Key{0};
  Key best = 0;
  for (int i = Thread(); i < count; i += Threads())
    best = Larger()(best, fabsf(logits[i]) < Infinity() ? KeyOf(logits[i], i) : kNotFinite);
  best = AcrossBlock(best, Larger());
  if (best == kNotFinite) return answer(-1);
  if (sampler.temperature == 0) return answer(IndexOf(best));

  const float largest = logits[IndexOf(best)];
  Key least = 0;
  const auto weight = [&](int i) {
    const float share = expf((logits[i] - largest) / sampler.temperature);
    return share < sampler.min_p || KeyOf(logits[i], i) < least ? 0 : static_cast<Key>(share * 0x1p39F);
  };
  const auto total = [&] {
    Key sum = 0;
    for (int i = Thread(); i < count; i += Threads()) sum += weight(i);
    return AcrossBlock(sum, Plus());
  };
  if (sampler.top_k > 0 && sampler.top_k < count)
    least = FindThreshold(count, kKeyBits, sampler.top_k, [&](int i) {
      return Weighted{KeyOf(logits[i], i), 1};
    });
  if (sampler.top_p < 1) {
    const auto nucleus = static_cast<Key>(ceil(sampler.top_p * static_cast<double>(total())));
    least = FindThreshold(count, kKeyBits, Larger()(nucleus, Key{1}), [&](int i) {
      return Weighted{KeyOf(logits[i], i), weight(i)};
    });
  }
  const Key mass = total();
  const auto before = static_cast<Key>(sampler.fraction * static_cast<double>(mass));
  answer(IndexOf(FindThreshold(count, kIndexBits, before < mass ? before + 1 : mass, [&](int i) {
    return Weighted{IndexKey(i), weight(i)};
  })));
}

}  // namespace moiety::cuda
