#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/file_descriptor.h"
#include "engine/sequence.h"
#include "moiety/engine.h"

namespace moiety {

// Everything that passes between the callers' threads and the coordinator's.
class Mailbox {
 public:
  struct Inbox {
    std::vector<Sequence> added;
    std::vector<RequestId> cancelled;
    bool closing = false;
  };

  Mailbox();

  // For callers.

  std::vector<RequestId> Submit(std::vector<Sequence> sequences);
  void Cancel(RequestId id);
  void RequestClose();
  std::vector<Output> Poll(std::span<const RequestId> ids, std::chrono::milliseconds timeout);
  // Whether all ranks are up. Throws if the engine has stopped instead.
  bool AwaitRanks(std::chrono::milliseconds timeout);
  std::int64_t loaded_bytes() const;
  std::vector<RankInfo> ranks() const;
  EngineStats stats() const;

  // For the coordinator's thread.

  // Can be read while the inbox has something.
  int wake_fd() const { return wake_.get(); }
  Inbox TakeInbox();
  void Deliver(std::vector<Output> outputs, const EngineStats& stats);
  void SetRanks(std::vector<RankInfo> ranks);
  void SetLoaded(int rank, std::int64_t bytes);
  void SetUp(int rank, std::string kernels);
  // From now on, callers get `reason` in place of waiting.
  void Stop(std::exception_ptr reason);

 private:
  void Wake();
  void ThrowIfStopped() const;

  FileDescriptor wake_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Inbox inbox_;
  RequestId last_id_ = 0;
  std::unordered_map<RequestId, Output> unread_;  // An entry for every valid id.
  std::vector<RankInfo> ranks_;
  std::vector<std::int64_t> loaded_;
  EngineStats stats_;
  std::exception_ptr stop_reason_;
};

}  // namespace moiety
