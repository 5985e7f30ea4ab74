#include "engine/mailbox.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace moiety {

void Mailbox::ThrowIfStopped() const {
  if (stop_reason_) std::rethrow_exception(stop_reason_);
}

std::vector<RequestId> Mailbox::Submit(std::vector<Sequence> sequences) {
  const std::lock_guard lock(mutex_);
  ThrowIfStopped();
  std::vector<RequestId> ids;
  for (Sequence& sequence : sequences) {
    sequence.id = ids.emplace_back(++last_id_);
    sequence.submission = ids.front();
    unread_[sequence.id].id = sequence.id;
    inbox_.added.push_back(std::move(sequence));
  }
  wake_.Set();
  return ids;
}

void Mailbox::Allow(RequestId id, Allowance allowance) {
  const std::lock_guard lock(mutex_);
  inbox_.allowances.emplace_back(id, std::move(allowance));
  wake_.Set();
}

void Mailbox::Cancel(RequestId id) {
  const std::lock_guard lock(mutex_);
  if (unread_.erase(id) == 0) return;
  inbox_.cancelled.push_back(id);
  wake_.Set();
  changed_.notify_all();
}

void Mailbox::RequestClose() {
  const std::lock_guard lock(mutex_);
  inbox_.closing = true;
  wake_.Set();
}

std::vector<Output> Mailbox::Collect(std::chrono::milliseconds timeout,
                                     FunctionRef<std::vector<RequestId>()> with_output) {
  std::unique_lock lock(mutex_);
  std::vector<RequestId> ids;
  // Capped, since milliseconds::max() would overflow the clock.
  changed_.wait_for(lock, std::min<std::chrono::milliseconds>(timeout, std::chrono::years(100)), [&] {
    ids = with_output();
    return !ids.empty() || stop_reason_;
  });
  std::vector<Output> outputs;
  for (const RequestId id : ids) {
    const auto found = unread_.find(id);
    if (found == unread_.end() || found->second.empty()) continue;  // The id was listed twice.
    outputs.push_back(std::exchange(found->second, Output{.id = id}));
    if (outputs.back().finished()) unread_.erase(found);
  }
  // Tokens that were committed before a failure are still delivered.
  if (outputs.empty()) ThrowIfStopped();
  return outputs;
}

std::vector<Output> Mailbox::Poll(std::span<const RequestId> ids, std::chrono::milliseconds timeout) {
  return Collect(timeout, [&] {
    std::vector<RequestId> with_output;
    for (const RequestId id : ids) {
      const auto found = unread_.find(id);
      if (found == unread_.end())
        Fail<InvalidArgumentError>("request {} is unknown, finished or cancelled", id);
      if (!found->second.empty()) with_output.push_back(id);
    }
    return with_output;
  });
}

std::vector<Output> Mailbox::PollAll(std::chrono::milliseconds timeout) {
  return Collect(timeout, [&] {
    std::vector<RequestId> with_output;
    for (const auto& [id, output] : unread_) {
      if (!output.empty()) with_output.push_back(id);
    }
    return with_output;
  });
}

Mailbox::Status Mailbox::AwaitStart(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return stop_reason_ || status_.started; });
  ThrowIfStopped();
  return status_;
}

void Mailbox::RequestResize(int replicas) {
  const std::lock_guard lock(mutex_);
  ThrowIfStopped();
  if (std::exchange(resizing_, true)) Fail<InvalidArgumentError>("an earlier resize is still under way");
  inbox_.replicas = replicas;
  wake_.Set();
}

bool Mailbox::AwaitResize(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return stop_reason_ || !resizing_; });
  ThrowIfStopped();
  if (!resizing_ && resize_error_) std::rethrow_exception(resize_error_);
  return !resizing_;
}

std::vector<RankInfo> Mailbox::ranks() const {
  const std::lock_guard lock(mutex_);
  return status_.ranks;
}

EngineStats Mailbox::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

EngineHealth Mailbox::health() const {
  const std::lock_guard lock(mutex_);
  return status_.health;
}

std::vector<std::vector<std::int64_t>> Mailbox::expert_load() const {
  const std::lock_guard lock(mutex_);
  return expert_load_;
}

Mailbox::Inbox Mailbox::TakeInbox() {
  const std::lock_guard lock(mutex_);
  wake_.Clear();
  return std::exchange(inbox_, {});
}

void Mailbox::Deliver(std::vector<Output> outputs, const EngineStats& stats) {
  const std::lock_guard lock(mutex_);
  stats_ = stats;
  for (Output& output : outputs) {
    if (const auto found = unread_.find(output.id); found != unread_.end())
      found->second.Append(std::move(output));
  }
  if (!outputs.empty()) changed_.notify_all();
}

bool Mailbox::closing() const {
  const std::lock_guard lock(mutex_);
  return inbox_.closing;
}

void Mailbox::SetStatus(Status status) {
  const std::lock_guard lock(mutex_);
  if (status.started != status_.started) changed_.notify_all();
  status_ = std::move(status);
}

void Mailbox::SetExpertLoad(std::vector<std::vector<std::int64_t>> load) {
  const std::lock_guard lock(mutex_);
  expert_load_ = std::move(load);
}

void Mailbox::EndResize(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  resizing_ = false;
  resize_error_ = std::move(error);
  changed_.notify_all();
}

void Mailbox::Stop(std::exception_ptr reason) {
  const std::lock_guard lock(mutex_);
  stop_reason_ = std::move(reason);
  status_.health.serving = false;
  for (RankInfo& rank : status_.ranks) rank.state = RankState::kDown;
  changed_.notify_all();
}

}  // namespace moiety
