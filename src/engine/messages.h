#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "checkpoint/fingerprint.h"
#include "engine/layout.h"
#include "engine/step.h"
#include "moe/balance.h"

// The control messages between the coordinator (right) and a worker (left). Each side takes them in order.
//
//   Joining    Hello -> Welcome, Offer -> Probe, Probed -> Setup
//   Loading    <- Load, then LoadFailed ->, or Loaded -> and <- LoadVerdict; at any time, beside the steps
//   An epoch   <- Form, some rounds of Gather, Formed ->
//   Serving    <- Routes, whenever they change; <- StepPlan, StepResult, Broken or Corrupted ->
//   KV on disk <- ReadCache, CacheRead ->; <- WriteCache, CacheWritten ->; between the steps, in any epoch
//
// Heartbeats flow from Welcome on. Abandon ends an epoch, and Dismissal, Rejoin or Failure the worker.

namespace moiety {

// The environment variable with the name under which a local worker connects. The name is random, so no other
// process can impersonate the worker.
inline constexpr const char* kWorkerIdVariable = "MOIETY_WORKER_ID";
// The suffix that is added to a worker's name on its heartbeat connection.
inline constexpr std::string_view kHeartbeatSuffix = "/beat";

// A worker's first message. Hello and Dismissal must never change, so that a worker of any version can be
// told that its version is wrong.
struct Hello {
  std::string version;
};

// The command to exit.
struct Dismissal {
  std::string reason;
  bool is_error = true;
};

// The command to restart and join again, in order to take another rank slot.
struct Rejoin {};

// The reply to Hello: which model to open, and how often to send heartbeats.
struct Welcome {
  ModelSource source;
  Fingerprint fingerprint;
  int heartbeat_ms = 0;
  bool wants_identities = false;
};

// A worker's description of its host, sent once it has verified the checkpoint.
struct Offer {
  std::string host_name;
  std::string host;     // Equal for workers that fail together.
  std::string machine;  // Equal for workers that share memory.
  std::string cores;    // Equal for workers of a machine that may use the same cores.
  int pid = 0;
  int launcher_rank = 0;
  bool expert_only = false;
  std::string kernels;
  std::int64_t free_memory = 0;
  std::optional<std::int64_t> memory_limit;
  std::uint64_t build = 0;       // BuildIdentity, if Welcome asked for identities.
  std::string model;             // The path of the worker's copy of the checkpoint.
  std::uint64_t checkpoint = 0;  // Its Checkpoint::Identity, likewise.
};

// The command to claim cores, threads and a device, and to report on them.
struct Probe {
  Split cores;  // The worker's share of the cores that it may use.
  std::optional<int> threads;
  bool measures_speed = false;
  std::optional<int> local_gpu_index;  // For a GPU rank: an index, unique on its machine, that picks its GPU.
  bool owns_cores = false;             // Whether no other worker was given any of those cores.
};

// The reply to Probe.
struct Probed {
  int threads = 0;
  double speed = 1;
  std::string kernels;
  std::string gpu;  // Equal for workers that share a GPU. Empty on a CPU.
  std::int64_t free_gpu_memory = 0;
};

// The end of the handshake: a worker's rank and role, and the model's layout.
struct Setup {
  int rank = 0;
  Role role;
  Layout layout;
  std::string meeting_host;  // An address whose route selects the network to the other hosts.
  bool traces = false;
};

// The command to load expert shards. A worker's first Load also loads the other weights of its role. A worker
// has at most one Load in progress.
struct Load {
  std::vector<ExpertShard> shards;
  bool urgent = true;  // The rank serves nothing meanwhile, so it may use all of its threads.
  // Whether to open the files anew. They may have been mended since the last load failed.
  bool reopens = false;
};

// A worker's reply to Load, once the weights are in memory. It does not use them before the LoadVerdict.
struct Loaded {
  WeightDigests role;   // The role's weights, apart from routed experts. Empty unless this load had them.
  ShardDigests shards;  // Empty if experts are loaded on demand.
  WeightReads reads;
};

// The command to use the weights of the last load, or to free them.
struct LoadVerdict {
  bool accepted = true;
};

// A worker's reply to a Load that it could not do. It keeps what it had. A first load ends in Failure
// instead.
struct LoadFailed {
  std::string error;
};

// The command to connect to the other ranks of a new epoch.
struct Form {
  std::uint32_t epoch = 0;
  Roles roles;
};

// One round of an all-gather through the coordinator, with which ranks set up their links. A worker sends its
// own message, and gets back every member's.
struct Gather {
  std::uint32_t epoch = 0;
  std::vector<int> members;
  std::vector<std::string> messages;
};

// A worker's reply to Form, once its links are up.
struct Formed {
  std::uint32_t epoch = 0;
};

// A rank's new routing tables, and the shards that it no longer needs.
struct Routes {
  std::vector<LayerRoutes> layers;    // By layer. Empty for the layers of other stages.
  std::vector<ExpertShard> unneeded;  // The shards to free.
};

// The command to send the contents of some of the cache's blocks.
struct ReadCache {
  std::uint64_t ticket = 0;
  std::vector<std::int32_t> blocks;
};

// The reply to ReadCache.
struct CacheRead {
  std::uint64_t ticket = 0;
  std::string bytes;
};

// The command to fill some of the cache's blocks with what a CacheRead has had.
struct WriteCache {
  std::uint64_t ticket = 0;
  std::vector<std::int32_t> blocks;
  std::string bytes;
};

// The reply to WriteCache.
struct CacheWritten {
  std::uint64_t ticket = 0;
};

// The command to drop an epoch's steps and links.
struct Abandon {
  std::uint32_t epoch = 0;
};

// A worker's report that it has lost a peer, sent in place of a StepResult or a Formed.
struct Broken {
  std::uint32_t epoch = 0;
  int lost_rank = -1;
  std::string error;  // Why `lost_rank` could not connect.
};

// A worker's report that a message from a peer has failed its checksum. The worker then waits for Abandon.
struct Corrupted {
  std::uint32_t epoch = 0;
  int sender = -1;
};

// A worker's periodic sign of life. The Watchdog looks only at whether the counters change.
struct Heartbeat {
  std::int64_t loaded_bytes = 0;
  std::uint64_t tasks = 0;  // Rises while the rank computes.
  std::uint64_t waits = 0;  // Rises while it waits for others.
  // The worker's epoch, and its latest long wait for a peer.
  std::uint32_t epoch = 0;
  int awaited_rank = -1;
  int silence_ms = 0;             // The time for which nothing has come from `awaited_rank`.
  std::int64_t cached_bytes = 0;  // Rises while a load writes to the weight cache.
};

// A worker's exception, in serialisable form.
struct Failure {
  enum class Kind { kInvalidArgument, kCheckpoint, kOutOfMemory, kOther };

  Kind kind = Kind::kOther;
  std::string message;

  static Failure From(const std::exception& error);
  [[noreturn]] void Throw(const std::string& who) const;
};

using Message =
    std::variant<Hello, Dismissal, Welcome, Offer, Probe, Probed, Setup, Load, Loaded, Form, Gather, Formed,
                 Routes, StepPlan, StepResult, Abandon, Broken, Heartbeat, Failure, Rejoin, LoadVerdict,
                 LoadFailed, Corrupted, ReadCache, CacheRead, WriteCache, CacheWritten>;

std::string Encode(const Message& message);
Message Decode(std::string_view bytes);

}  // namespace moiety
