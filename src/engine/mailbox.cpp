#include "engine/mailbox.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace moiety {

Mailbox::Mailbox() : wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wake_.valid()) Fail("cannot create an eventfd: {}", SystemMessage(errno));
}

void Mailbox::Wake() { eventfd_write(wake_.get(), 1); }

void Mailbox::ThrowIfStopped() const {
  if (stop_reason_) std::rethrow_exception(stop_reason_);
}

std::vector<RequestId> Mailbox::Submit(std::vector<Sequence> sequences) {
  const std::lock_guard lock(mutex_);
  ThrowIfStopped();
  std::vector<RequestId> ids;
  for (Sequence& sequence : sequences) {
    sequence.id = ids.emplace_back(++last_id_);
    unread_[sequence.id].id = sequence.id;
    inbox_.added.push_back(std::move(sequence));
  }
  Wake();
  return ids;
}

void Mailbox::Cancel(RequestId id) {
  const std::lock_guard lock(mutex_);
  if (unread_.erase(id) == 0) return;
  inbox_.cancelled.push_back(id);
  Wake();
  changed_.notify_all();
}

void Mailbox::RequestClose() {
  const std::lock_guard lock(mutex_);
  inbox_.closing = true;
  Wake();
}

std::vector<Output> Mailbox::Poll(std::span<const RequestId> ids, std::chrono::milliseconds timeout) {
  const auto has_news = [&](RequestId id) {
    const auto found = unread_.find(id);
    if (found == unread_.end())
      Fail<InvalidArgumentError>("request {} is unknown, finished or cancelled", id);
    return !found->second.empty();
  };
  std::unique_lock lock(mutex_);
  // Capped, since milliseconds::max() would overflow the clock.
  changed_.wait_for(lock, std::min<std::chrono::milliseconds>(timeout, std::chrono::years(100)),
                    [&] { return std::ranges::count_if(ids, has_news) > 0 || stop_reason_; });
  std::vector<Output> outputs;
  for (const RequestId id : ids) {
    const auto found = unread_.find(id);
    if (found == unread_.end() || found->second.empty()) continue;
    outputs.push_back(std::exchange(found->second, Output{.id = id}));
    if (outputs.back().finished()) unread_.erase(found);
  }
  // Tokens that were committed before a failure are still delivered.
  if (outputs.empty()) ThrowIfStopped();
  return outputs;
}

bool Mailbox::AwaitRanks(std::chrono::milliseconds timeout) {
  const auto all_up = [&] {
    return !ranks_.empty() &&
           std::ranges::count(ranks_, RankState::kUp, &RankInfo::state) == std::ssize(ranks_);
  };
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return stop_reason_ || all_up(); });
  ThrowIfStopped();
  return all_up();
}

std::int64_t Mailbox::loaded_bytes() const {
  const std::lock_guard lock(mutex_);
  return std::reduce(loaded_.begin(), loaded_.end());
}

std::vector<RankInfo> Mailbox::ranks() const {
  const std::lock_guard lock(mutex_);
  return ranks_;
}

EngineStats Mailbox::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

Mailbox::Inbox Mailbox::TakeInbox() {
  const std::lock_guard lock(mutex_);
  eventfd_t ignored = 0;
  eventfd_read(wake_.get(), &ignored);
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

void Mailbox::SetRanks(std::vector<RankInfo> ranks) {
  const std::lock_guard lock(mutex_);
  ranks_ = std::move(ranks);
  loaded_.assign(ranks_.size(), 0);
}

void Mailbox::SetLoaded(int rank, std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  loaded_[rank] = std::max(loaded_[rank], bytes);
}

void Mailbox::SetUp(int rank, std::string kernels) {
  const std::lock_guard lock(mutex_);
  ranks_[rank].state = RankState::kUp;
  ranks_[rank].kernels = std::move(kernels);
  loaded_[rank] = ranks_[rank].weight_bytes;
  changed_.notify_all();
}

void Mailbox::Stop(std::exception_ptr reason) {
  const std::lock_guard lock(mutex_);
  stop_reason_ = std::move(reason);
  for (RankInfo& rank : ranks_) rank.state = RankState::kDown;
  changed_.notify_all();
}

}  // namespace moiety
