#include "engine/coordinator/membership.h"

#include <fmt/core.h>

#include <algorithm>

namespace moiety {

Membership::Membership(const std::vector<Role>& roles) {
  for (const Role& role : roles) slots_.push_back({role});
}

int Membership::Open(const Role& role) {
  auto slot = std::ranges::find_if(
      slots_, [&](const RankSlot& each) { return each.retired && !each.is_leaving() && each.role == role; });
  if (slot == slots_.end()) slot = slots_.insert(slots_.end(), {role});
  *slot = {.role = role, .has_share = false};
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
      Replicas([](const RankSlot& slot) { return slot.state == State::kReady && !slot.retired; });
  Roles roles;
  for (const RankSlot& slot : slots_) {
    std::optional<Role>& role = roles.emplace_back();
    if (slot.state != State::kReady) continue;
    role = slot.role.attends() && whole[slot.role.replica] ? slot.role : Role{.stage = slot.role.stage};
  }
  return roles;
}

bool Membership::CanManAReplica() const {
  const std::vector<bool> manned =
      Replicas([](const RankSlot& slot) { return slot.state != State::kVacant && !slot.retired; });
  return std::ranges::count(manned, true) > 0;
}

std::string Membership::Faults() const {
  constexpr int kMostNamed = 4;
  std::string text;
  for (int rank = 0, named = 0; rank < Count(slots_); ++rank) {
    const RankSlot& slot = slots_[rank];
    if (!slot.is_missing() || ++named > kMostNamed) continue;
    text += fmt::format("; rank {} {}", rank, slot.last_fault.empty() ? "has not come" : slot.last_fault);
  }
  return text;
}

}  // namespace moiety
