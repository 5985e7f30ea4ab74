#pragma once

#include <memory>

#include "ep/all_reduce.h"
#include "ep/exchange.h"
#include "ep/pipe.h"
#include "moe/experts.h"

namespace moiety {

// A rank's links to its peers, and its routes to the experts. They are valid for as long as the ranks and the
// placement stay as they are.
struct Connections {
  std::unique_ptr<Experts> experts;
  std::unique_ptr<Exchange> exchange;  // Dispatch and combine with the ranks of this stage.
  // The tensor-parallel and pipeline links, which an expert-only rank lacks.
  std::unique_ptr<AllReduce> tensor;
  std::unique_ptr<Pipe> from_earlier_stage;
  std::unique_ptr<Pipe> to_later_stage;

  template <class Visit>
  void ForEachCommunicator(const Visit& visit) const {
    if (exchange) visit(exchange->comm());
    if (tensor) visit(tensor->comm());
    if (from_earlier_stage) visit(from_earlier_stage->comm());
    if (to_later_stage) visit(to_later_stage->comm());
  }

  // Returns the first failure among the communicators, if there is one.
  Status status() const {
    Status first;
    ForEachCommunicator([&](const Communicator& comm) { first = first.ok() ? comm.status() : first; });
    return first;
  }
};

}  // namespace moiety
