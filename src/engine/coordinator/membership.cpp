#include "engine/coordinator/membership.h"

#include <fmt/format.h>

#include <algorithm>

namespace moiety {

Membership::Membership(const std::vector<Role>& roles, int local_ranks) {
  for (const Role& role : roles) slots_.push_back({role, /*local=*/Count(slots_) < local_ranks});
}

int Membership::replicas() const {
  int count = 0;
  for (const RankSlot& slot : slots_) {
    if (!slot.retired) count = std::max(count, slot.role.replica + 1);
  }
  return count;
}

int Membership::Open(const Role& role, bool local) {
  auto slot = std::ranges::find_if(
      slots_, [&](const RankSlot& each) { return each.retired && !each.is_leaving() && each.role == role; });
  if (slot == slots_.end()) slot = slots_.insert(slots_.end(), {role});
  *slot = {.role = role, .local = local, .has_share = false};
  return static_cast<int>(slot - slots_.begin());
}

std::vector<bool> Membership::Replicas(FunctionRef<bool(const RankSlot&)> passes) const {
  std::vector<bool> replicas;
  for (const RankSlot& slot : slots_) {
    if (!slot.role.attends()) continue;
    replicas.resize(std::max(Count(replicas), slot.role.replica + 1), true);
    if (!passes(slot)) replicas[slot.role.replica] = false;
  }
  return replicas;
}

Roles Membership::Available() const {
  const std::vector<bool> whole =
      Replicas([](const RankSlot& slot) { return slot.state >= RankSlot::State::kReady && !slot.retired; });
  Roles roles;
  for (const RankSlot& slot : slots_) {
    std::optional<Role>& role = roles.emplace_back();
    if (slot.state < RankSlot::State::kReady) continue;
    role = slot.role.attends() && whole[slot.role.replica] ? slot.role : Role{.stage = slot.role.stage};
  }
  return roles;
}

bool Membership::HasCompleteReplica() const {
  const std::vector<bool> complete =
      Replicas([](const RankSlot& slot) { return slot.has_arrived() && !slot.retired; });
  return std::ranges::count(complete, true) > 0;
}

std::string Membership::Faults() const {
  constexpr int kMostNamed = 4;
  std::string text;
  for (int rank = 0, named = 0; rank < Count(slots_); ++rank) {
    const RankSlot& slot = slots_[rank];
    if ((!slot.is_missing() && slot.load_fault.empty()) || ++named > kMostNamed) continue;
    const std::string& fault = slot.is_missing() ? slot.last_fault : slot.load_fault;
    text += fmt::format("; rank {} {}", rank, fault.empty() ? "has not come" : fault);
  }
  return text;
}

}  // namespace moiety
