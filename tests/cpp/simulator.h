#pragma once

#include <deque>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "base/mix.h"
#include "engine/coordinator/coordinator.h"
#include "simulated_store.h"

namespace moiety::test {

// The unit of simulated time.
inline constexpr Seconds kTick{0.05};
inline constexpr ModelLimits kLimits{.max_tokens = 24, .max_sequences = 5, .max_draft = 6};
inline constexpr int kMaxLength = 5 * kPageTokens;
inline constexpr int kVocabulary = 61;

// A "model" whose next token depends on every earlier one, so that any wrong page shows.
inline std::uint64_t Extend(std::uint64_t context, TokenId token) { return Mix(context + token); }
inline TokenId NextToken(std::uint64_t context) { return static_cast<TokenId>(context % kVocabulary); }

// Returns the mask that allows only this token.
inline TokenMask Only(TokenId token) {
  TokenMask mask(token / 8 + 1);
  mask.back() = 1 << token % 8;
  return mask;
}

// Defects that a test can plant between the coordinator and its workers, to show that they are found.
enum class Bug {
  kNone,
  kNoEpochCheckOnResults,  // A late result passes for that of the latest step.
  kNoEpochCheckOnReports,  // A late report of a broken step passes for one of the present epoch.
  kEarlyLoadedAck,         // A worker claims weights that it does not have yet.
  kNoDigests,              // A worker does not report what it has loaded.
  kStateInPlace,           // A worker also writes a chunk's new state over the one that it read.
  kWindowTooWide,          // A worker's window is wider than the coordinator thinks.
  kLookaheadInPlace,       // An MTP head drafts in the state at the chunk's end, and not in one of its own.
  kRestoreIsSkipped,       // A worker claims to have filled blocks that it has left as they were.
};

// A simulation that runs the real Coordinator among fake callers, workers, links and faults. A seed fixes all
// of it.
class Simulation {
 public:
  // The counts of how often each code path was taken, which show that the runs reach it.
  struct Tally {
    std::int64_t tokens = 0;
    std::int64_t failovers = 0;
    std::int64_t failovers_in_recovery = 0;
    std::int64_t replays = 0;
    std::int64_t preemptions = 0;
    std::int64_t stale_results = 0;
    std::int64_t freed_shards = 0;
    std::int64_t cached_tokens = 0;
    std::int64_t resumed_from_snapshots = 0;
    std::int64_t passed_window_pages = 0;
    std::int64_t restarts = 0;
    std::int64_t frozen_starts = 0;
    std::int64_t spares_called = 0;
    std::int64_t dropped_slots = 0;
    std::int64_t resizes = 0;
    std::int64_t shrinks_in_recovery = 0;
    std::int64_t failed_loads = 0;
    std::int64_t refused_loads = 0;
    std::int64_t checksum_errors = 0;
    std::int64_t accepted_tokens = 0;
    std::int64_t rejected_tokens = 0;
    std::int64_t replayed_inputs = 0;
    std::int64_t mtp_drafts = 0;
    std::int64_t restored_tokens = 0;
    std::int64_t restored_with_snapshots = 0;
    std::int64_t lost_items = 0;
  };

  Simulation(int seed, Bug bug);

  // Runs the simulation and adds to the tally. Returns the first violated invariant, or an empty string.
  std::string Run(Tally& tally);

 private:
  enum class Fault {
    kCrash,
    kFreeze,
    kDelay,
    kDeaf,
    kMute,
    kStuck,
    kCutLink,
    kExtraWorker,
    kResize,
    kCorruption,
    kBadCheckpoint
  };

  // One direction of a control connection.
  struct Wire {
    std::deque<std::pair<int, Message>> messages;  // With their times of arrival.
    int blocked_until = 0;

    void Put(int due, Message message);
    std::optional<Message> Take(int now);
  };

  // The stand-in for one position's entry in a block of a page. A block of a state has one, with no token.
  struct KvEntry {
    TokenId token = 0;
    std::uint64_t context = 0;  // A hash of the tokens before it.
    bool prompt_form = false;
    int part = 0;  // The group and the block of the page or the state that it was written as.

    bool operator==(const KvEntry&) const = default;
  };

  // A simulated worker: its connections, injected faults, weights and KV cache.
  struct Worker {
    Role role;
    WorkerInfo::Kind kind;
    std::optional<int> arrives_at;  // Set while the worker starts.
    Wire in;
    Wire out;
    Wire beats;
    Wire echoes;  // Repeats some results much later, as no real connection does.
    int frozen_until = 0;
    bool stuck = false;
    bool faulty = false;  // The worker may be evicted.
    std::set<int> cut_off_from;
    bool meets_corruption = false;  // In its next step, a peer's message fails its checksum.
    std::uint32_t reported = 0;     // The latest epoch in which it has reported that.
    int bad_files_until = 0;        // Until then, a load fails or brings other weights.

    std::vector<KvEntry> cache;
    std::set<ExpertShard> shards;
    std::optional<std::pair<int, Load>> loading;  // With the time when it ends.
    Loaded pending_load;
    bool pending_load_is_bad = false;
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
  CacheLayout MakeCacheLayout();
  CoordinatorConfig MakeConfig();
  Worker* At(int rank);

  void AddRequest();
  void Inject(Fault fault);
  void Resize();
  void CheckResize(const std::exception_ptr& error);
  Worker& Start(int rank, WorkerInfo::Kind kind);
  // Starts a worker that takes some ticks to arrive, and may freeze on the way.
  void StartSlowly(int rank, WorkerInfo::Kind kind);
  void Arrive(int rank, Worker& worker);
  void BringRemoteWorkers();
  void Execute(Coordinator::Command command);
  void Coordinate();
  // Sends a request's next mask, with a draft that may go wrong at any token.
  void Allow(RequestId id);
  void Check(const Output& output);

  void Work(int rank, Worker& worker);
  void FinishLoad(Worker& worker, const Load& load);
  // Handles a message from the coordinator. Returns false if the worker has to wait for a peer.
  bool Handle(int rank, Worker& worker, const Message& message);
  // Returns the bytes of a block on a rank with this role. They differ, so that a mix-up of ranks shows.
  static std::int64_t BlockBytes(const Role& role) {
    return sizeof(KvEntry) * kPageTokens + 2 * role.stage + role.slice;
  }
  void ReadBlocks(Worker& worker, const ReadCache& read);
  void WriteBlocks(Worker& worker, const WriteCache& write);
  bool Compute(int rank, Worker& worker, const StepPlan& plan);
  // Reads and writes the worker's cache as a chunk's layers would. Returns the context after each position.
  std::vector<std::uint64_t> ComputeChunk(Worker& worker, const Chunk& chunk);
  // Overwrites all that an MTP head may overwrite when it drafts this many tokens after the chunk.
  void LookAhead(Worker& worker, const Chunk& chunk, int mtp_drafts);
  ChunkResult Sample(const SampleRequest& request, std::span<const std::uint64_t> contexts);
  KvEntry& Paged(Worker& worker, const Chunk& chunk, int group, int block, int position);
  void CheckRoutes(int rank, const Worker& worker);

  std::mt19937 random_;
  Bug bug_;
  int replicas_ = 1;
  int now_ = 0;
  SimulatedStore store_{now_, [this](int end) { return Below(end); }};
  CoordinatorConfig config_;
  std::unique_ptr<Coordinator> coordinator_;
  bool resizing_ = false;
  std::uint32_t epoch_ = 0;
  std::uint64_t latest_step_ = 0;
  std::int64_t steps_at_corruption_ = 0;

  std::map<int, Worker> workers_;                      // By rank.
  std::multimap<int, WorkerInfo::Kind> joins_;         // The remote workers on their way, by time of arrival.
  std::map<int, int> left_at_;                         // By rank, when its last worker was evicted.
  std::map<int, int> deaths_;                          // By rank, when its crash is noticed.
  std::map<RequestId, std::vector<TokenId>> missing_;  // Each request's expected tokens that are yet to come.
  std::map<std::tuple<std::uint64_t, int, int>, std::uint64_t> contexts_;  // By step, replica and chunk.
  std::map<std::pair<std::uint64_t, int>, LayerRoutes> routes_;            // By step and layer.
  std::vector<std::vector<TokenId>> texts_;  // Each request's prompt and answer, for later ones to repeat.
  std::map<RequestId, int> masks_;           // For each request that needs masks, when the next is sent.
  RequestId last_request_ = 0;
  Tally tally_;
  std::string violation_;
};

}  // namespace moiety::test
