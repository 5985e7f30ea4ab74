#pragma once

#include <deque>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "engine/coordinator/coordinator.h"

// The production coordinator, in a world of made-up workers, links and faults. A seed fixes all of it.

namespace moiety::test {

// Defects that a test can plant between the coordinator and its workers, to show that they are found.
enum class Bug {
  kNone,
  kNoEpochCheckOnResults,  // A late result passes for that of the latest step.
  kNoEpochCheckOnReports,  // A late report of a broken step passes for one of the present epoch.
  kEarlyLoadedAck,         // A worker claims weights that it does not have yet.
};

class Simulation {
 public:
  struct Tally {
    std::int64_t tokens = 0;
    std::int64_t failovers = 0;
    std::int64_t failovers_in_recovery = 0;
    std::int64_t replays = 0;
    std::int64_t preemptions = 0;
    std::int64_t stale_results = 0;
    std::int64_t freed_shards = 0;
    std::int64_t cached_tokens = 0;
  };

  Simulation(int seed, Bug bug);

  // Returns the first broken promise, or nothing. It adds to the tally.
  std::string Run(Tally& tally);

 private:
  enum class Fault { kCrash, kFreeze, kDelay, kDeaf, kMute, kStuck, kCutLink, kExtraWorker, kResize, kCount };

  // One direction of a control connection.
  struct Wire {
    std::deque<std::pair<int, Message>> messages;  // With their times of arrival.
    int blocked_until = 0;

    void Put(int due, Message message);
    std::optional<Message> Take(int now);
  };

  // What stands for a position's keys and values.
  struct Slot {
    TokenId token = 0;
    std::uint64_t context = 0;  // A hash of the tokens before it.
    bool prompt_form = false;
  };

  struct Worker {
    Role slot;
    Wire in;
    Wire out;
    Wire beats;
    Wire echoes;  // Repeats some results much later, as no real connection does.
    int frozen_until = 0;
    bool stuck = false;
    bool faulty = false;  // It may be evicted.
    std::set<int> cut_off_from;

    std::vector<Slot> cache;
    std::set<ExpertShard> shards;
    std::optional<std::pair<int, Load>> loading;  // With the time when it ends.
    bool has_weights = false;

    std::deque<Message> queue;
    Form form;
    std::uint32_t abandoned = 0;
    std::vector<LayerRoutes> routes;
    std::uint64_t started_step = 0;
    Heartbeat beat;
  };

  int Below(int end) { return std::uniform_int_distribution(0, end - 1)(random_); }
  void Require(bool holds, const std::string& promise);
  CoordinatorConfig MakeConfig();
  Worker* At(int rank);

  void AddRequest();
  void Inject(Fault fault);
  void Resize();
  void Join(int rank);
  void Coordinate();
  void Check(const Output& output);

  void Work(int rank, Worker& worker);
  // Returns false if it has to wait.
  bool Obey(int rank, Worker& worker, const Message& message);
  bool Compute(int rank, Worker& worker, const StepPlan& plan);
  void CheckRoutes(int rank, const Worker& worker);

  std::mt19937 random_;
  Bug bug_;
  int replicas_ = 1;
  CoordinatorConfig config_;
  std::unique_ptr<Coordinator> coordinator_;
  int now_ = 0;
  std::uint32_t epoch_ = 0;
  std::uint64_t latest_step_ = 0;

  std::map<int, Worker> workers_;  // By rank.
  std::map<int, int> joins_;       // By rank, when its next worker comes.
  std::map<int, int> deaths_;      // By rank, when its crash is noticed.
  std::map<RequestId, std::vector<TokenId>> missing_;
  std::map<std::tuple<std::uint64_t, int, int>, std::uint64_t> contexts_;  // By step, replica and chunk.
  std::map<std::pair<std::uint64_t, int>, LayerRoutes> routes_;            // By step and layer.
  std::vector<std::vector<TokenId>> texts_;  // Each request's prompt and answer, for later ones to repeat.
  std::map<RequestId, int> masks_;           // For the requests that need masks, when the next comes.
  RequestId last_request_ = 0;
  Tally tally_;
  std::string violation_;
};

}  // namespace moiety::test
