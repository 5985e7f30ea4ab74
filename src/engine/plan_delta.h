#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "engine/step.h"

namespace moiety {

// One end of the link that carries a rank's plans. A sequence's page tables and its history grow with its
// context, but change only at their ends, so what the link has carried before is left out.
//
// Both ends see the same plans in the same order, and so remember the same. They start afresh with each
// epoch.
class PlanDelta {
 public:
  // Cuts from each list the start that the other end has already.
  void Shorten(StepPlan& plan);
  // Undoes Shorten. Throws if the plan leaves out what this end has never seen.
  void Restore(StepPlan& plan);

 private:
  using List = std::vector<std::int32_t>;

  struct Remembered {
    std::vector<List> lists;
    std::uint64_t last_plan = 0;
  };

  // Calls visit(list, the same list as the link last carried it) for each list of the plan.
  template <class Visit>
  void ForEachList(StepPlan& plan, const Visit& visit);

  std::uint32_t epoch_ = 0;
  std::uint64_t plans_ = 0;
  std::map<RequestId, Remembered> sequences_;
};

}  // namespace moiety
