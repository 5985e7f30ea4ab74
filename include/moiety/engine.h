#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moiety/error.h"
#include "moiety/request.h"

/// The inference engine, its options, and what it reports.

namespace moiety {

inline constexpr int kDefaultMasterPort = 29501;
inline constexpr double kDefaultJoinTimeout = 60;
inline constexpr double kDefaultPrefillStepSeconds = 0.35;

/// The settings of speculative decoding. They change no token and no log-probability, only the speed.
struct SpeculativeConfig {
  /// Where drafts come from. "ngram": what followed the same tokens earlier in the request. "suffix": that,
  /// or in a recent reply to any request. "mtp": the checkpoint's multi-token prediction head. "auto" is
  /// "suffix", or without prefix caching "ngram".
  std::string method = "auto";
  std::optional<int> num_speculative_tokens;  ///< The longest draft. 0 turns drafts off.
  bool adaptive = true;  ///< False checks every proposed token, whether or not that pays.
};

/// The settings of an Engine: its model, parallel layout, precision, limits and fault tolerance.
struct EngineOptions {
  std::filesystem::path model;  ///< A folder with config.json and safetensors files, or a GGUF file.

  /// The layout. An unset size is 1, except that with all four unset there is a tensor-parallel rank for each
  /// NUMA node, and that `expert_parallel_size` follows `data_parallel_size`.
  std::optional<int> data_parallel_size;  ///< Replicas. Each runs attention for its own requests.
  /// Ranks that share a replica's heads, dense FFNs and vocabulary.
  std::optional<int> tensor_parallel_size;
  std::optional<int> pipeline_parallel_size;  ///< Stages, each with some of the layers.
  std::optional<int> expert_parallel_size;  ///< Groups per stage. An expert is sliced over one group's ranks.
  int expert_only_ranks = 0;                ///< Further ranks to start with, which hold only experts.
  std::optional<int> threads;               ///< Per rank. Unset: its host's cores, shared out.
  std::string overlap = "auto";             ///< Whether steps are cut into two micro-batches: or "on", "off".

  /// Where workers on other hosts join. With neither set, and all ranks local, the engine does not listen.
  std::optional<std::string> master_addr;  ///< Unset: loopback. Any other needs MOIETY_CLUSTER_KEY.
  std::optional<int> master_port;
  /// The ranks that the engine starts itself. Unset: all, but no expert-only one if it has an address.
  std::optional<int> local_ranks;
  double join_timeout = kDefaultJoinTimeout;  ///< Seconds to wait for the other ranks to join.
  bool allow_mixed_isa = false;               ///< Lets instruction sets differ, and so gives up "same bits".

  std::string device = "cpu";  ///< Or "cuda": a host's ranks take its GPUs in turn.
  /// With "cuda": only expert-only ranks hold routed experts, and they use their CPUs. If `expert_only_ranks`
  /// is 0, each stage gets one for each NUMA node.
  bool cpu_moe = false;

  std::string dtype = "auto";  ///< "auto" or "float32".
  /// "int3", "int4", "int5", "int8" or "fp8", while loading. The name of a stored format, such as "awq", only
  /// requires a checkpoint that is quantised.
  std::optional<std::string> quantization;
  std::string activation_dtype = "auto";  ///< "fp8" rounds the inputs of FP8 weights to FP8.
  std::string dispatch_dtype = "auto";    ///< "fp8" or "int8" halves the rows that go to the experts.
  std::string kv_cache_dtype = "auto";    ///< "fp8" halves the cache.

  std::optional<int> max_model_len;  ///< Unset: the model's limit, or what the KV cache holds if less.
  int max_num_seqs = 64;             ///< Per replica.
  int max_num_batched_tokens = 512;  ///< Per replica and step.
  /// Per rank. Unset: up to half of the memory that the weights leave, committed as it is used.
  std::optional<std::int64_t> kv_cache_memory_bytes;
  bool enable_prefix_caching = true;  ///< Keeps KV pages for later requests that start with the same tokens.

  double heartbeat_timeout = 2.0;  ///< Seconds of silence after which a rank is evicted.
  double recovery_timeout = 60;    ///< Seconds for which requests wait when the survivors are not enough.
  bool restart_workers = true;     ///< Applies to the workers that the engine started.
  /// Copies of each expert, on different ranks, and on different hosts where there are any.
  int expert_copies = 1;
  int num_redundant_experts = 0;  ///< Further copies per layer, for the hottest experts.
  bool enable_eplb = false;       ///< Moves experts in the background, to even out the ranks' load.
  int eplb_interval = 1000;       ///< Steps between two checks of the ranks' load.

  /// The options from here to `num_layers` are for benchmarks.
  std::optional<std::filesystem::path> trace;  ///< Gets a timeline of all ranks, for Perfetto.
  std::string routing = "model";               ///< "balanced" or "random" replaces the router's choice.
  /// "dummy" generates dummy weights, and needs only config.json or a GGUF file's headers.
  std::string load_format = "auto";
  std::optional<int> num_layers;  ///< Loads only this many layers, from the first.

  /// The `moiety-worker` program. Empty: look beside the running program, then where `find_package` found it,
  /// then on PATH.
  std::filesystem::path worker_path;

  /// End tokens beyond those that the model's settings name, such as the tokenizer's.
  std::vector<TokenId> extra_end_tokens;

  SpeculativeConfig speculative_config;

  /// The routed experts that a rank keeps in memory. It reads the others from disk when a token wants them.
  /// Unset: all of its own.
  std::optional<std::int64_t> expert_memory_bytes;
  /// A folder, on each worker's host, that keeps packed weights so that they load sooner the next time.
  std::optional<std::filesystem::path> weight_cache_dir;
  /// A folder that keeps KV pages beyond the life of a rank and of the engine. Its files reveal the prompts.
  std::optional<std::filesystem::path> kv_cache_dir;
  std::int64_t kv_cache_dir_bytes = 20'000'000'000;  ///< What that folder may hold.

  /// The time that a step should take at most while it has a prompt's chunk and another request's stream
  /// waits for it. 0 keeps whole chunks. Unset: kDefaultPrefillStepSeconds, or 0 with `expert_memory_bytes`.
  std::optional<double> prefill_step_seconds;
  /// Requests without a seed get theirs from this one, by their order. Unset: at random.
  std::optional<std::uint64_t> seed;
  std::string hf_overrides;  ///< A JSON object whose members replace those of config.json. Or empty.
};

/// Every field of EngineOptions. The Python bindings are made from this list, and do not compile if it lacks
/// a field.
#define MOIETY_ENGINE_OPTIONS(X)                                                                             \
  X(model), X(data_parallel_size), X(tensor_parallel_size), X(pipeline_parallel_size),                       \
      X(expert_parallel_size), X(expert_only_ranks), X(threads), X(overlap), X(master_addr), X(master_port), \
      X(local_ranks), X(join_timeout), X(allow_mixed_isa), X(device), X(cpu_moe), X(dtype), X(quantization), \
      X(activation_dtype), X(dispatch_dtype), X(kv_cache_dtype), X(max_model_len), X(max_num_seqs),          \
      X(max_num_batched_tokens), X(kv_cache_memory_bytes), X(enable_prefix_caching), X(heartbeat_timeout),   \
      X(recovery_timeout), X(restart_workers), X(expert_copies), X(num_redundant_experts), X(enable_eplb),   \
      X(eplb_interval), X(trace), X(routing), X(load_format), X(num_layers), X(worker_path),                 \
      X(extra_end_tokens), X(speculative_config), X(expert_memory_bytes), X(weight_cache_dir),               \
      X(kv_cache_dir), X(kv_cache_dir_bytes), X(prefill_step_seconds), X(seed), X(hf_overrides)

/// Called at least ten times a second while weights load, on the thread that constructs the engine.
/// An exception from it stops the load and leaves the constructor.
using LoadProgress = std::function<void(std::int64_t loaded_bytes, std::int64_t total_bytes)>;

enum class RankState { kLoading, kUp, kDown };

/// A rank's place in the parallel layout.
struct RankRole {
  int stage = 0;
  std::optional<int> replica;  ///< Unset for a rank that holds only experts.
  int slice = 0;               ///< The rank's index within its tensor group.
};

/// The current state of one rank.
struct RankInfo {
  int rank = 0;
  RankRole role;
  std::string host;
  int pid = 0;
  RankState state = RankState::kLoading;
  int threads = 0;
  std::string kernels;  ///< The instruction set in use, such as "avx2" or "sm_90".
  double speed = 1;     ///< Measured speed, relative to the cluster's median worker.
  std::int64_t weight_bytes = 0;
  std::int64_t kv_cache_bytes = 0;
  std::int64_t expert_rows = 0;  ///< Rows that the rank's experts have computed so far.
};

/// The engine's totals since it started, and its load now.
struct EngineStats {
  std::int64_t steps = 0;
  std::int64_t computed_tokens = 0;  ///< Without the positions of rejected draft tokens.
  std::int64_t generated_tokens = 0;
  std::int64_t preemptions = 0;
  std::int64_t experts_touched = 0;    ///< Experts that got at least one token, summed over layers and steps.
  std::int64_t overlapped_steps = 0;   ///< Steps that were cut into two micro-batches.
  std::int64_t failovers = 0;          ///< Ranks that were lost while they served.
  std::int64_t replayed_requests = 0;  ///< Requests that lost their replica, and were computed again.
  std::int64_t prompt_tokens = 0;      ///< Prompt tokens of the requests that have begun to run.
  std::int64_t cached_tokens = 0;      ///< Prompt tokens that the prefix cache had.

  int running_requests = 0;
  int waiting_requests = 0;
  double kv_cache_usage = 0;  ///< The share of the replicas' caches that requests hold.

  /// Messages between hosts that failed their checksum. Their steps were computed again.
  std::int64_t checksum_errors = 0;

  std::int64_t drafts = 0;  ///< Drafts that were checked.
  std::int64_t draft_tokens = 0;
  std::int64_t accepted_tokens = 0;
  std::vector<std::int64_t> accepted_tokens_per_position;  ///< By place in the draft.

  /// With `expert_memory_bytes`: the expert slices that a step found in memory, and those that it had to
  /// read.
  std::int64_t expert_hits = 0;
  std::int64_t expert_misses = 0;
  std::int64_t expert_bytes_read = 0;  ///< For the misses, from the checkpoint or the weight cache.

  /// With `weight_cache_dir`: the expert slices, and ranks' other weights, that were there and that were not.
  std::int64_t weight_cache_hits = 0;
  std::int64_t weight_cache_misses = 0;
  std::int64_t weight_cache_bytes_read = 0;

  std::int64_t restored_tokens = 0;  ///< Positions that came from `kv_cache_dir`, and were not computed.
  std::int64_t kv_bytes_read = 0;
  std::int64_t kv_bytes_written = 0;
  std::int64_t kv_bytes_on_disk = 0;  ///< What `kv_cache_dir` holds now.
};

/// A record of the loss of a rank, or of a fault that it survived: a failed load or a corrupted message.
struct RankFailure {
  std::chrono::system_clock::time_point time;
  int rank = 0;
  std::string reason;
};

/// A summary of whether the engine can serve, and of what has failed.
struct EngineHealth {
  bool serving = false;               ///< Whether requests can advance.
  int uncovered_experts = 0;          ///< Experts that no rank has loaded whole, summed over the layers.
  std::vector<RankFailure> failures;  ///< The latest failures, oldest first.
};

/// One rank's part of a ModelPlan: its layers, its experts and its memory.
struct RankPlan {
  int rank = 0;
  int host = 0;
  RankRole role;
  int first_layer = 0;
  int last_layer = 0;
  int expert_slices = 0;  ///< Expert slices that the rank holds, over all layers.
  std::int64_t weight_bytes = 0;
  std::int64_t kv_cache_bytes = 0;
  std::int64_t working_bytes = 0;
  bool loss_is_survivable = false;  ///< Whether the other ranks can go on without loading anything.
};

/// The bytes that one token sends between ranks, if every expert is as likely as any other.
struct WireBytes {
  double dispatch = 0;
  double combine = 0;
  double all_reduce = 0;
  double pipeline = 0;
};

/// The result of `Engine::Plan`: what a model needs under a layout.
struct ModelPlan {
  std::int64_t parameters = 0;
  std::int64_t active_parameters = 0;  ///< Without the routed experts that a token does not visit.
  int expert_slices = 1;               ///< Slices per expert.
  std::int64_t kv_cache_tokens = 0;    ///< Per replica.
  WireBytes wire_bytes_per_token;
  std::vector<RankPlan> ranks;
  /// By host: whether the other hosts can go on without loading anything.
  std::vector<bool> survives_loss_of_host;
  /// The part of `parameters` that stays in the checkpoint's files, and is in no rank's `weight_bytes`.
  std::int64_t mapped_parameters = 0;

  std::int64_t expert_bytes = 0;  ///< One copy of all routed experts.
  /// With `expert_memory_bytes`, if every expert is as likely as any other: the share of a token's experts
  /// that are in memory, and the bytes that all ranks together read for the others.
  double expert_hit_rate = 1;
  double disk_bytes_per_token = 0;
  std::int64_t kv_cache_dir_tokens = 0;  ///< The positions that `kv_cache_dir` can hold.

  /// What the ranks' `kv_cache_bytes` are for: this many sequences of this length on each replica.
  int sequences = 0;
  int context = 0;
  /// Why the model does not fit in the hosts' memory. Empty if it does, or if that memory was not given.
  std::string shortfall;
  std::optional<std::int64_t> advised_expert_memory_bytes;  ///< With a shortfall: a value that ends it.
  /// A host's memory bandwidth over this is the tokens/s of one stream at a short context. It sums what the
  /// busiest rank of each stage reads for a token, times the ranks that share its host.
  double decode_bytes_per_token = 0;
};

/// A prompt to continue, and how to sample the continuation.
struct Request {
  std::vector<TokenId> prompt;
  SamplingParams params;
  /// In place of `prompt`: for each position, a row of `Engine::hidden_size()` as the embedding table has
  /// them.
  std::vector<float> prompt_embeds;
  /// If set, the mask for the first token. Each later token then waits for `Engine::Allow`.
  std::optional<TokenMask> allowed;
  /// For checking an MTP head: `Output::logits` gets the head's row for each token that it drafts.
  bool draft_logits = false;
  /// The tokens of `prompt` from this one on count as generated, so that a reply is scored or resumed with
  /// the bits that it was sampled with. `max_tokens` and `min_tokens` count only new tokens.
  std::optional<int> prompt_len;
  /// Requests share cached prefixes, and draft from each other's replies, only if their salts are equal.
  std::string cache_salt;
};

/// An inference engine that runs a model on worker processes: token ids in, token ids out. Every method is
/// thread-safe.
class Engine {
 public:
  /// Checks the checkpoint and the memory, starts the ranks, and returns once they have loaded.
  explicit Engine(const EngineOptions& options, const LoadProgress& on_progress = {});
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Makes those of the constructor's checks that need only config.json, or a GGUF file's headers: worth
  /// calling before a download of the weights.
  static void CheckConfig(const EngineOptions& options);

  /// Returns what the layout needs on equal workers, with the ranks shared out in order over `hosts`. Needs
  /// only config.json, or a GGUF file's headers. The KV cache is `kv_cache_memory_bytes`, else
  /// `max_num_seqs` times `max_model_len`, else one sequence as long as the model allows. With `host_memory`,
  /// it is no more than the engine would take there, and if the model does not fit, it is one sequence.
  static ModelPlan Plan(EngineOptions options, int hosts = 1, std::optional<std::int64_t> host_memory = {});
  /// Returns the bytes of memory that ranks on this host could use now.
  static std::int64_t HostMemory();
  /// Returns the bytes a second at which this host's CPUs read weights in decode. Takes about a second.
  /// `threads` defaults to all cores.
  static double MeasureBandwidth(std::optional<int> threads = {});

  /// Throws the InvalidArgumentError that Submit would throw for a request with these parameters.
  void CheckParams(const SamplingParams& params) const;

  /// Queues all of the requests, or throws InvalidArgumentError and queues none. When requests have to wait,
  /// each call's get an equal share of the places.
  std::vector<RequestId> Submit(std::vector<Request> requests);

  /// Queues a request for the logits at every position of `tokens`. Positions from `prompt_len` on are
  /// computed as generated ones are.
  RequestId SubmitLogits(std::vector<TokenId> tokens, std::optional<int> prompt_len = {});

  /// Returns the new output of those of `ids` that have any, waiting up to `timeout` for some. A request's
  /// id is valid until its finished output has been returned. Throws if the engine has been closed.
  std::vector<Output> Poll(std::span<const RequestId> ids, std::chrono::milliseconds timeout);

  /// Returns the new output of all requests, waiting up to `timeout` for some. For a caller that has the
  /// engine to itself.
  std::vector<Output> PollAll(std::chrono::milliseconds timeout);

  /// Limits the next token of a request that came with `Request::allowed`. Call it once after each token that
  /// does not finish the request. Until then the request keeps its place; the others wait 20 ms at most.
  void Allow(RequestId id, TokenMask allowed);

  /// As Allow, with a draft of the next tokens: `Output::draft`, or any other guess. `masks` has the next
  /// token's mask, and then the one that holds after each token of the draft. The next output may have
  /// several tokens, and is answered by one call.
  void AllowDraft(RequestId id, std::vector<TokenMask> masks, std::vector<TokenId> draft);

  /// Drops a request and its unread output. An id that is no longer valid is ignored.
  void Cancel(RequestId id);

  /// Has later requests find nothing in memory that earlier ones have left. `kv_cache_dir` stays as it is.
  void ResetPrefixCache();

  /// Submits one request and waits for all of its output.
  Output Generate(Request request);

  /// Adds or drains replicas while requests go on, and returns when that is done. New ranks are started here
  /// if all others were, and else awaited for `join_timeout`. An exception from `on_wait` ends only the wait.
  void Resize(int data_parallel_size, const std::function<void()>& on_wait = {});

  int vocab_size() const;
  int hidden_size() const;
  int max_model_len() const;
  int max_draft_tokens() const;  ///< 0 if drafts are off.
  const std::string& model_type() const;
  const std::vector<TokenId>& end_tokens() const;
  std::vector<RankInfo> ranks() const;
  EngineStats stats() const;
  EngineHealth health() const;
  /// Returns the number of tokens routed to each expert, by layer; a dense layer has no entries. Ranks report
  /// the counts with a step, a few times a second.
  std::vector<std::vector<std::int64_t>> expert_load() const;

  /// Ends the ranks. The destructor does the same.
  void Close();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace moiety
