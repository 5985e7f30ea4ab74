// Tests of the plans that leave out what a rank has been sent before.

#include "engine/plan_delta.h"

#include <numeric>
#include <random>

#include "engine/messages.h"
#include "helpers.h"

namespace moiety::test {
namespace {

void AddChunk(RequestId id, const std::vector<TokenId>& history, const std::vector<int>& blocks,
              StepPlan& plan) {
  plan.requests.push_back(id);
  plan.chunks.push_back({.tokens = {1}, .cache = {.tables = {{0, blocks}}}});
  plan.sample_requests.emplace_back(SampleRequest{.history = history});
}

// Sends a plan over a link, expects it to arrive whole, and returns the bytes that it took.
int Send(const StepPlan& plan, PlanDelta& sender, PlanDelta& receiver) {
  StepPlan shortened = plan;
  sender.Shorten(shortened);
  const std::string bytes = Encode(shortened);
  auto received = std::get<StepPlan>(Decode(bytes));
  receiver.Restore(received);
  EXPECT_TRUE(Encode(received) == Encode(plan));
  return Count(bytes);
}

TEST(PlanDelta, KeepsAPlanSmallAtAnyContext) {
  std::vector<TokenId> history(100'000);
  std::iota(history.begin(), history.end(), 0);
  PlanDelta sender;
  PlanDelta receiver;
  for (int step = 0; step < 3; ++step, history.push_back(7)) {
    StepPlan plan;
    AddChunk(5, history, {history.begin(), history.begin() + CeilDiv(Count(history), kPageTokens)}, plan);
    const int bytes = Send(plan, sender, receiver);
    EXPECT_TRUE(step == 0 ? bytes > 300'000 : bytes < 200) << bytes;
  }
}

TEST(PlanDelta, RestoresListsThatChangeInAnyWay) {
  std::mt19937 random(1);
  std::vector<std::vector<int>> lists(20);
  PlanDelta sender;
  PlanDelta receiver;
  for (std::uint32_t step = 0; step < 1000; ++step) {
    StepPlan plan{{.epoch = step / 300}};
    for (int id = 0; id < Count(lists); id += 2) {
      if (random() % (4 * id + 1) != 0) continue;
      for (std::vector<int>& list : std::span(lists).subspan(id, 2)) {
        list.resize(list.size() - std::min<std::size_t>(list.size(), random() % 3));
        list.resize(list.size() + random() % 4, static_cast<int>(random() % 3));
      }
      AddChunk(id, lists[id], lists[id + 1], plan);
      if (random() % 5 == 0) plan.sample_requests.back().reset();
    }
    Send(plan, sender, receiver);
  }
}

TEST(PlanDelta, RefusesAPlanWhoseStartItLacks) {
  PlanDelta sender;
  StepPlan first;
  AddChunk(1, {1, 2}, {3}, first);
  StepPlan second = first;
  sender.Shorten(first);
  sender.Shorten(second);
  EXPECT_TRUE(Throws<Error>([&] { PlanDelta().Restore(second); }, "never came"));
}

}  // namespace
}  // namespace moiety::test
