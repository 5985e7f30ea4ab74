#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/layout.h"

namespace moiety {

// The cluster's slots, one for each rank, and who is in them. A slot keeps its number and its role while
// workers come and go.
class Membership {
 public:
  enum class State {
    kVacant,
    kLoading,
    kReady,  // It can be part of an epoch.
  };

  struct RankSlot {
    Role role;
    State state = State::kVacant;
    bool retired = false;    // Its worker is to leave, and none is to follow.
    bool has_share = true;   // Of the experts. A slot that is added later gets one with its first worker.
    std::string last_fault;  // Why it is vacant.

    bool is_missing() const { return !retired && state == State::kVacant; }
    bool is_leaving() const { return retired && state != State::kVacant; }
  };

  explicit Membership(const std::vector<Role>& roles);

  const std::vector<RankSlot>& slots() const { return slots_; }
  RankSlot& operator[](int rank) { return slots_.at(rank); }
  // Reopens a retired and vacant slot with this role, or adds one.
  int Open(const Role& role);

  // The roles that the ready ranks can take now. Those of a replica that lacks a rank still serve their
  // experts, as do those of a retired one until they leave.
  Roles Available() const;
  // Whether some replica has a worker in each of its slots, loaded or not.
  bool CanManAReplica() const;
  // "; rank N ..." for each vacant slot.
  std::string Faults() const;

 private:
  // By replica: whether every slot of it passes.
  std::vector<bool> Replicas(FunctionRef<bool(const RankSlot&)> passes) const;

  std::vector<RankSlot> slots_;
};

}  // namespace moiety
