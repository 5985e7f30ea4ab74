#include "transport/stream_transport.h"

#include <algorithm>
#include <cstring>

#include "base/log.h"
#include "base/require.h"

namespace moiety {
namespace {

// A Label in the fixed-size form that peers read.
struct WireLabel {
  char terms[252];
  std::int32_t size;
};

WireLabel ToWire(const StreamTransport::Label& label) {
  WireLabel wire{{}, label.size};
  label.terms.copy(wire.terms, sizeof(wire.terms));
  return wire;
}

}  // namespace

StreamTransport::StreamTransport(const ep::Group& group, std::unique_ptr<CommStream> comm_stream,
                                 std::int64_t box_bytes, int channels)
    : comm_stream_(std::move(comm_stream)),
      box_bytes_(RoundUp(box_bytes, 256)),
      outboxes_(comm_stream_->Export(channels * box_bytes_)),
      transport_(group, {.channel_bytes = sizeof(WireLabel),
                         .terms = fmt::format("a GPU buffer of {} bytes", box_bytes_),
                         .note = handles_.note(),
                         .survivor = true}),
      own_active_(std::make_shared<std::vector<std::int32_t>>(group.size, 1)) {
  is_usable_ = Connect(group);
  const std::int64_t table_bytes = kMaxChannels * sizeof(std::byte*) * ranks();
  pinned_ = comm_stream_->AllocatePinned(table_bytes);
  tables_ = comm_stream_->Allocate(table_bytes + sizeof(std::int32_t) * ranks());
  auto* boxes = reinterpret_cast<const std::byte**>(pinned_.get());
  for (int channel = 0; channel < kMaxChannels; ++channel) {
    for (int peer = 0; peer < ranks(); ++peer) {
      const DeviceBytes all = (peer == rank() ? outboxes_.memory : imported_[peer]).bytes;
      *boxes++ = all.empty() || channel >= channels ? nullptr : all.address() + channel * box_bytes_;
    }
  }
  comm_stream_->Copy(pinned_.get(), table_bytes, tables_.bytes.address());
  comm_stream_->Synchronize();
  pinned_ints_ = reinterpret_cast<std::int32_t*>(pinned_.get());
  *fault() = all_to_all::Fault::kNone;
}

// Waits for the queued host callbacks, since they use this object.
StreamTransport::~StreamTransport() {
  try {
    comm_stream_->Synchronize();
  } catch (const Error& error) {
    LogWarning(error.what());
  }
}

bool StreamTransport::Connect(const ep::Group& group) {
  imported_ = handles_.Swap(group, transport_, outboxes_.handle, [&](const FileDescriptor& handle) {
    return comm_stream_->Import(handle, outboxes_.memory.bytes.size());
  });
  std::vector<int> present;
  bool reads_all = true;
  for (int peer = 0; peer < ranks(); ++peer) {
    if (!transport_.IsConnected(peer)) continue;
    present.push_back(peer);
    reads_all &= peer == rank() || !imported_[peer].bytes.empty();
  }
  return std::ranges::count(group.Gather(reads_all ? "yes" : "no", present), "no") == 0;
}

void StreamTransport::Rethrow() {
  const std::lock_guard lock(mutex_);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void StreamTransport::Enter(const ep::GpuPeers& peers) {
  if (!is_usable_) Fail("the ranks cannot all read each other's GPU memory");
  Require(peers.active.empty() || Count(peers.active) >= ranks(), "the number of entries for active ranks",
          peers.active.size(), fmt::format("at least {}", ranks()));
  comm_stream_->Await(peers.stream);
  if (!peers.active.empty()) comm_stream_->Copy(peers.active.data(), active().size_bytes(), active().data());
}

void StreamTransport::Leave(const ep::GpuPeers& peers) {
  if (!peers.active.empty() && !peers.requires_all)
    comm_stream_->Copy(active().data(), active().size_bytes(), peers.active.data());
}

void StreamTransport::OnHost(const ep::GpuPeers& peers, std::function<void(const ep::Peers&)> step) {
  comm_stream_->CallHost([this, peers, step = std::move(step)] {
    try {
      if (peers.active.empty()) std::ranges::copy(*own_active_, active().begin());
      if (peers.requires_all && peers.ignores_list) std::ranges::fill(active(), 1);
      const std::vector before(active().begin(), active().end());
      step({active(), peers.timeout});
      if (peers.active.empty() && !peers.requires_all) std::ranges::copy(active(), own_active_->begin());
      const auto lost = std::ranges::mismatch(before, active()).in1;
      if (peers.requires_all && lost != before.end())
        Fail<RankError>("rank {} was silent for too long, has left this rank out, or failed a checksum",
                        lost - before.begin());
    } catch (const std::exception&) {
      const std::lock_guard lock(mutex_);
      if (!error_) error_ = std::current_exception();
    }
  });
}

bool StreamTransport::Meet(int channel, const ChannelOrder& order, const ep::GpuPeers& peers) {
  Enter(peers);
  OnHost(peers, [=, this](const ep::Peers& now) {
    transport_.Meet(channel, order, now);
    for (int peer = 0; peer < ranks(); ++peer)
      restarts_ |= now.active[peer] != 0 && !transport_.HasSameChannels(peer);
    if (!restarts_) return;
    for (int peer = 0; peer < ranks(); ++peer) transport_.Rejoin(peer);
    if (!transport_.Meet(channel / 2 * 2, kPlainOrder, now))
      Fail<RankError>("with CUDA tensors, all active ranks must unmask each other before the same call");
  });
  Leave(peers);
  comm_stream_->Synchronize();
  const bool restarts = std::exchange(restarts_, false);
  Rethrow();
  return restarts;
}

void StreamTransport::Send(int channel, const Label& label, const ep::GpuPeers& peers,
                           FunctionRef<void(std::byte*)> write) {
  if (label.size > label.most_size)
    Fail<InvalidArgumentError>("a message needs more than the buffer's {}; make the buffer larger",
                               FormatBytes(box_bytes_));
  Enter(peers);
  OnHost(peers, [=, this](const ep::Peers& now) {
    transport_.Meet(channel, kPlainOrder, now);
    transport_.Acquire(channel, now);
  });
  write(outboxes_.memory.bytes.address() + channel * box_bytes_);
  OnHost(peers, [channel, wire = ToWire(label), this](const ep::Peers& now) {
    std::memcpy(transport_.Outbox(channel).data(), &wire, sizeof(wire));
    transport_.Publish(channel, now, [](int, GatherList&) {});
  });
  Leave(peers);
  comm_stream_->Mark()(peers.stream);
}

// Reads the sizes of the peers' messages. A message with other terms, or too large a size, is left out and
// reported by an exception.
void StreamTransport::ReadLabels(int channel, const Label& label) {
  const WireLabel own = ToWire(label);
  std::string complaint;
  for (int peer = 0; peer < ranks(); ++peer) {
    if (active()[peer] == 0) continue;
    WireLabel theirs;
    std::memcpy(&theirs, transport_.Inbox(channel, peer).data(), sizeof(theirs));
    if (std::ranges::equal(theirs.terms, own.terms) && theirs.size <= label.most_size) {
      sizes()[peer] = theirs.size;
    } else {
      complaint = fmt::format("rank {} {}", peer,
                              std::string_view(theirs.terms, strnlen(theirs.terms, sizeof(theirs.terms))));
    }
  }
  if (!complaint.empty())
    Fail<InvalidArgumentError>("the ranks disagree: rank {} {}; {}", rank(), label.terms, complaint);
}

all_to_all::Inboxes StreamTransport::Receive(int channel, const Label& label, const ep::GpuPeers& peers) {
  Enter(peers);
  OnHost(peers, [=, this](const ep::Peers& now) {
    std::ranges::fill(sizes(), -1);
    transport_.Receive(channel, now);
    ReadLabels(channel, label);
  });
  Leave(peers);
  auto* boxes = reinterpret_cast<const std::byte**>(tables_.bytes.address());
  auto* copied_sizes = reinterpret_cast<std::int32_t*>(boxes + kMaxChannels * ranks());
  comm_stream_->Copy(sizes().data(), sizes().size_bytes(), copied_sizes);
  return {boxes + channel * ranks(), copied_sizes};
}

void StreamTransport::Discard(int channel, const ep::GpuPeers& peers) {
  Enter(peers);
  OnHost(peers, [=, this](const ep::Peers& now) {
    transport_.Meet(channel, kPlainOrder, now);
    transport_.Discard(channel, now);
  });
  Leave(peers);
}

ep::GpuEvent StreamTransport::Release(int channel, const ep::GpuPeers& peers) {
  OnHost(peers, [=, this](const ep::Peers& now) {
    transport_.Confirm(channel, now);
    transport_.Release(channel);
    const all_to_all::Fault met = std::exchange(*fault(), all_to_all::Fault::kNone);
    if (met == all_to_all::Fault::kNoRoom)
      Fail<InvalidArgumentError>("more rows have come than there was room for");
    if (met == all_to_all::Fault::kBadRuns) {
      Fail<InvalidArgumentError>(
          "an earlier call moved no rows: they overlapped, did not fit their arrays, or were not all "
          "answered");
    }
  });
  Leave(peers);
  return comm_stream_->Mark();
}

}  // namespace moiety
