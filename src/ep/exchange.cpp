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

template <class Message>
std::int64_t BytesOf(Message (*lay_out)(const ExchangeShape&, Arena&), const ExchangeShape& shape) {
  Arena counter;
  lay_out(shape, counter);
  return counter.used();
}

Arena ArenaOver(std::span<std::byte> box) { return Arena({box.data(), std::ssize(box)}); }

}  // namespace

std::int64_t ExchangeShape::ChannelBytes() const {
  return std::max(BytesOf(LayOutDispatch, *this), BytesOf(LayOutReply, *this));
}

std::int64_t ExchangeShape::TypicalBytes() const {
  return BytesOf(LayOutDispatch, *this) + BytesOf(LayOutReply, *this) / ranks * std::min(ranks, 2);
}

Exchange::Exchange(Device& device, const ep::Group& group, std::uint32_t epoch, const ExchangeShape& shape,
                   std::chrono::microseconds timeout)
    : device_(device),
      transport_(group, {.channel_bytes = shape.ChannelBytes(), .terms = "an MoE layer", .epoch = epoch}),
      active_(shape.ranks, 1),
      peers_{active_, timeout} {
  for (int peer = 0; peer < shape.ranks; ++peer) {
    Arena dispatch = ArenaOver(transport_.Inbox(kDispatchChannel, peer));
    Arena combine = ArenaOver(transport_.Inbox(kCombineChannel, peer));
    dispatches_.push_back(LayOutDispatch(shape, dispatch));
    dispatched_rows_.push_back(dispatches_.back().rows);
    replies_.push_back(LayOutReply(shape, combine));
  }
  device.LayOut([&](Arena& arena) {
    places_ = arena.Take<RowRef>(shape.max_tokens * shape.top_k);
    groups_ = {arena.Take<std::int32_t>(shape.experts + 1), arena.Take<RowRef>(MostResults(shape)),
               arena.Take<std::int32_t>(MostResults(shape))};
    context_ = {group.rank, arena.Take<ExchangeReport>(1)};
  });
  const ExchangeReport clean;
  device.Upload(&clean, context_.report);
}

Status Exchange::status() const {
  const auto lost = std::ranges::find(active_, 0);
  return lost == active_.end() ? Status{} : Status{static_cast<int>(lost - active_.begin())};
}

Status Exchange::SendTokens(Tensor tokens, const Routing& routing, DeviceInts rank_of_expert) {
  transport_.Acquire(kDispatchChannel, peers_);
  const DispatchMessage& outbox = dispatches_[context_.rank];
  device_.PlanDispatch(routing, rank_of_expert, outbox, places_);
  device_.Copy(tokens, outbox.rows);
  transport_.Publish(kDispatchChannel, peers_,
                     [&](int peer, Parcel& parcel) { DescribeTokens(peer, parcel); });
  return status();
}

Status Exchange::ReceiveTokens(DeviceInts local_index, ExpertWork& work) {
  transport_.Receive(kDispatchChannel, peers_);
  transport_.Acquire(kCombineChannel, peers_);
  if (!status().ok()) return status();
  const CombineMessage& outbox = replies_[context_.rank];
  device_.GroupByExpert(dispatches_, local_index, context_, groups_, outbox);
  work = {dispatched_rows_, groups_, outbox.rows};
  return {};
}

Status Exchange::SendResults() {
  transport_.Confirm(kDispatchChannel, peers_);
  transport_.Release(kDispatchChannel);
  transport_.Publish(kCombineChannel, peers_,
                     [&](int peer, Parcel& parcel) { DescribeResults(peer, parcel); });
  return status();
}

Status Exchange::ReceiveResults(Tensor weights, Tensor addend, Tensor out) {
  transport_.Receive(kCombineChannel, peers_);
  if (status().ok()) device_.Combine(replies_, places_, weights, context_, addend, out);
  transport_.Confirm(kCombineChannel, peers_);
  transport_.Release(kCombineChannel);
  return status();
}

std::pair<int, int> Exchange::RangeOf(DeviceInts offsets, int peer, Parcel& parcel) {
  std::int32_t range[2];
  device_.Download(offsets.Slice(peer, 2), range);
  parcel.Add(offsets.Slice(peer, 2));
  return {range[0], range[1] - range[0]};
}

void Exchange::DescribeTokens(int peer, Parcel& parcel) {
  const DispatchMessage& outbox = dispatches_[context_.rank];
  const auto [first, count] = RangeOf(outbox.offsets, peer, parcel);
  assignments_.resize(count);
  device_.Download(outbox.assignments.Slice(first, count), assignments_.data());
  parcel.Add(outbox.assignments.Slice(first, count));
  // Assignments are in order of token, and a token goes once.
  for (int i = 0; i < count; ++i) {
    const int token = assignments_[i].token;
    if (i == 0 || token != assignments_[i - 1].token) parcel.Add(outbox.rows.Rows(token, 1));
  }
}

void Exchange::DescribeResults(int peer, Parcel& parcel) {
  const CombineMessage& outbox = replies_[context_.rank];
  const auto [first, count] = RangeOf(outbox.offsets, peer, parcel);
  parcel.Add(outbox.rows.Rows(first, count));
}

Status Exchange::Finish(int& experts_touched) {
  ExchangeReport report;
  device_.Download(context_.report, &report);
  const ExchangeReport clean;
  device_.Upload(&clean, context_.report);
  experts_touched = report.experts_touched;
  return {report.bad_rank};
}

}  // namespace moiety
