#include "engine/coordinator/membership.h"

#include <fmt/core.h>

#include <algorithm>

namespace moiety {

Membership::Membership(const std::vector<Role>& roles) {
  for (const Role& role : roles) seats_.push_back({role});
}

int Membership::Open(const Role& role) {
  auto seat = std::ranges::find_if(
      seats_, [&](const Seat& each) { return each.retired && !each.is_leaving() && each.role == role; });
  if (seat == seats_.end()) seat = seats_.insert(seats_.end(), {role});
  *seat = {.role = role, .has_share = false};
  return static_cast<int>(seat - seats_.begin());
}

std::vector<bool> Membership::Replicas(FunctionRef<bool(const Seat&)> passes) const {
  std::vector<bool> replicas;
  for (const Seat& seat : seats_) {
    if (!seat.role.attends()) continue;
    replicas.resize(std::max(Count(replicas), seat.role.replica + 1), true);
    if (!passes(seat)) replicas[seat.role.replica] = false;
  }
  return replicas;
}

Roles Membership::Available() const {
  const std::vector<bool> whole =
      Replicas([](const Seat& seat) { return seat.state == State::kReady && !seat.retired; });
  Roles roles;
  for (const Seat& seat : seats_) {
    std::optional<Role>& role = roles.emplace_back();
    if (seat.state != State::kReady) continue;
    role = seat.role.attends() && whole[seat.role.replica] ? seat.role : Role{.stage = seat.role.stage};
  }
  return roles;
}

bool Membership::CanManAReplica() const {
  const std::vector<bool> manned =
      Replicas([](const Seat& seat) { return seat.state != State::kVacant && !seat.retired; });
  return std::ranges::count(manned, true) > 0;
}

std::string Membership::Faults() const {
  constexpr int kMostNamed = 4;
  std::string text;
  for (int rank = 0, named = 0; rank < Count(seats_); ++rank) {
    const Seat& seat = seats_[rank];
    if (!seat.is_missing() || ++named > kMostNamed) continue;
    text += fmt::format("; rank {} {}", rank, seat.last_fault.empty() ? "has not come" : seat.last_fault);
  }
  return text;
}

}  // namespace moiety
