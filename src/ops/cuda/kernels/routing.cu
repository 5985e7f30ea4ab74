// The router's kernels, which choose each token's experts and count their load.

#include "base/mix.h"
#include "ops/cuda/kernels/experts.h"
#include "ops/cuda/kernels/functions.cuh"
#include "ops/cuda/kernels/values.cuh"

namespace moiety::cuda {
namespace {

// The router's shared memory for one token. A lane handles every 32nd expert and every 32nd group. A key of 0
// marks one that is already taken or is excluded.
struct RouterMemory {
  float scores[kMaxExperts];
  Key experts[kMaxExperts];
  Key groups[kMaxExperts];
  int chosen[kMaxTopK];
};

MOIETY_DEVICE void Score(const float* logits, const RouterConfig& config, float* scores) {
  if (config.scoring != Scoring::kSoftmax) {
    for (int e = Lane(); e < config.experts; e += kWarp) {
      const float logit = logits[e];
      scores[e] = config.scoring == Scoring::kSigmoid ? Sigmoid(logit) : sqrtf(Softplus(logit));
    }
    return;
  }
  float largest = -Infinity();
  for (int e = Lane(); e < config.experts; e += kWarp) largest = fmaxf(largest, logits[e]);
  largest = AcrossWarp(largest, Larger());
  float sum = 0;
  for (int e = Lane(); e < config.experts; e += kWarp) sum += scores[e] = expf(logits[e] - largest);
  sum = AcrossWarp(sum, Plus());
  for (int e = Lane(); e < config.experts; e += kWarp) scores[e] /= sum;
}

// Returns the index of the largest key, and sets that key to 0.
MOIETY_DEVICE int TakeBest(Key* keys, int count) {
  Key best = 0;
  for (int i = Lane(); i < count; i += kWarp) best = Larger()(best, keys[i]);
  const int index = IndexOf(AcrossWarp(best, Larger()));
  if (index % kWarp == Lane()) keys[index] = 0;
  return index;
}

MOIETY_DEVICE void Choose(const RouteArgs& args, RouterMemory& memory) {
  const RouterConfig& config = args.config;
  const auto choice = [&](int e) {
    return config.has_bias ? memory.scores[e] + args.bias[e] : memory.scores[e];
  };
  const int size = config.experts / config.groups;
  const bool has_losers = config.top_groups < config.groups;
  for (int group = Lane(); has_losers && group < config.groups; group += kWarp) {
    float best = -Infinity();
    float second = -Infinity();
    for (int e = group * size; e < (group + 1) * size; ++e) {
      second = fmaxf(second, fminf(best, choice(e)));
      best = fmaxf(best, choice(e));
    }
    memory.groups[group] = KeyOf(config.has_bias ? best + second : best, group);
  }
  for (int i = 0; has_losers && i < config.top_groups; ++i) TakeBest(memory.groups, config.groups);
  __syncwarp();
  for (int e = Lane(); e < config.experts; e += kWarp)
    memory.experts[e] = has_losers && memory.groups[e / size] != 0 ? 0 : KeyOf(choice(e), e);
  for (int slot = 0; slot < config.top_k; ++slot) {
    const int expert = TakeBest(memory.experts, config.experts);
    if (Lane() == 0) memory.chosen[slot] = expert;
  }
}

// Looks up a token's experts in the hash routing table. The host cannot check a caller's token ids without
// waiting for the GPU, so one out of range gives no expert.
MOIETY_DEVICE void LookUp(const RouteArgs& args, int* chosen) {
  const int top_k = args.config.top_k;
  const std::int64_t first = std::int64_t{args.token_ids[Block()]} * top_k;
  for (int slot = Lane(); slot < top_k; slot += kWarp) {
    const int expert = first >= 0 && first < args.hash.size() ? args.hash.address()[first + slot] : -1;
    chosen[slot] = expert >= 0 && expert < args.config.experts ? expert : -1;
  }
}

}  // namespace

MOIETY_KERNEL(Route) {
  const RouterConfig& config = args.config;
  auto& memory = Shared<RouterMemory>();
  Score(As(args.logits.At(Block())), config, memory.scores);
  __syncwarp();
  if (args.hash.empty()) {
    Choose(args, memory);
  } else {
    LookUp(args, memory.chosen);
  }
  __syncwarp();
  const auto score = [&](int slot) {
    return memory.chosen[slot] < 0 ? 0.0F : memory.scores[memory.chosen[slot]];
  };
  float sum = 0;
  for (int slot = 0; slot < config.top_k; ++slot) sum += score(slot);
  for (int slot = Lane(); slot < config.top_k; slot += kWarp) {
    args.experts[std::int64_t{Block()} * config.top_k + slot] = memory.chosen[slot];
    float weight = (config.renormalize ? score(slot) / (sum + 1e-20F) : score(slot)) * config.scale;
    if (args.expert_scales != nullptr && memory.chosen[slot] >= 0)
      weight *= args.expert_scales[memory.chosen[slot]];
    As(args.weights.At(Block()))[slot] = weight;
  }
}

MOIETY_KERNEL(ForceRouting) {
  const int row = Block() * Threads() + Thread();
  if (row >= args.tokens) return;
  const std::uint64_t token =
      (args.first_token != nullptr ? *args.first_token : args.fixed_first_token) + row;
  std::int32_t* chosen = args.chosen + row * args.top_k;
  std::uint64_t hash = Mix(token);
  for (int slot = 0; slot < args.top_k; hash = Mix(hash)) {
    const std::uint64_t any =
        args.kind == ForcedRouting::kRandom ? hash : token + slot * args.experts / args.top_k;
    chosen[slot] = static_cast<int>(any % args.experts);
    int first = 0;
    while (chosen[first] != chosen[slot]) ++first;
    if (first == slot) ++slot;
  }
}

MOIETY_KERNEL(CountTokens) {
  const int slot = Block() * Threads() + Thread();
  if (slot < args.experts.size()) atomicAdd(args.counts + args.experts.address()[slot], 1);
}

}  // namespace moiety::cuda
