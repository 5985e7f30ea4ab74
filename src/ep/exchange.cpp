#include "ep/exchange.h"

#include <algorithm>

#include "base/require.h"

namespace moiety {
namespace {

int DispatchChannel(int micro_batch) { return 2 * micro_batch; }
int CombineChannel(int micro_batch) { return 2 * micro_batch + 1; }

DispatchMessage LayOutDispatch(const ExchangeShape& shape, int ranks, Arena& arena) {
  return {arena.Take<std::int32_t>(ranks + 1), arena.Take<Assignment>(shape.most_assignments()),
          arena.TakeTensor(shape.token_type, shape.max_tokens, shape.hidden)};
}

Tensor LayOutResults(const ExchangeShape& shape, Arena& arena) {
  return arena.TakeTensor(shape.result_type, shape.owners * shape.most_assignments(), shape.hidden);
}

std::int64_t DispatchBytes(const ExchangeShape& shape, int ranks) {
  Arena counter;
  LayOutDispatch(shape, ranks, counter);
  return counter.used();
}

// Returns the part of a peer's message that this rank reads: all of a dispatch, but only its own section of
// the results.
GatherList::Extent ReadBy(const ExchangeShape& shape, const ep::Group& group, int channel) {
  if (channel == DispatchChannel(channel / 2)) return {0, DispatchBytes(shape, group.size)};
  if (group.rank >= shape.owners) return {};
  return {group.rank * shape.section_bytes(), shape.section_bytes()};
}

RowGroups TakeGroups(int shards, int entries, Arena& arena) {
  return {arena.Take<std::int32_t>(shards + 1), arena.Take<RowRef>(entries),
          arena.Take<std::int32_t>(entries)};
}

}  // namespace

std::int64_t ExchangeShape::ChannelBytes(int ranks) const {
  Arena results;
  LayOutResults(*this, results);
  return std::max(DispatchBytes(*this, ranks), results.used());
}

std::int64_t ExchangeShape::GpuBytes(int ranks, int distant) const {
  return kMaxChannels * ChannelBytes(ranks) +
         kMaxMicroBatches * distant * (DispatchBytes(*this, ranks) + section_bytes());
}

DType ParseDispatchType(const std::string& word, Precision precision) {
  return ParseChoice<DType>(
      "dispatch_dtype", word,
      {{"auto", StorageType(precision)}, {"fp8", DType::kScaledF8}, {"int8", DType::kScaledI8}});
}

Exchange::Exchange(Device& device, const CommunicatorOptions& comm, const ExchangeShape& shape)
    : device_(device),
      shape_(shape),
      comm_(device, comm, shape.ChannelBytes(comm.group.size), "an MoE layer",
            std::bind_front(ReadBy, shape, comm.group)) {
  const int section = shape.most_assignments();
  for (int micro_batch = 0; micro_batch < kMaxMicroBatches; ++micro_batch) {
    MicroBatchBuffers& buffers = buffers_[micro_batch];
    for (int peer = 0; peer < comm_.size(); ++peer) {
      Arena combine = comm_.Inbox(CombineChannel(micro_batch), peer);
      const Tensor results = LayOutResults(shape, combine);
      if (peer == comm_.index()) buffers.own_results = results;
      if (owns_tokens()) buffers.results.push_back(results.Rows(comm_.index() * section, section));
      if (peer >= shape.owners) continue;
      Arena dispatch = comm_.Inbox(DispatchChannel(micro_batch), peer);
      buffers.dispatched_rows.push_back(
          buffers.dispatches.emplace_back(LayOutDispatch(shape, comm_.size(), dispatch)).rows);
    }
  }
  memory_ = device.LayOut([&](Arena& arena) {
    const int shards = shape.experts * shape.slices;
    for (MicroBatchBuffers& buffers : buffers_) {
      buffers.places = arena.Take<RowRef>(section);
      buffers.groups = {TakeGroups(shards, shape.owners * section, arena), TakeGroups(shards, section, arena),
                        arena.Take<std::int32_t>(shape.owners)};
    }
    context_ = {comm_.index(), shape.slices, arena.Take<ExchangeReport>(1)};
  });
  const ExchangeReport clean;
  device.Upload(&clean, context_.report);
}

void Exchange::SendTokens(int micro_batch, Tensor tokens, const Routing& routing, const ShardRoutes& routes) {
  const int channel = DispatchChannel(micro_batch);
  comm_.Acquire(channel);
  buffers_[micro_batch].assignments = tokens.rows() * shape_.top_k * shape_.slices;
  if (!owns_tokens()) return comm_.Publish(channel, [](int, GatherList&) {});
  const MicroBatchBuffers& buffers = buffers_[micro_batch];
  const DispatchMessage& outbox = buffers.dispatches[comm_.index()];
  device_.PlanDispatch(routing, routes, context_, outbox, buffers.places);
  device_.Copy(tokens, outbox.rows);
  comm_.Publish(channel,
                [&](int peer, GatherList& gather_list) { DescribeTokens(outbox, peer, gather_list); });
}

void Exchange::DescribeTokens(const DispatchMessage& outbox, int peer, GatherList& gather_list) {
  std::int32_t range[2];
  device_.Download(outbox.offsets.Slice(peer, 2), range);
  gather_list.Add(outbox.offsets.Slice(peer, 2));
  const DeviceSpan<Assignment> theirs = outbox.assignments.Slice(range[0], range[1] - range[0]);
  assignments_.resize(theirs.size());
  device_.Download(theirs, assignments_.data());
  gather_list.Add(theirs);
  // Assignments are in order of token, and a token goes once.
  for (int i = 0; i < Count(assignments_); ++i) {
    const int token = assignments_[i].token;
    if (i == 0 || token != assignments_[i - 1].token) gather_list.Add(outbox.rows.Rows(token, 1));
  }
}

ExpertWork Exchange::ReceiveTokens(int micro_batch, DeviceInts local_index, int local_shards) {
  comm_.Receive(DispatchChannel(micro_batch));
  comm_.Acquire(CombineChannel(micro_batch));
  const MicroBatchBuffers& buffers = buffers_[micro_batch];
  ExpertGroups groups = buffers.groups;
  for (RowGroups* each : {&groups.awaited, &groups.local})
    each->offsets = each->offsets.First(local_shards + 1);
  const std::span messages = std::span(buffers.dispatches).first(comm_.status().ok() ? shape_.owners : 0);
  device_.GroupByExpert(messages, local_index, context_, groups);
  // A GPU sizes its kernel launch for as many rows as there can be.
  groups.local.sources = groups.local.sources.First(buffers.assignments);
  if (owns_tokens() && shape_.owners == 1) groups.awaited.sources = {};
  return {buffers.dispatched_rows, groups, buffers.own_results};
}

void Exchange::SendResults(int micro_batch) {
  const MicroBatchBuffers& buffers = buffers_[micro_batch];
  comm_.Release(DispatchChannel(micro_batch));
  comm_.Publish(CombineChannel(micro_batch), [&](int peer, GatherList& gather_list) {
    if (peer >= shape_.owners) return;
    std::int32_t count = 0;
    device_.Download(buffers.groups.counts.Slice(peer, 1), &count);
    gather_list.Add(buffers.own_results.Rows(peer * shape_.most_assignments(), count));
  });
}

void Exchange::ReceiveResults(int micro_batch, Tensor weights, Tensor addend, Tensor out) {
  const MicroBatchBuffers& buffers = buffers_[micro_batch];
  comm_.Receive(CombineChannel(micro_batch));
  device_.Combine(buffers.results, buffers.places, weights, shape_.slices, addend, out);
  comm_.Release(CombineChannel(micro_batch));
}

ExchangeReport Exchange::Finish() {
  ExchangeReport report;
  device_.Download(context_.report, &report);
  const ExchangeReport clean;
  device_.Upload(&clean, context_.report);
  if (report.bad_rank >= 0) comm_.Blame(report.bad_rank);
  return report;
}

}  // namespace moiety
