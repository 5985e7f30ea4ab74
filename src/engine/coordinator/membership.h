#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/layout.h"

namespace moiety {

// The cluster's seats, one for each rank, and who is in them. A seat keeps its number and its role while
// workers come and go.
class Membership {
 public:
  enum class State {
    kVacant,
    kLoading,
    kReady,  // It can be part of an epoch.
  };

  struct Seat {
    Role role;
    State state = State::kVacant;
    bool retired = false;    // Its worker is to leave, and none is to follow.
    bool has_share = true;   // Of the experts. A seat that is added later gets one with its first worker.
    std::string last_fault;  // Why it is vacant.

    bool is_missing() const { return !retired && state == State::kVacant; }
    bool is_leaving() const { return retired && state != State::kVacant; }
  };

  explicit Membership(const std::vector<Role>& roles);

  const std::vector<Seat>& seats() const { return seats_; }
  Seat& operator[](int rank) { return seats_.at(rank); }
  // Reopens a retired and vacant seat with this role, or adds one.
  int Open(const Role& role);

  // The roles that the ready ranks can take now. Those of a replica that lacks a rank still serve their
  // experts, as do those of a retired one until they leave.
  Roles Available() const;
  // Whether some replica has a worker in each of its seats, loaded or not.
  bool CanManAReplica() const;
  // "; rank N ..." for each vacant seat.
  std::string Faults() const;

 private:
  // By replica: whether every seat of it passes.
  std::vector<bool> Replicas(FunctionRef<bool(const Seat&)> passes) const;

  std::vector<Seat> seats_;
};

}  // namespace moiety
