#include "transport/ucx_link.h"

#include <poll.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "base/checksum.h"
#include "base/error.h"
#include "base/log.h"
#include "transport/ucx_worker.h"

namespace moiety {
namespace {

using namespace std::chrono_literals;
using Extent = GatherList::Extent;

// A fragment fits one TCP segment of UCX's, so the receiver gets it without a further copy.
constexpr std::int64_t kFragmentBytes = 240 << 10;
constexpr int kFragmentExtents = 256;
constexpr int kNoticeTag = kMaxChannels;
// More fragments than any gather list needs. A longer backlog means that the peer has stopped reading.
constexpr int kMaxBacklog = 1 << 17;

std::int64_t TotalBytes(std::span<const Extent> extents) {
  std::int64_t bytes = 0;
  for (const Extent& extent : extents) bytes += extent.bytes;
  return bytes;
}

template <class T>
void Append(std::vector<std::byte>& bytes, std::span<const T> items) {
  const std::span raw = std::as_bytes(items);
  bytes.insert(bytes.end(), raw.begin(), raw.end());
}

// A lock guard that announces the caller first, so that the progress thread gives way.
class CallerLock {
 public:
  CallerLock(std::mutex& mutex, std::atomic<int>& callers) {
    ++callers;
    lock_ = std::unique_lock(mutex);
    --callers;
  }

 private:
  std::unique_lock<std::mutex> lock_;
};

}  // namespace

enum class UcxLink::Kind : std::uint8_t { kHead, kBody, kLeftOut, kRelease, kKeepalive, kOffer };

// The header of every active message. In a fragment, a table of extents follows, and then their bytes. An
// offer follows as a trailer.
struct UcxLink::Header {
  std::uint64_t checksum;  // Of the header with this field at 0, and of each part that follows in turn.
  std::uint64_t incarnation;
  SequenceNumber sequence;
  std::int64_t head_bytes;  // Totals for the whole gather list: fragments may arrive in any order.
  std::int64_t body_bytes;
  std::uint32_t epoch;
  std::int32_t sender;
  std::uint32_t extents;
  std::uint16_t channel;
  Kind kind;
  std::uint8_t unused;
};

UcxLink::UcxLink(int rank, std::uint32_t epoch, const SharedMemoryLink& own, const std::string& devices)
    : rank_(rank),
      epoch_(epoch),
      own_(own),
      worker_(
          std::make_unique<UcxWorker>(devices, [this](UcxWorker::Bytes message) { OnMessage(message); })) {}

UcxLink::~UcxLink() {
  stopping_ = true;
  wake_.Set();
  if (thread_.joinable()) thread_.join();
}

std::string UcxLink::Address() {
  const CallerLock lock(mutex_, callers_);
  return worker_->Address();
}

void UcxLink::Connect(int peer, const RegionAddress& region, const std::string& address) {
  const CallerLock lock(mutex_, callers_);
  Mapping image = Mapping::Sparse(kMaxChannels * region.channel_bytes);
  worker_->Connect(peer, address);
  peers_[peer].region = region;
  peers_[peer].image = std::move(image);
}

void UcxLink::Start() {
  const CallerLock lock(mutex_, callers_);
  // The wait is short, since a peer may be behind a cut link.
  const Deadline deadline = Clock::now() + std::chrono::milliseconds(100);
  while (worker_->Greeting() && Clock::now() < deadline) {
    if (!worker_->Progress()) std::this_thread::yield();
  }
  if (!thread_.joinable()) thread_ = std::thread(&UcxLink::ProgressLoop, this);
  HandOver();
}

void UcxLink::Disconnect(int peer) {
  const CallerLock lock(mutex_, callers_);
  if (peers_.erase(peer) > 0) worker_->CutOff(peer);
}

void UcxLink::ProgressLoop() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pollfd events[] = {{wake_.fd(), POLLIN, 0}, {worker_->event_fd(), POLLIN, 0}};
  const auto sleep = [&](int watched, int milliseconds) {
    if (poll(events, watched, milliseconds) > 0 && events[0].revents != 0) wake_.Clear();
  };
  while (!stopping_) {
    // While the caller drives the worker often, waking for each message as well would only take its core.
    if (caller_came_.exchange(false) || callers_ > 0) {
      sleep(1, 1);
      continue;
    }
    std::unique_lock lock(mutex_);
    const bool idle = !worker_->Progress() && worker_->Arm();
    lock.unlock();
    if (idle) sleep(2, 100);
  }
}

// Hands the worker back to the progress thread, which must take over now if anything is unsent, and can
// otherwise stay away for a moment.
void UcxLink::HandOver() {
  const bool unsent =
      std::ranges::any_of(peers_, [&](const auto& entry) { return worker_->Backlog(entry.first) > 0; });
  caller_came_ = !unsent;
  if (unsent) wake_.Set();
}

bool UcxLink::IsCorrupted(int peer) const { return peers_.at(peer).corrupted; }

bool UcxLink::Wait(int, FunctionRef<bool()> ready, Deadline deadline) {
  const CallerLock lock(mutex_, callers_);
  for (Deadline sleep_from = Clock::now() + 200us; !ready();) {
    const bool busy = worker_->Progress();
    const Deadline now = Clock::now();
    if (now >= deadline) break;
    if (busy) {
      sleep_from = now + 200us;
    } else if (now < sleep_from) {
      std::this_thread::yield();
    } else if (worker_->Arm()) {
      pollfd event{worker_->event_fd(), POLLIN, 0};
      poll(&event, 1, static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(deadline - now).count()));
    }
  }
  HandOver();
  return ready();
}

const std::byte* UcxLink::Inbox(int peer, int channel) const {
  const Peer& from = peers_.at(peer);
  return from.image.data() + channel * from.region.channel_bytes;
}

UcxLink::Header UcxLink::MakeHeader(Kind kind, int channel, SequenceNumber sequence) const {
  return {.incarnation = own_.address().incarnation,
          .sequence = sequence,
          .epoch = epoch_,
          .sender = rank_,
          .channel = static_cast<std::uint16_t>(channel),
          .kind = kind};
}

void UcxLink::Send(int peer, int tag, Header header, std::span<const Extent> extents,
                   std::span<const std::byte> trailer) {
  header.extents = extents.size();
  std::uint64_t checksum = Checksum(std::as_bytes(extents), Checksum(std::as_bytes(std::span(&header, 1))));
  std::vector<UcxWorker::Bytes> pieces;
  for (const Extent& extent : extents) {
    pieces.emplace_back(own_.Outbox(header.channel) + extent.offset, extent.bytes);
    checksum = Checksum(pieces.back(), checksum);
  }
  header.checksum = trailer.empty() ? checksum : Checksum(trailer, checksum);
  std::vector<std::byte> prefix;
  Append<Header>(prefix, {&header, 1});
  Append(prefix, extents);
  Append(prefix, trailer);
  worker_->Send(peer, tag, std::move(prefix), pieces);
}

void UcxLink::Notify(int peer, const Header& header, std::span<const std::byte> trailer) {
  if (worker_->Backlog(peer) > kMaxBacklog) worker_->CutOff(peer);
  Send(peer, kNoticeTag, header, {}, trailer);
}

// Cuts off the peers that still have unsent fragments, which would reach them with the new bytes under the
// old header.
void UcxLink::Retract(int channel) {
  const CallerLock lock(mutex_, callers_);
  for (const auto& entry : peers_) {
    if (worker_->Sending(entry.first, channel)) worker_->CutOff(entry.first);
  }
}

void UcxLink::Publish(int channel, SequenceNumber sequence, std::span<const std::int32_t> active,
                      FillGatherList describe) {
  const CallerLock lock(mutex_, callers_);
  for (const auto& entry : peers_) {
    const int peer = entry.first;
    if (active[peer] == 0) {
      Notify(peer, MakeHeader(Kind::kLeftOut, channel, sequence));
      continue;
    }
    gather_list_.Reset(own_.Outbox(channel));
    describe(peer, gather_list_);
    Header header = MakeHeader(Kind::kHead, channel, sequence);
    header.head_bytes = TotalBytes(gather_list_.head());
    header.body_bytes = TotalBytes(gather_list_.body());
    if (header.head_bytes + header.body_bytes == 0) Notify(peer, header);
    SendFragments(peer, header, gather_list_.head());
    header.kind = Kind::kBody;
    SendFragments(peer, header, gather_list_.body());
  }
  HandOver();
}

void UcxLink::SendFragments(int peer, const Header& header, std::span<const Extent> extents) {
  std::vector<Extent> table;
  std::int64_t room = kFragmentBytes;
  const auto flush = [&] {
    Send(peer, header.channel, header, table);
    table.clear();
    room = kFragmentBytes;
  };
  for (Extent rest : extents) {
    while (rest.bytes > 0) {
      const std::int64_t bytes = std::min(rest.bytes, room);
      table.push_back({rest.offset, bytes});
      rest = {rest.offset + bytes, rest.bytes - bytes};
      room -= bytes;
      if (room == 0 || Count(table) == kFragmentExtents) flush();
    }
  }
  if (!table.empty()) flush();
}

void UcxLink::Release(int channel, SequenceNumber sequence) {
  const CallerLock lock(mutex_, callers_);
  released_[channel] = sequence;
  for (const auto& entry : peers_) Notify(entry.first, MakeHeader(Kind::kRelease, channel, sequence));
  HandOver();
}

// An offer is repeated in place of the keepalive, since it may have been lost with a closed connection.
void UcxLink::SendKeepalive() {
  const CallerLock lock(mutex_, callers_);
  for (const auto& entry : peers_) {
    if (worker_->Backlog(entry.first) > 0) continue;
    if (entry.second.own_offer.version == 0) {
      Notify(entry.first, MakeHeader(Kind::kKeepalive, 0, 0));
    } else {
      SendOffer(entry.first, /*is_new=*/false);
    }
  }
  HandOver();
}

void UcxLink::Post(int peer, const RejoinOffer& offer, const Numbering& numbering) {
  const CallerLock lock(mutex_, callers_);
  peers_.at(peer).numbering = numbering;
  SendOffer(peer, /*is_new=*/std::exchange(peers_.at(peer).own_offer, offer).id != offer.id);
  HandOver();
}

// A closed connection is tried once for each offer, and again only after a sign of life. UCX loses a file
// descriptor with each try at a dead peer.
void UcxLink::SendOffer(int peer, bool is_new) {
  Peer& target = peers_.at(peer);
  const RejoinOffer& offer = target.own_offer;
  const bool has_spoken =
      std::exchange(target.keepalives_at_reconnect, target.keepalives) != target.keepalives;
  if (offer.id != 0 && (is_new || has_spoken)) worker_->Reconnect(peer);
  Notify(peer, MakeHeader(Kind::kOffer, 0, 0), std::as_bytes(std::span(&offer, 1)));
}

RejoinOffer UcxLink::OfferFrom(int peer) {
  const CallerLock lock(mutex_, callers_);
  return peers_.at(peer).their_offer;
}

// Closing an endpoint does not shut its peer out, so every message has to prove whose it is.
void UcxLink::OnMessage(std::span<const std::byte> message) {
  Header header{};
  if (message.size() < sizeof(header)) return;
  std::memcpy(&header, message.data(), sizeof(header));
  if (!Verify(header, message.subspan(sizeof(header)))) return OnCorruption(header);
  const auto found = peers_.find(header.sender);
  if (found == peers_.end() || header.incarnation != found->second.region.incarnation ||
      header.epoch != epoch_ || header.channel >= kMaxChannels) {
    return;
  }
  Peer& peer = found->second;
  Channel& channel = peer.channels[header.channel];
  ++peer.keepalives;  // Any message counts as a keepalive, since keepalives cannot overtake a long send.
  if (header.kind == Kind::kKeepalive) return;
  if (header.kind == Kind::kOffer) {
    RejoinOffer offer;
    if (message.size() != sizeof(header) + sizeof(offer)) return;
    std::memcpy(&offer, &message[sizeof(header)], sizeof(offer));
    if (offer.version > peer.their_offer.version) peer.their_offer = offer;
  } else if (header.kind == Kind::kRelease) {
    channel.released = std::max(channel.released.load(), header.sequence);
  } else if (header.kind == Kind::kLeftOut) {
    channel.left_out = std::max(channel.left_out.load(), header.sequence);
  } else if (IsExpected(peer, header)) {
    OnFragment(peer, header);
  }
}

// Only the next message that this rank will read is taken. Any other is late, and the image may be in use.
bool UcxLink::IsExpected(const Peer& peer, const Header& fragment) const {
  const Numbering& numbering = peer.numbering;
  const auto own = std::ranges::find(numbering.channels, fragment.channel) - numbering.channels.begin();
  return own < kMaxChannels && fragment.sequence > peer.channels[fragment.channel].whole &&
         fragment.sequence == std::max(released_[own] + 1, numbering.firsts[own]) + numbering.shifts[own];
}

bool UcxLink::Verify(Header header, std::span<const std::byte> payload) {
  if (header.extents > payload.size() / sizeof(Extent)) return false;
  const std::span table = payload.first(header.extents * sizeof(Extent));
  std::span data = payload.subspan(table.size());
  const std::uint64_t expected = std::exchange(header.checksum, 0);
  std::uint64_t checksum = Checksum(table, Checksum(std::as_bytes(std::span(&header, 1))));
  received_.clear();
  for (std::uint32_t i = 0; i < header.extents; ++i) {
    Extent extent{};
    std::memcpy(&extent, &table[i * sizeof(Extent)], sizeof(Extent));
    if (extent.bytes < 0 || extent.bytes > std::ssize(data)) return false;
    received_.push_back({extent.offset, data.first(extent.bytes)});
    checksum = Checksum(received_.back().bytes, checksum);
    data = data.subspan(extent.bytes);
  }
  return (data.empty() ? checksum : Checksum(data, checksum)) == expected;
}

// The header itself may be what is damaged, so either of the two ways in which it names the sender will do.
void UcxLink::OnCorruption(const Header& header) {
  auto sender = std::ranges::find(peers_, header.incarnation,
                                  [](const auto& entry) { return entry.second.region.incarnation; });
  if (sender == peers_.end() && header.epoch == epoch_) sender = peers_.find(header.sender);
  if (sender != peers_.end() && !sender->second.corrupted.exchange(true))
    LogWarning("a message from another host has failed its checksum, and was dropped");
}

void UcxLink::OnFragment(Peer& peer, const Header& header) {
  Channel& channel = peer.channels[header.channel];
  if (channel.arriving != header.sequence) {
    channel.arriving = header.sequence;
    channel.head_bytes = channel.body_bytes = 0;
  }
  std::byte* image = peer.image.data() + header.channel * peer.region.channel_bytes;
  for (const auto& [offset, bytes] : received_) {
    if (offset < 0 || offset > peer.region.channel_bytes - std::ssize(bytes)) return;
    std::memcpy(image + offset, bytes.data(), bytes.size());
    (header.kind == Kind::kHead ? channel.head_bytes : channel.body_bytes) += std::ssize(bytes);
  }
  if (channel.head_bytes != header.head_bytes) return;
  channel.head = header.sequence;
  if (channel.body_bytes == header.body_bytes) channel.whole = header.sequence;
}

Arrival UcxLink::Check(int peer, int channel, SequenceNumber sequence) const {
  const Channel& state = peers_.at(peer).channels[channel];
  if (state.whole == sequence) return Arrival::kWhole;
  if (state.left_out >= sequence) return Arrival::kMissed;
  return state.head == sequence ? Arrival::kHead : Arrival::kPending;
}

SequenceNumber UcxLink::Released(int peer, int channel) const {
  return peers_.at(peer).channels[channel].released;
}

std::uint64_t UcxLink::Keepalives(int peer) const { return peers_.at(peer).keepalives; }

}  // namespace moiety
