#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/function_ref.h"
#include "base/wake_signal.h"
#include "engine/coordinator/sequence.h"
#include "moiety/engine.h"

namespace moiety {

// The thread-safe channel between the callers' threads and the coordinator's thread.
class Mailbox {
 public:
  // The callers' input since the coordinator's thread last took it.
  struct Inbox {
    std::vector<Sequence> added;
    std::vector<std::pair<RequestId, Allowance>> allowances;
    std::vector<RequestId> cancelled;
    std::optional<int> replicas;  // Set if a resize is requested.
    bool closing = false;
  };

  // A snapshot of the engine's state, published for callers.
  struct Status {
    bool started = false;
    int max_model_len = 0;
    std::int64_t loaded_bytes = 0;
    std::int64_t total_bytes = 0;
    std::vector<RankInfo> ranks;
    EngineHealth health;
  };

  // For callers.

  std::vector<RequestId> Submit(std::vector<Sequence> sequences);
  void Allow(RequestId id, Allowance allowance);
  void Cancel(RequestId id);
  void RequestClose();
  std::vector<Output> Poll(std::span<const RequestId> ids, std::chrono::milliseconds timeout);
  std::vector<Output> PollAll(std::chrono::milliseconds timeout);
  // Returns the status after `timeout`, or as soon as all ranks are up. Throws if the engine has stopped.
  Status AwaitStart(std::chrono::milliseconds timeout);
  void RequestResize(int replicas);
  // Waits up to `timeout`, and returns whether the resize has ended. Throws if the resize has failed.
  bool AwaitResize(std::chrono::milliseconds timeout);
  std::vector<RankInfo> ranks() const;
  EngineStats stats() const;
  EngineHealth health() const;
  std::vector<std::vector<std::int64_t>> expert_load() const;

  // For the coordinator's thread.

  // Returns a descriptor that is readable while the inbox is not empty.
  int wake_fd() const { return wake_.fd(); }
  // Makes that descriptor readable, for news from elsewhere. Any thread may call it.
  void Wake() { wake_.Set(); }
  Inbox TakeInbox();
  bool closing() const;
  void Deliver(std::vector<Output> outputs, const EngineStats& stats);
  void SetStatus(Status status);
  void SetExpertLoad(std::vector<std::vector<std::int64_t>> load);
  void EndResize(std::exception_ptr error);
  // Marks the engine as stopped: later calls throw `reason` instead of waiting.
  void Stop(std::exception_ptr reason);

 private:
  void ThrowIfStopped() const;
  // Waits until `with_output` names some requests, and takes their output.
  std::vector<Output> Collect(std::chrono::milliseconds timeout,
                              FunctionRef<std::vector<RequestId>()> with_output);

  WakeSignal wake_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Inbox inbox_;
  RequestId last_id_ = 0;
  std::unordered_map<RequestId, Output> unread_;  // An entry for every valid id.
  Status status_;
  bool resizing_ = false;
  std::exception_ptr resize_error_;
  EngineStats stats_;
  std::vector<std::vector<std::int64_t>> expert_load_;
  std::exception_ptr stop_reason_;
};

}  // namespace moiety
