#include "engine/layout.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"

namespace moiety {

ModelConfig ModelSource::ReadConfig() const {
  ModelConfig config = ReadModelConfig(path, overrides);
  if (layers > config.layers()) {
    Fail<InvalidArgumentError>("num_layers is {}, but the model has {}", layers.value_or(0), config.layers());
  }
  // The head's tensors are named after the number of layers.
  if (has_mtp_head && layers.value_or(config.layers()) < config.layers())
    Fail<InvalidArgumentError>(
        "the method 'mtp' needs all of the model's layers, so num_layers must not be set");
  config.specs.resize(layers.value_or(config.layers()));
  if (has_mtp_head) config.AddMtpHead();
  config.moe.forced = routing;
  config.tied_embeddings &= !unties_head;
  return config;
}

Checkpoint ModelSource::Open(const ModelConfig& config) const {
  return dummy ? Checkpoint::Dummy(path, config.storage) : Checkpoint(path, config.storage);
}

ExchangeShape ModelSource::ExchangeFor(const ModelConfig& config, const Layout& layout, int owners) const {
  const RouterConfig& router = config.moe.router;
  return {owners,         CeilDiv(layout.limits.max_tokens, layout.tensor_slices),
          config.hidden,  router.top_k,
          router.experts, layout.expert_slices,
          dispatch_type,  result_type()};
}

std::vector<Role> Layout::ReplicaRoles(int replica) const {
  std::vector<Role> roles;
  for (int stage = 0; stage < Count(stages); ++stage) {
    for (int slice = 0; slice < tensor_slices; ++slice) roles.push_back({stage, replica, slice});
  }
  return roles;
}

RankRole Published(const Role& role) {
  return {role.stage, role.attends() ? std::optional(role.replica) : std::nullopt, role.slice};
}

std::vector<int> RanksWhere(const Roles& roles, FunctionRef<bool(const Role&)> matches) {
  std::vector<int> ranks;
  for (int rank = 0; rank < Count(roles); ++rank) {
    if (const auto& role = roles[rank]; role && matches(*role)) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) {
    const Role role = roles[rank].value_or(Role());
    return std::tuple(!role.attends(), role.stage, role.replica, role.slice);
  });
  return ranks;
}

}  // namespace moiety
