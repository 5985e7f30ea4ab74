// ep::RawBuffer. Dispatch and combine have one form: a rank's outbox holds a table of runs and the caller's
// rows, and each reader copies its runs out.

#include <algorithm>
#include <exception>
#include <utility>

#include "base/mapping.h"
#include "ep/library/channel.h"
#include "ep/library/checks.h"
#include "ops/all_to_all.h"

namespace moiety::ep {
namespace {

using Run = all_to_all::RowRun;

// One direction of the all-to-all, dispatch or combine: its channel, its sizes and its received rows.
struct Direction {
  int channel;
  std::int64_t capacity;  // Rows in an outbox.
  std::int64_t row_bytes;
  Mapping received;
};

// The rows of one call, with RawRows' defaults filled in.
struct Transfer {
  int channel;
  std::int64_t row_bytes;
  Bytes outbox;  // The part of it that holds rows.
  ConstBytes send;
  Bytes received;

  bool is_in_place() const { return send.data() == outbox.data(); }
};

// A view of a message.
struct RawMessage {
  RawMessage(Bytes box, std::int64_t run_count) {
    MessageCursor cursor(box);
    row_bytes = cursor.Take<std::int64_t>(1);
    runs = cursor.Take<Run>(run_count);
    rows = box.subspan(cursor.Take<std::byte>(0).data() - box.data());
  }

  std::span<std::int64_t> row_bytes;
  std::span<Run> runs;  // [ranks][local]: what each rank is to read.
  Bytes rows;
};

bool Overlap(ConstBytes a, ConstBytes b) {
  return !a.empty() && !b.empty() && std::less()(a.data(), b.data() + b.size()) &&
         std::less()(b.data(), a.data() + a.size());
}

// Checks that the runs lie apart, in an array of `bytes`.
void RequirePlaces(std::string_view what, std::vector<Run> runs, std::size_t bytes, std::int64_t row_bytes) {
  std::erase_if(runs, [](const Run& run) { return run.rows == 0; });
  std::ranges::sort(runs, {}, &Run::first);
  const std::int64_t room = static_cast<std::int64_t>(bytes) / row_bytes;
  std::int64_t end = 0;
  for (const Run& run : runs) {
    if (run.first < end)
      Fail<InvalidArgumentError>("the {} overlap: some start at row {}, but others end at row {}", what,
                                 run.first, end);
    end = run.first + run.rows;
    if (end > room)
      Fail<InvalidArgumentError>("the {} need {} rows, but their array has {}", what, end, room);
  }
}

}  // namespace

struct RawBuffer::Impl {
  Impl(const Group& group, const RawShape& raw)
      : shape(CheckedRawShape(raw, group.size)),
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

  std::int64_t TableBytes() const { return 64 + RoundUp<std::int64_t>(sizeof(Run) * ranks * local, 64); }

  RawMessage MessageOf(int channel, int peer) const {
    return {transport.Inbox(channel, peer), std::int64_t{ranks} * local};
  }
  Bytes OwnRows(const Direction& direction) const {
    return MessageOf(direction.channel, transport.rank())
        .rows.first(direction.capacity * direction.row_bytes);
  }

  Transfer Resolve(const Direction& direction, const RawRows& rows) const {
    RequireRange("row_bytes", rows.row_bytes, 0, direction.row_bytes);
    const Bytes outbox = OwnRows(direction);
    const Transfer transfer{
        direction.channel, rows.row_bytes == 0 ? direction.row_bytes : rows.row_bytes, outbox,
        rows.send.value_or(outbox),
        rows.received.value_or(Bytes(direction.received.data(), direction.received.size()))};
    if (transfer.is_in_place() ? transfer.send.size() > outbox.size() : Overlap(transfer.send, outbox))
      Fail<InvalidArgumentError>(
          "rows that lie in the buffer's array must start where it starts, and fit it");
    if (Overlap(transfer.received, outbox))
      Fail<InvalidArgumentError>("rows cannot be received into the array that they are sent from");
    return transfer;
  }

  // Returns the run that a peer has for this rank. The run is empty if the peer is lost or the run lies
  // outside its outbox.
  Run RunFrom(const Transfer& transfer, int peer, int expert, const Peers& peers) const {
    if (peers.active[peer] == 0) return {};
    const Run run = Snapshot(MessageOf(transfer.channel, peer).runs[transport.rank() * local + expert]);
    const std::int64_t capacity = std::ssize(transfer.outbox) / transfer.row_bytes;
    const bool fits = run.first >= 0 && run.rows >= 0 && run.first <= capacity - run.rows;
    return fits && run.rows <= shape.max_rows ? run : Run{};
  }

  // Copies a run of the peer's to row `first` of the received ones.
  void CopyIn(const Transfer& transfer, int peer, Run run, std::int64_t first) const {
    if (run.rows == 0) return;
    CopyBytes(&MessageOf(transfer.channel, peer).rows[run.first * transfer.row_bytes],
              run.rows * transfer.row_bytes, &transfer.received[first * transfer.row_bytes]);
  }

  void Publish(const Transfer& transfer, const std::vector<Run>& runs, const Peers& peers) {
    const RawMessage message = MessageOf(transfer.channel, transport.rank());
    const std::int64_t row_bytes = message.row_bytes[0] = transfer.row_bytes;
    std::ranges::copy(runs, message.runs.begin());
    std::int64_t packed = 0;
    for (Run& run : message.runs) {
      if (run.rows == 0) run = {};
      if (run.rows == 0 || transfer.is_in_place()) continue;
      CopyBytes(&transfer.send[run.first * row_bytes], run.rows * row_bytes,
                &transfer.outbox[packed * row_bytes]);
      run.first = std::exchange(packed, packed + run.rows);
    }
    transport.Publish(transfer.channel, peers, [&](int peer, GatherList& gather_list) {
      gather_list.Add(message.row_bytes);
      gather_list.Add(message.runs.subspan(peer * local, local));
      for (const Run run : message.runs.subspan(peer * local, local))
        gather_list.Add(transfer.outbox.subspan(run.first * row_bytes, run.rows * row_bytes));
    });
  }

  void RequireSameRowBytes(const Transfer& transfer, const Peers& peers) const {
    for (int peer = 0; peer < ranks; ++peer) {
      if (peers.active[peer] == 0) continue;
      const std::int64_t theirs = Snapshot(MessageOf(transfer.channel, peer).row_bytes[0]);
      if (theirs != transfer.row_bytes) {
        Fail<InvalidArgumentError>("the ranks disagree: rank {} has rows of {} bytes; rank {} of {}",
                                   transport.rank(), transfer.row_bytes, peer, theirs);
      }
    }
  }

  // Runs one all-to-all. The caller may write its rows at any time between calls, so the outbox is acquired
  // at the end, for the next all-to-all.
  void AllToAll(const Transfer& transfer, const std::vector<Run>& runs, const Peers& peers,
                FunctionRef<void()> read) {
    const int channel = transfer.channel;
    transport.Acquire(channel, peers);  // Waits only if the last all-to-all was interrupted.
    Publish(transfer, runs, peers);
    std::exception_ptr refusal;  // Thrown at the end, so that the ranks stay in step.
    try {
      transport.Receive(channel, peers);
      do {
        try {
          refusal = nullptr;
          RequireSameRowBytes(transfer, peers);
          read();
        } catch (const InvalidArgumentError&) {
          refusal = std::current_exception();
        }
      } while (!transport.Confirm(channel, peers));
      transport.Release(channel);
      transport.Acquire(channel, peers);
    } catch (...) {
      // Withdraws the message without waiting for anyone, since the caller has the rows back.
      std::vector<std::int32_t> nobody(ranks);
      transport.Release(channel);
      transport.Acquire(channel, {nobody});
      throw;
    }
    if (refusal) std::rethrow_exception(refusal);
  }

  // Places the peers' rows as `starts` says, and copies them there.
  void ReadRows(const Transfer& transfer, std::span<const std::int64_t> starts, const Peers& peers) {
    const int runs_per_start = Count(starts) == local ? ranks : 1;
    std::vector<Run> theirs(received.size());
    std::vector<Run> places(received.size());
    std::int64_t first = 0;
    for (int i = 0; i < local * ranks; ++i) {
      const int index = i % ranks * local + i / ranks;
      theirs[index] = RunFrom(transfer, i % ranks, i / ranks, peers);
      if (!starts.empty() && i % runs_per_start == 0) first = starts[i / runs_per_start];
      places[index] = {first, theirs[index].rows};
      counts[i] = static_cast<std::int32_t>(theirs[index].rows);
      first += theirs[index].rows;
    }
    RequirePlaces("received rows", places, transfer.received.size(), transfer.row_bytes);
    for (int i = 0; i < local * ranks; ++i) CopyIn(transfer, i / local, theirs[i], places[i].first);
    received = std::move(places);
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
  bool has_failed = false;  // Whether the last dispatch threw.
};

RawBuffer::RawBuffer(const Group& group, const RawShape& shape)
    : impl_(std::make_unique<Impl>(group, shape)) {}
RawBuffer::~RawBuffer() = default;

Bytes RawBuffer::send_rows() const { return impl_->OwnRows(impl_->out); }
Bytes RawBuffer::send_results() const { return impl_->OwnRows(impl_->back); }
Bytes RawBuffer::received_rows() const {
  return Bytes(impl_->out.received.data(), impl_->out.received.size());
}
Bytes RawBuffer::received_results() const {
  return Bytes(impl_->back.received.data(), impl_->back.received.size());
}

std::span<const std::int32_t> RawBuffer::Dispatch(std::span<const std::int64_t> rows_per_expert,
                                                  const Peers& peers, const RawRows& rows,
                                                  const RawLayout& layout) {
  Impl& self = *impl_;
  const Transfer transfer = self.Resolve(self.out, rows);
  CheckRawLayout(self.shape, self.ranks, rows_per_expert, layout);
  for (const std::span starts : {layout.send_starts, layout.received_starts}) {
    for (const std::int64_t start : starts) RequireRange("a first row", start, 0, std::int64_t{1} << 40);
  }
  std::vector<Run> sent(self.sent.size());
  std::int64_t total = 0;
  for (int expert = 0; expert < self.shape.experts; ++expert) {
    RequireRange("an expert's row count", rows_per_expert[expert], 0, self.shape.max_rows);
    sent[expert] = {layout.send_starts.empty() ? total : layout.send_starts[expert], rows_per_expert[expert]};
    total += rows_per_expert[expert];
  }
  RequireRange("the number of rows", total, 0, self.shape.max_rows);
  RequirePlaces("rows to send", sent, transfer.send.size(), transfer.row_bytes);
  self.sent = std::move(sent);
  std::ranges::fill(self.received, Run{});
  self.has_failed = true;
  self.AllToAll(transfer, self.sent, peers, [&] { self.ReadRows(transfer, layout.received_starts, peers); });
  self.has_failed = false;
  return self.counts;
}

void RawBuffer::Combine(const Peers& peers, const RawRows& rows) {
  Impl& self = *impl_;
  const Transfer transfer = self.Resolve(self.back, rows);
  RequirePlaces("results to send", self.received, transfer.send.size(), transfer.row_bytes);
  RequirePlaces("received results", self.sent, transfer.received.size(), transfer.row_bytes);
  self.AllToAll(transfer, self.received, peers, [&] {
    // The empty message has gone out all the same, so that the peers need not wait for their timeout.
    if (self.has_failed)
      Fail<InvalidArgumentError>("the last dispatch failed, so there is nothing to combine");
    const auto run_of = [&](int expert) {
      return self.RunFrom(transfer, expert / self.local, expert % self.local, peers);
    };
    for (int expert = 0; expert < self.shape.experts; ++expert) {
      if (run_of(expert).rows != self.sent[expert].rows) peers.active[expert / self.local] = 0;
    }
    for (int expert = 0; expert < self.shape.experts; ++expert) {
      const Run mine = self.sent[expert];
      if (const Run theirs = run_of(expert); theirs.rows == mine.rows) {
        self.CopyIn(transfer, expert / self.local, theirs, mine.first);
      } else if (mine.rows > 0) {
        std::ranges::fill(
            transfer.received.subspan(mine.first * transfer.row_bytes, mine.rows * transfer.row_bytes),
            std::byte{0});
      }
    }
  });
}

}  // namespace moiety::ep
