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

namespace moiety {

struct EngineOptions {
  std::filesystem::path model;  ///< A folder with config.json and safetensors files.
  int data_parallel_size = 1;
  std::optional<int> threads;  ///< Per rank. Unset: this host's cores, shared out.

  std::string dtype = "auto";               ///< "auto" or "float32".
  std::optional<std::string> quantization;  ///< "int8" quantises while loading.

  std::optional<int> max_model_len;  ///< Unset: the model's limit, or what the KV cache holds if less.
  int max_num_seqs = 64;             ///< Per replica.
  int max_num_batched_tokens = 512;  ///< Per replica and step.
  /// Per rank. Unset: up to half of the memory that the weights leave, committed as it is used.
  std::optional<std::int64_t> kv_cache_memory_bytes;

  double heartbeat_timeout = 2.0;  ///< Seconds of silence after which a rank counts as lost.

  /// The `moiety-worker` program. Empty: look beside the running program, then on PATH.
  std::filesystem::path worker_path;
};

/// Called at least ten times a second while weights load, on the thread that constructs the engine.
/// An exception from it stops the load and leaves the constructor.
using LoadProgress = std::function<void(std::int64_t loaded_bytes, std::int64_t total_bytes)>;

enum class RankState { kLoading, kUp, kDown };

struct RankInfo {
  int rank = 0;
  std::string host;
  int pid = 0;
  RankState state = RankState::kLoading;
  int threads = 0;
  std::string kernels;  ///< The instruction set in use, such as "avx2".
  std::int64_t weight_bytes = 0;
  std::int64_t kv_cache_bytes = 0;
};

/// Totals since the engine started.
struct EngineStats {
  std::int64_t steps = 0;
  std::int64_t computed_tokens = 0;
  std::int64_t generated_tokens = 0;
  std::int64_t preemptions = 0;
  std::int64_t experts_touched = 0;  ///< Experts that got at least one token, summed over layers and steps.
};

struct Request {
  std::vector<TokenId> prompt;
  SamplingParams params;
};

/// Runs a model on worker processes: token ids in, token ids out. Every method is thread-safe.
class Engine {
 public:
  /// Checks the checkpoint and the memory, starts the ranks, and returns once they have loaded.
  explicit Engine(const EngineOptions& options, const LoadProgress& on_progress = {});
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// The constructor's checks that need only config.json: worth making before a download of the weights.
  static void CheckConfig(const EngineOptions& options);

  /// Queues all of the requests, or throws InvalidArgumentError and queues none.
  std::vector<RequestId> Submit(std::vector<Request> requests);

  /// Queues a request for the logits at every position of `tokens`. Positions from `prompt_len` on are
  /// computed as generated ones are.
  RequestId SubmitLogits(std::vector<TokenId> tokens, std::optional<int> prompt_len = {});

  /// Returns the new output of those of `ids` that have any, waiting up to `timeout` for some. A request's
  /// id is valid until its finished output has been returned. Throws RankError if the engine has stopped.
  std::vector<Output> Poll(std::span<const RequestId> ids, std::chrono::milliseconds timeout);

  /// Drops a request and its unread output. An id that is no longer valid is ignored.
  void Cancel(RequestId id);

  /// Submits one request and waits for all of its output.
  Output Generate(Request request);

  int vocab_size() const;
  int max_model_len() const;
  std::vector<RankInfo> ranks() const;
  EngineStats stats() const;

  /// Ends the ranks. The destructor does the same.
  void Close();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace moiety
