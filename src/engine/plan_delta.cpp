#include "engine/plan_delta.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace moiety {
namespace {

// A sequence is forgotten once this many plans have lacked it. In a pipeline, each has only some of them.
constexpr std::uint64_t kIdlePlans = 32;

}  // namespace

template <class Visit>
void PlanDelta::ForEachList(StepPlan& plan, const Visit& visit) {
  if (std::exchange(epoch_, plan.id.epoch) != plan.id.epoch) sequences_.clear();
  ++plans_;
  std::erase_if(sequences_, [&](const auto& entry) { return plans_ - entry.second.last_plan > kIdlePlans; });
  for (int i = 0; i < Count(plan.chunks); ++i) {
    std::vector<PageTable>& tables = plan.chunks[i].cache.tables;
    Remembered& known = sequences_[plan.requests.at(i)];
    known.last_plan = plans_;
    known.lists.resize(tables.size() + 1);
    for (int group = 0; group < Count(tables); ++group) visit(tables[group].blocks, known.lists[group]);
    if (i >= Count(plan.sample_requests)) continue;
    if (std::optional<SampleRequest>& request = plan.sample_requests[i])
      visit(request->history, known.lists.back());
  }
}

void PlanDelta::Shorten(StepPlan& plan) {
  ForEachList(plan, [&](List& list, List& known) {
    const auto rest = std::ranges::mismatch(list, known).in1;
    plan.left_out.push_back(static_cast<int>(rest - list.begin()));
    known = std::exchange(list, List(rest, list.end()));
  });
}

void PlanDelta::Restore(StepPlan& plan) {
  const std::vector<int> left_out = std::exchange(plan.left_out, {});
  auto next = left_out.begin();
  ForEachList(plan, [&](List& list, List& known) {
    if (next == left_out.end() || *next < 0 || *next > Count(known))
      Fail("a plan refers to one that never came");
    known.resize(*next++);
    known.insert(known.end(), list.begin(), list.end());
    list = known;
  });
}

}  // namespace moiety
