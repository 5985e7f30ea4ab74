// Scripted cases of the coordinator's policy, with the default timeouts. simulator_test.cpp has random ones.

#include "engine/coordinator/coordinator.h"

#include <gtest/gtest.h>

#include <set>

namespace moiety::test {
namespace {

// A fake cluster of local one-rank replicas, whose workers answer at once unless a test says otherwise.
class ScriptedCluster {
 public:
  static constexpr int kExperts = 4;
  static constexpr Seconds kStep{0.01};

  enum class Start { kArrives, kCrashes, kFreezesAtOnce, kFreezesAfterABeat, kOnlyBeats };

  explicit ScriptedCluster(int replicas, const EngineOptions& options = {}, std::int64_t room = kExperts)
      : coordinator(Config(replicas, options)), room_(room) {
    for (int rank = 0; rank < replicas; ++rank) Arrive(rank);
    Run(Seconds(0.1));
  }

  void Kill(int rank) {
    alive_.erase(rank);
    coordinator.Lose(rank, "was killed");
  }

  void Freeze(int rank) { alive_.erase(rank); }

  void Run(Seconds duration) {
    for (const Seconds end = now_ + duration; now_ < end; now_ += kStep) {
      for (const int rank : alive_) coordinator.Receive(rank, Heartbeat{});
      coordinator.Tick(kStep);
      for (const Coordinator::Command& command : coordinator.TakeCommands()) Execute(command);
    }
  }

  // Rethrows the error of the resize that has ended.
  void CheckResize() {
    const std::optional<std::exception_ptr> result = coordinator.TakeResizeResult();
    if (!result) throw std::logic_error("the resize has not ended");
    if (*result) std::rethrow_exception(*result);
  }

  std::set<int> alive() const { return alive_; }

  Coordinator coordinator;
  std::deque<Start> next_starts;  // The outcomes of the next starts. Any further ones succeed.
  std::vector<double> start_times;
  std::set<int> cannot_load;
  bool holds_loads = false;  // Workers then do not answer a Load, and are listed in `loading`.
  std::vector<int> loading;
  std::vector<std::pair<int, int>> corruptions;  // The receiver and the sender in each of the next steps.
  std::vector<std::string> faults;

 private:
  static CoordinatorConfig Config(int replicas, const EngineOptions& options) {
    const Layout layout{
        .stages = {{0, 1}}, .limits = {.max_tokens = 8, .max_sequences = 2}, .cache = {.blocks = 2}};
    CoordinatorConfig config{.steps = {layout, 2 * kPageTokens},
                             .experts = {layout.stages, {{1}}},
                             .supervisor = SupervisorConfig::For(options),
                             .local_ranks = replicas,
                             .placement = Placement({kExperts}, 1),
                             .heartbeat_timeout = Seconds(options.heartbeat_timeout),
                             .recovery_timeout = Seconds(options.recovery_timeout),
                             .resize_timeout = Seconds(options.join_timeout)};
    for (int replica = 0; replica < replicas; ++replica) config.roles.push_back({0, replica});
    for (const ExpertShard& shard : config.placement.Shards({0, 1}))
      config.placement.Copies(shard) = {shard.expert % replicas};
    return config;
  }

  void Arrive(int rank) {
    alive_.insert(rank);
    coordinator.Arrive(rank, {.capacity = {.eligible = true, .room = room_}});
  }

  void Execute(const Coordinator::Command& command) {
    const int rank = command.rank;
    const auto* message = std::get_if<Message>(&command.action);
    if (const auto* fault = std::get_if<Coordinator::ReportFault>(&command.action)) {
      faults.push_back(fault->reason);
    } else if (message == nullptr) {
      start_times.push_back(now_.count());
      const Start start = next_starts.empty() ? Start::kArrives : next_starts.front();
      if (!next_starts.empty()) next_starts.pop_front();
      if (start == Start::kArrives) Arrive(rank);
      if (start == Start::kOnlyBeats) alive_.insert(rank);
      if (start == Start::kCrashes) Kill(rank);
      if (start == Start::kFreezesAfterABeat) coordinator.Receive(rank, Heartbeat{});
    } else if (std::holds_alternative<Dismissal>(*message)) {
      alive_.erase(rank);
    } else if (!alive_.contains(rank)) {
      return;
    } else if (std::holds_alternative<Load>(*message)) {
      if (holds_loads) return loading.push_back(rank);
      coordinator.Receive(rank, cannot_load.contains(rank) ? Message(LoadFailed{"no file"}) : Loaded{});
    } else if (const auto* form = std::get_if<Form>(message)) {
      coordinator.Receive(rank, Formed{form->epoch});
    } else if (const auto* plan = std::get_if<StepPlan>(message)) {
      if (!corruptions.empty() && corruptions.back().first == rank && coordinator.can_serve()) {
        coordinator.Receive(rank, Corrupted{plan->id.epoch, corruptions.back().second});
        return corruptions.pop_back();
      }
      coordinator.Receive(rank, StepResult{plan->id, std::vector(plan->chunks.size(), ChunkResult{{{7}}})});
    }
  }

  std::int64_t room_;
  std::set<int> alive_;
  Seconds now_{0};
};

using Start = ScriptedCluster::Start;

TEST(Coordinator, ShrinksOntoARankThatHasJustDied) {
  ScriptedCluster cluster(2);
  cluster.Kill(0);
  cluster.coordinator.Resize(1);
  cluster.Run(Seconds(1));
  EXPECT_NO_THROW(cluster.CheckResize());
  EXPECT_EQ(cluster.alive(), std::set{0});
  EXPECT_EQ(cluster.coordinator.ExpertBytes(0), ScriptedCluster::kExperts);
}

TEST(Coordinator, KeepsTheOnlyReplicaThatServesWhenTheOtherStaysDead) {
  for (const bool death_is_noticed_late : {false, true}) {
    ScriptedCluster cluster(2, {.restart_workers = false});
    if (!death_is_noticed_late) cluster.Kill(0);
    cluster.coordinator.Resize(1);
    if (death_is_noticed_late) cluster.Freeze(0);
    cluster.Run(Seconds(65));
    EXPECT_THROW(cluster.CheckResize(), RankError);
    EXPECT_EQ(cluster.alive(), std::set{1});
    EXPECT_TRUE(cluster.coordinator.can_serve());
  }
}

TEST(Coordinator, LetsASurvivorLoadBeforeANewcomerOfItsHost) {
  ScriptedCluster cluster(2);
  cluster.holds_loads = true;
  cluster.Kill(1);
  cluster.Run(Seconds(1));
  ASSERT_EQ(cluster.start_times.size(), 1U);
  EXPECT_EQ(cluster.loading, std::vector{0});
  cluster.coordinator.Receive(0, Loaded{});
  cluster.Run(Seconds(0.1));
  EXPECT_EQ(cluster.loading, (std::vector{0, 1}));
}

TEST(Coordinator, RefusesToShrinkWhenTheExpertsReallyDoNotFit) {
  ScriptedCluster cluster(2, {}, /*room=*/ScriptedCluster::kExperts - 1);
  cluster.Kill(0);
  cluster.coordinator.Resize(1);
  cluster.Run(Seconds(1));
  EXPECT_THROW(cluster.CheckResize(), OutOfMemoryError);
  EXPECT_TRUE(cluster.coordinator.settled());
  EXPECT_EQ(cluster.alive(), (std::set{0, 1}));
}

TEST(Coordinator, ReplacesAFrozenReplacementBeforeRequestsGiveUp) {
  // A worker that has sent a heartbeat is missed after heartbeat_timeout. Others get 15 s, and then 30.
  for (const auto& [freeze, seconds] :
       {std::pair(Start::kFreezesAfterABeat, 5), {Start::kFreezesAtOnce, 46}}) {
    ScriptedCluster cluster(1);
    cluster.next_starts = {freeze, freeze};
    cluster.Kill(0);
    cluster.coordinator.Add({1, {5}, 1, SamplingParams{.max_tokens = 1}});
    cluster.Run(Seconds(seconds));
    const std::vector<Output> outputs = cluster.coordinator.TakeOutputs();
    ASSERT_EQ(outputs.size(), 1U);
    EXPECT_EQ(outputs[0].finish_reason, FinishReason::kLength) << outputs[0].error;
    EXPECT_EQ(cluster.start_times.size(), 3U);
  }
}

TEST(Coordinator, RequestsOutlastAReplacementThatBeatsButNeverArrives) {
  ScriptedCluster cluster(1);
  cluster.next_starts = {Start::kOnlyBeats};
  cluster.Kill(0);
  cluster.coordinator.Add({1, {5}, 1, SamplingParams{.max_tokens = 1}});
  cluster.Run(Seconds(61));
  EXPECT_EQ(cluster.start_times.size(), 1U);  // It may only be slow.
  cluster.Kill(0);                            // As Cluster does after 60 s without an answer.
  cluster.Run(Seconds(1));
  EXPECT_EQ(cluster.coordinator.TakeOutputs().at(0).finish_reason, FinishReason::kLength);
}

TEST(Coordinator, GivesALostRanksExpertsToASurvivorThatCanLoad) {
  ScriptedCluster cluster(3, {.restart_workers = false});
  cluster.cannot_load = {1};
  cluster.Kill(0);
  cluster.Run(Seconds(0.5));
  EXPECT_TRUE(cluster.coordinator.can_serve());
  EXPECT_EQ(cluster.alive(), (std::set{1, 2}));
  EXPECT_EQ(cluster.coordinator.ExpertBytes(2), 3);
}

TEST(Coordinator, NamesAFailedLoadOnceAndTriesAgain) {
  ScriptedCluster cluster(2, {.restart_workers = false});
  cluster.cannot_load = {1};
  cluster.Kill(0);
  cluster.coordinator.Add({1, {5}, 1, SamplingParams{.max_tokens = 1}});
  cluster.Run(Seconds(62));
  const std::string error = cluster.coordinator.TakeOutputs().at(0).error;
  EXPECT_NE(error.find("no rank can load 2 experts"), std::string::npos) << error;
  EXPECT_TRUE(error.ends_with("keeps those that it has: no file")) << error;
  EXPECT_EQ(cluster.faults.size(), 1U);
  cluster.cannot_load = {};
  cluster.Run(Seconds(60));
  EXPECT_TRUE(cluster.coordinator.can_serve());
}

TEST(Coordinator, ComputesACorruptedStepAgainAndEvictsOnlyARankThatIsAlwaysInvolved) {
  ScriptedCluster cluster(3, {.restart_workers = false});
  for (const RequestId id : {1, 2, 3}) {
    cluster.corruptions = {{0, 1}, {1, 2}, {2, 1}};
    if (id == 3) cluster.corruptions.emplace_back(1, 0);
    cluster.coordinator.Add({id, {5}, 1, SamplingParams{.max_tokens = 1}});
    cluster.Run(Seconds(1));
    EXPECT_EQ(cluster.coordinator.TakeOutputs().at(0).token_ids, std::vector{7});
    EXPECT_EQ(cluster.alive(), (id == 3 ? std::set{0, 2} : std::set{0, 1, 2}));
  }
  EXPECT_EQ(cluster.coordinator.stats().checksum_errors, 10);
}

TEST(Supervisor, CallsOnlyOneSpareForAVacancy) {
  Membership membership({{0, 0}, {.stage = 0}, {.stage = 0}}, /*local_ranks=*/0);
  Supervisor supervisor(SupervisorConfig::For({}), membership);
  for (int rank = 0; rank < 3; ++rank) {
    membership[rank].state = RankSlot::State::kUp;
    membership[rank].worker = {WorkerInfo::Kind::kRemote};
  }
  supervisor.Vacate(0, "was killed");
  const std::vector<Supervisor::Action> actions = supervisor.Tick(Seconds(1));
  ASSERT_EQ(actions.size(), 1U);
  EXPECT_EQ(actions[0].kind, Supervisor::Action::Kind::kCallSpare);
  supervisor.Vacate(actions[0].rank, "has moved");
  EXPECT_EQ(supervisor.Join(WorkerInfo::Kind::kRemote), 0);
  supervisor.Vacate(0, "has too little memory");
  EXPECT_TRUE(supervisor.Tick(Seconds(100)).empty());
}

TEST(Coordinator, DoublesTheDelayOfRestartsUpToThirtySeconds) {
  ScriptedCluster cluster(1);
  cluster.next_starts.assign(11, Start::kCrashes);
  cluster.Kill(0);
  cluster.Run(Seconds(150));
  ASSERT_EQ(cluster.start_times.size(), 12U);
  for (int i = 1; i < 12; ++i)
    EXPECT_NEAR(cluster.start_times[i] - cluster.start_times[i - 1], std::min(0.1 * (1 << i), 30.0), 0.02);
  EXPECT_TRUE(cluster.coordinator.settled());
}

}  // namespace
}  // namespace moiety::test
