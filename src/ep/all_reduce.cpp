#include "ep/all_reduce.h"

#include <algorithm>

namespace moiety {
namespace {

int SumChannel(const OwnedRows& rows) { return 2 * rows.micro_batch; }
int ShareChannel(const OwnedRows& rows) { return 2 * rows.micro_batch + 1; }
constexpr int kCollectChannel = 0;
constexpr int kCountBytes = 64;  // The size of a row count, with its alignment.

std::int64_t ChannelBytes(const AllReduce::Shape& shape, int ranks) {
  return 2 * kCountBytes +
         SizeOf(DType::kF32) * std::max(std::int64_t{shape.max_rows} * shape.cols,
                                        std::int64_t{shape.max_wide_rows} * CeilDiv(shape.wide_cols, ranks));
}

}  // namespace

AllReduce::AllReduce(Device& device, const CommunicatorOptions& comm, const Shape& shape)
    : device_(device),
      shape_(shape),
      comm_(device, comm, ChannelBytes(shape, comm.group.size), "a tensor group") {}

Tensor AllReduce::InboxRows(int channel, int member, Range rows) const {
  return comm_.Inbox(channel, member)
      .TakeTensor(DType::kF32, rows.end(), shape_.cols)
      .Rows(rows.first, rows.count);
}

DeviceInts AllReduce::InboxRowCount(int channel, int member) const {
  Arena inbox = comm_.Inbox(channel, member);
  inbox.TakeTensor(DType::kF32, shape_.max_rows, shape_.cols);
  return inbox.Take<std::int32_t>(1);
}

Tensor AllReduce::InboxWideRows(int member, int rows) const {
  return comm_.Inbox(kCollectChannel, member).TakeTensor(DType::kF32, rows, WideCols(member).count);
}

Tensor AllReduce::BeginReduceScatter(const OwnedRows& rows) {
  comm_.Acquire(SumChannel(rows));
  return InboxRows(SumChannel(rows), comm_.index(), {0, rows.count()});
}

void AllReduce::SendParts(const OwnedRows& rows) {
  if (comm_.size() == 1) return;
  const std::int32_t count = rows.count();
  if (shape_.checks_rows) device_.Upload(&count, InboxRowCount(SumChannel(rows), comm_.index()));
  comm_.Publish(SumChannel(rows), [&](int peer, GatherList& gather_list) {
    gather_list.Add(InboxRows(SumChannel(rows), comm_.index(), rows.by_rank[peer]));
    if (shape_.checks_rows) gather_list.Add(InboxRowCount(SumChannel(rows), comm_.index()));
  });
}

Tensor AllReduce::FinishReduceScatter(const OwnedRows& rows, Tensor room) {
  const int channel = SumChannel(rows);
  const Range own = rows.by_rank[comm_.index()];
  if (comm_.size() == 1) return InboxRows(channel, 0, own);
  const auto timed = comm_.timeline().Time(Activity::kAllReduce);
  const Tensor sum = room.FirstRows(own.count);
  comm_.Receive(channel);
  for (int member = 0; member < comm_.size() && shape_.checks_rows; ++member) {
    std::int32_t count = 0;
    device_.Download(InboxRowCount(channel, member), &count);
    if (count != rows.count()) comm_.Blame(member);
  }
  device_.Copy(InboxRows(channel, 0, own), sum);
  for (int member = 1; member < comm_.size(); ++member) device_.Add(InboxRows(channel, member, own), 1, sum);
  comm_.Release(channel);
  return sum;
}

Tensor AllReduce::BeginAllGather(const OwnedRows& rows) {
  comm_.Acquire(ShareChannel(rows));
  return InboxRows(ShareChannel(rows), comm_.index(), rows.by_rank[comm_.index()]);
}

// The other ranks' rows go into the gaps of this rank's outbox, which no peer reads.
Tensor AllReduce::FinishAllGather(const OwnedRows& rows) {
  const int channel = ShareChannel(rows);
  const int own = comm_.index();
  if (comm_.size() > 1) {
    const auto timed = comm_.timeline().Time(Activity::kAllReduce);
    comm_.Publish(channel, [&](int, GatherList& gather_list) {
      gather_list.Add(InboxRows(channel, own, rows.by_rank[own]));
    });
    comm_.Receive(channel);
    for (int member = 0; member < comm_.size(); ++member) {
      const Range theirs = rows.by_rank[member];
      if (member != own) device_.Copy(InboxRows(channel, member, theirs), InboxRows(channel, own, theirs));
    }
    comm_.Release(channel);
  }
  return InboxRows(channel, own, {0, rows.count()});
}

Tensor AllReduce::BeginGather(int rows) {
  comm_.Acquire(kCollectChannel);
  return InboxWideRows(comm_.index(), rows);
}

void AllReduce::FinishGather(std::span<const int> collectors, float* host) {
  const int rows = Count(collectors);
  comm_.Publish(kCollectChannel, [&](int peer, GatherList& gather_list) {
    for (int row = 0; row < rows; ++row) {
      if (collectors[row] == peer) gather_list.Add(InboxWideRows(comm_.index(), rows).Rows(row, 1));
    }
  });
  comm_.Receive(kCollectChannel);
  for (int row = 0; row < rows; ++row, host += shape_.wide_cols) {
    for (int member = 0; member < comm_.size() && collectors[row] == comm_.index(); ++member) {
      device_.Download(InboxWideRows(member, rows).Rows(row, 1), host + WideCols(member).first);
    }
  }
  comm_.Release(kCollectChannel);
}

void AllReduce::TakeLargest(std::span<std::int32_t> values) {
  if (comm_.size() == 1) return;
  const auto inbox = [&](int member) {
    return comm_.Inbox(kCollectChannel, member).Take<std::int32_t>(Count(values));
  };
  comm_.Acquire(kCollectChannel);
  device_.Upload(values.data(), inbox(comm_.index()));
  comm_.Publish(kCollectChannel,
                [&](int, GatherList& gather_list) { gather_list.Add(inbox(comm_.index())); });
  comm_.Receive(kCollectChannel);
  std::vector<std::int32_t> theirs(values.size());
  for (int member = 0; member < comm_.size(); ++member) {
    device_.Download(inbox(member), theirs.data());
    std::ranges::transform(values, theirs, values.begin(), std::ranges::max);
  }
  comm_.Release(kCollectChannel);
}

}  // namespace moiety
