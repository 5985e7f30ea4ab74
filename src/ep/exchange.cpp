#include "ep/exchange.h"

#include <algorithm>

namespace moiety {
namespace {

constexpr int kDispatchChannel = 0;
constexpr int kCombineChannel = 1;

int MostResults(const ExchangeShape& shape) { return shape.ranks * shape.max_tokens * shape.top_k; }

DispatchMessage LayOutDispatch(const ExchangeShape& shape, Arena& arena) {
  return {arena.Take<std::int32_t>(shape.ranks + 1), arena.Take<Assignment>(shape.max_tokens * shape.top_k),
          arena.TakeTensor(shape.wire, shape.max_tokens, shape.hidden)};
}

CombineMessage LayOutReply(const ExchangeShape& shape, Arena& arena) {
  return {arena.Take<std::int32_t>(shape.ranks + 1),
          arena.TakeTensor(shape.wire, MostResults(shape), shape.hidden)};
}

}  // namespace

std::vector<std::int64_t> ExchangeShape::ChannelBytes() const {
  Arena dispatch;
  Arena combine;
  LayOutDispatch(*this, dispatch);
  LayOutReply(*this, combine);
  return {dispatch.used(), combine.used()};
}

std::int64_t ExchangeShape::TypicalBytes() const {
  const std::vector<std::int64_t> bytes = ChannelBytes();
  return bytes[kDispatchChannel] + bytes[kCombineChannel] / ranks * std::min(ranks, 2);
}

Exchange::Exchange(Device& device, Transport& transport, const ExchangeShape& shape, Clock::duration timeout)
    : device_(device), transport_(transport), timeout_(timeout) {
  for (int peer = 0; peer < shape.ranks; ++peer) {
    Arena dispatch(transport.Inbox(kDispatchChannel, peer));
    Arena combine(transport.Inbox(kCombineChannel, peer));
    dispatches_.push_back(LayOutDispatch(shape, dispatch));
    dispatched_rows_.push_back(dispatches_.back().rows);
    replies_.push_back(LayOutReply(shape, combine));
  }
  device.LayOut([&](Arena& arena) {
    places_ = arena.Take<RowRef>(shape.max_tokens * shape.top_k);
    groups_ = {arena.Take<std::int32_t>(shape.experts + 1), arena.Take<RowRef>(MostResults(shape)),
               arena.Take<std::int32_t>(MostResults(shape))};
    context_ = {transport.rank(), arena.Take<ExchangeReport>(1)};
  });
  const ExchangeReport clean;
  device.Upload(&clean, context_.report);
}

Status Exchange::SendTokens(Tensor tokens, const Routing& routing, DeviceInts rank_of_expert) {
  if (const Status status = transport_.Acquire(kDispatchChannel, NextDeadline()); !status.ok()) return status;
  const DispatchMessage& outbox = dispatches_[context_.rank];
  device_.PlanDispatch(routing, rank_of_expert, outbox, places_);
  device_.Copy(tokens, outbox.rows);
  transport_.Publish(kDispatchChannel);
  return {};
}

Status Exchange::ReceiveTokens(DeviceInts local_index, ExpertWork& work) {
  if (const Status status = transport_.Receive(kDispatchChannel, NextDeadline()); !status.ok()) return status;
  if (const Status status = transport_.Acquire(kCombineChannel, NextDeadline()); !status.ok()) return status;
  const CombineMessage& outbox = replies_[context_.rank];
  device_.GroupByExpert(dispatches_, local_index, context_, groups_, outbox);
  work = {dispatched_rows_, groups_, outbox.rows};
  return {};
}

Status Exchange::SendResults() {
  const Status status = transport_.Release(kDispatchChannel);
  if (status.ok()) transport_.Publish(kCombineChannel);
  return status;
}

Status Exchange::ReceiveResults(Tensor weights, Tensor addend, Tensor out) {
  if (const Status status = transport_.Receive(kCombineChannel, NextDeadline()); !status.ok()) return status;
  device_.Combine(replies_, places_, weights, context_, addend, out);
  return transport_.Release(kCombineChannel);
}

Status Exchange::Finish(int& experts_touched) {
  ExchangeReport report;
  device_.Download(context_.report, &report);
  const ExchangeReport clean;
  device_.Upload(&clean, context_.report);
  experts_touched = report.experts_touched;
  return report.bad_rank < 0 ? Status{} : Status{Status::Code::kBadMessage, report.bad_rank};
}

}  // namespace moiety
