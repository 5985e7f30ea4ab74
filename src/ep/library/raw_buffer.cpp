// ep::RawBuffer. Dispatch and combine have one form: a rank's outbox holds a table of runs and the caller's
// rows, and each reader copies its runs out.

#include <algorithm>

#include "base/mapping.h"
#include "ep/library/channel.h"

namespace moiety::ep {
namespace {

// A range of consecutive rows, for one expert and one rank.
struct Run {
  std::int32_t first = 0;
  std::int32_t rows = 0;
};

// One direction of the all-to-all, dispatch or combine: its channel, its sizes and its received rows.
struct Direction {
  int channel;
  std::int64_t capacity;  // Rows in an outbox.
  std::int64_t row_bytes;
  Mapping received;
};

const RawShape& Checked(const RawShape& shape, int ranks) {
  RequireRange("the number of ranks", ranks, 1, kMaxRanks);
  RequireRange("the number of experts", shape.experts, 1, kMaxExpertCount);
  RequireRange("max_rows", shape.max_rows, 1, (1 << 30) / ranks);
  RequireRange("row_bytes", shape.row_bytes, 1, 1 << 30);
  RequireRange("result_bytes", shape.result_bytes, 1, 1 << 30);
  return shape;
}

}  // namespace

struct RawBuffer::Impl {
  Impl(const Group& group, const RawShape& raw)
      : shape(Checked(raw, group.size)),
        ranks(group.size),
        local(CeilDiv(shape.experts, ranks)),
        out{0, shape.max_rows, shape.row_bytes, Mapping::Sparse(shape.row_bytes * ranks * shape.max_rows)},
        back{1, ranks * shape.max_rows, shape.result_bytes,
             Mapping::Sparse(shape.result_bytes * shape.max_rows)},
        transport(group,
                  {.channel_bytes =
                       TableBytes() + std::max(out.capacity * out.row_bytes, back.capacity * back.row_bytes),
                   .terms = fmt::format("a RawBuffer of {} experts, {} rows, {} and {} bytes", shape.experts,
                                        shape.max_rows, shape.row_bytes, shape.result_bytes)}),
        sent(ranks * local),
        received(ranks * local),
        counts(ranks * local) {}

  std::int64_t TableBytes() const { return RoundUp<std::int64_t>(sizeof(Run) * ranks * local, 64); }

  // Returns the table in the peer's message, [ranks][local]: the runs that each rank is to read.
  std::span<Run> Table(const Direction& direction, int peer) const {
    return MessageCursor(transport.Inbox(direction.channel, peer)).Take<Run>(ranks * local);
  }
  Bytes Rows(const Direction& direction, int peer) const {
    return transport.Inbox(direction.channel, peer)
        .subspan(TableBytes(), direction.capacity * direction.row_bytes);
  }

  // Returns the run that a peer has for this rank. The run is empty if the peer is lost or the run lies
  // outside its outbox.
  Run RunFrom(const Direction& direction, int peer, int expert, const Peers& peers) const {
    if (peers.active[peer] == 0) return {};
    const Run run = Snapshot(Table(direction, peer)[transport.rank() * local + expert]);
    return run.first >= 0 && run.rows >= 0 && run.first <= direction.capacity - run.rows ? run : Run{};
  }

  void CopyIn(const Direction& direction, int peer, Run run, std::int64_t first_row) const {
    if (run.rows == 0) return;
    CopyBytes(&Rows(direction, peer)[run.first * direction.row_bytes], run.rows * direction.row_bytes,
              direction.received.data() + first_row * direction.row_bytes);
  }

  // Runs one all-to-all. The caller may write its rows at any time between calls, so the outbox is acquired
  // at the end, for the next all-to-all.
  void AllToAll(const Direction& direction, const std::vector<Run>& runs, const Peers& peers,
                FunctionRef<void()> read) {
    transport.Acquire(direction.channel, peers);  // Waits only if the last all-to-all was interrupted.
    const std::span table = Table(direction, transport.rank());
    std::ranges::copy(runs, table.begin());
    transport.Publish(direction.channel, peers, [&](int peer, GatherList& gather_list) {
      gather_list.Add(table.subspan(peer * local, local));
      for (const Run run : table.subspan(peer * local, local)) {
        gather_list.Add(Rows(direction, transport.rank())
                            .subspan(run.first * direction.row_bytes, run.rows * direction.row_bytes));
      }
    });
    try {
      transport.Receive(direction.channel, peers);
      do {
        read();
      } while (!transport.Confirm(direction.channel, peers));
      transport.Release(direction.channel);
      transport.Acquire(direction.channel, peers);
    } catch (...) {
      // Withdraws the message without waiting for anyone, since the caller has the rows back.
      std::vector<std::int32_t> nobody(ranks);
      transport.Release(direction.channel);
      transport.Acquire(direction.channel, {nobody});
      throw;
    }
  }

  const RawShape shape;
  const int ranks;
  const int local;
  const Direction out;
  const Direction back;
  Transport transport;
  std::vector<Run> sent;      // By expert.
  std::vector<Run> received;  // [ranks][local]
  std::vector<std::int32_t> counts;
};

RawBuffer::RawBuffer(const Group& group, const RawShape& shape)
    : impl_(std::make_unique<Impl>(group, shape)) {}
RawBuffer::~RawBuffer() = default;

Bytes RawBuffer::send_rows() const { return impl_->Rows(impl_->out, impl_->transport.rank()); }
Bytes RawBuffer::send_results() const { return impl_->Rows(impl_->back, impl_->transport.rank()); }
Bytes RawBuffer::received_rows() const {
  return Bytes(impl_->out.received.data(), impl_->out.received.size());
}
Bytes RawBuffer::received_results() const {
  return Bytes(impl_->back.received.data(), impl_->back.received.size());
}

std::span<const std::int32_t> RawBuffer::Dispatch(std::span<const std::int64_t> rows_per_expert,
                                                  const Peers& peers) {
  Impl& self = *impl_;
  RequireSize("rows_per_expert", rows_per_expert.size(), self.shape.experts);
  std::int64_t total = 0;
  for (const std::int64_t rows : rows_per_expert) {
    RequireRange("an expert's row count", rows, 0, self.shape.max_rows);
    total += rows;
  }
  RequireRange("the number of rows", total, 0, self.shape.max_rows);
  for (int expert = 0, first = 0; expert < self.shape.experts; first += self.sent[expert++].rows) {
    self.sent[expert] = {first, static_cast<int>(rows_per_expert[expert])};
  }
  self.AllToAll(self.out, self.sent, peers, [&] {
    for (int i = 0, first = 0; i < self.local * self.ranks; first += self.counts[i++]) {
      const int expert = i / self.ranks;
      const int peer = i % self.ranks;
      Run run = self.RunFrom(self.out, peer, expert, peers);
      if (run.rows > self.back.capacity - first) run = {};
      self.CopyIn(self.out, peer, run, first);
      self.received[peer * self.local + expert] = {first, run.rows};
      self.counts[i] = run.rows;
    }
  });
  return self.counts;
}

void RawBuffer::Combine(const Peers& peers) {
  Impl& self = *impl_;
  self.AllToAll(self.back, self.received, peers, [&] {
    for (int expert = 0; expert < self.shape.experts; ++expert) {
      const Run mine = self.sent[expert];
      const int peer = expert / self.local;
      if (self.RunFrom(self.back, peer, expert % self.local, peers).rows != mine.rows) peers.active[peer] = 0;
    }
    for (int expert = 0; expert < self.shape.experts; ++expert) {
      const Run mine = self.sent[expert];
      const Run theirs = self.RunFrom(self.back, expert / self.local, expert % self.local, peers);
      if (theirs.rows == mine.rows) {
        self.CopyIn(self.back, expert / self.local, theirs, mine.first);
      } else {
        std::ranges::fill(
            received_results().subspan(mine.first * self.back.row_bytes, mine.rows * self.back.row_bytes),
            std::byte{0});
      }
    }
  });
}

}  // namespace moiety::ep
