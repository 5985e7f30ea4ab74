#pragma once

#include <memory>

#include "ep/all_reduce.h"
#include "ep/exchange.h"
#include "ep/pipe.h"
#include "moe/experts.h"

namespace moiety {

// How a rank works with the others, for as long as the ranks and the placement stay as they are.
struct Connections {
  std::unique_ptr<Experts> experts;
  std::unique_ptr<Exchange> exchange;  // With the ranks of its stage.
  // An expert-only rank has none of these.
  std::unique_ptr<AllReduce> tensor;
  std::unique_ptr<Pipe> from_earlier_stage;
  std::unique_ptr<Pipe> to_later_stage;

  template <class Visit>
  void ForEachTeam(const Visit& visit) const {
    if (exchange) visit(exchange->team());
    if (tensor) visit(tensor->team());
    if (from_earlier_stage) visit(from_earlier_stage->team());
    if (to_later_stage) visit(to_later_stage->team());
  }

  Status status() const {
    Status first;
    ForEachTeam([&](const Team& team) { first = first.ok() ? team.status() : first; });
    return first;
  }
};

}  // namespace moiety
