#include "transport/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>

#include "base/arithmetic.h"
#include "base/error.h"

namespace moiety {
namespace {

constexpr std::int64_t kPageBytes = 4096;
constexpr std::chrono::microseconds kPatience{200};

// The header's page, then each channel. The last entry is the region's size.
std::vector<std::int64_t> ChannelOffsets(std::span<const std::int64_t> channel_bytes) {
  if (Count(channel_bytes) > SharedMemoryTransport::kMaxChannels) {
    Fail<InvalidArgumentError>("{} channels were asked for; shared memory has at most {}",
                               channel_bytes.size(), SharedMemoryTransport::kMaxChannels);
  }
  std::vector<std::int64_t> offsets = {kPageBytes};
  for (const std::int64_t bytes : channel_bytes)
    offsets.push_back(offsets.back() + RoundUp(bytes, kPageBytes));
  return offsets;
}

}  // namespace

// A new region's zeros are a valid header.
struct SharedMemoryTransport::Header {
  // Says whose message a channel holds. The incarnation is 0 while the message is being written.
  struct Stamp {
    std::atomic<std::uint64_t> incarnation;
    Counter epoch;
  };

  Stamp stamps[kMaxChannels];
  Counter published[kMaxChannels];             // The sequence number of the message in the channel.
  alignas(64) Counter released[kMaxChannels];  // The last exchange that this rank has finished reading.
  alignas(64) std::atomic<bool> asleep;        // Spares the peers a system call when nobody needs waking.
};

FileDescriptor SharedMemoryTransport::CreateRegion(std::span<const std::int64_t> channel_bytes) {
  static_assert(sizeof(Header) <= kPageBytes);
  const std::int64_t bytes = ChannelOffsets(channel_bytes).back();
  FileDescriptor region(memfd_create("moiety-exchange", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // Sealed, since a region that shrank would kill its readers with SIGBUS.
  if (!region.valid() || ftruncate(region.get(), bytes) != 0 ||
      fcntl(region.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    const int error = errno;
    Fail("cannot create {} of shared memory: {}", FormatBytes(bytes), SystemMessage(error));
  }
  return region;
}

SharedMemoryTransport::SharedMemoryTransport(int rank, std::span<const Member> members, std::uint32_t epoch,
                                             std::span<const std::int64_t> channel_bytes)
    : rank_(rank), epoch_(epoch), channel_offsets_(ChannelOffsets(channel_bytes)) {
  const std::int64_t bytes = channel_offsets_.back();
  for (int peer = 0; peer < Count(members); ++peer) {
    struct stat info {};
    if (fstat(members[peer].region, &info) != 0 || info.st_size != bytes) {
      Fail<InvalidArgumentError>("rank {}'s shared memory has {} bytes, but rank {} expects {}", peer,
                                 info.st_size, rank, bytes);
    }
    const auto access = peer == rank ? Mapping::Access::kReadWrite : Mapping::Access::kRead;
    regions_.push_back(Mapping::Shared(members[peer].region, bytes, access));
    incarnations_.push_back(members[peer].incarnation);
  }
}

SharedMemoryTransport::Header& SharedMemoryTransport::HeaderOf(int peer) const {
  return *reinterpret_cast<Header*>(regions_[peer].data());
}

DeviceBytes SharedMemoryTransport::Inbox(int channel, int peer) const {
  return {regions_[peer].data() + channel_offsets_[channel],
          channel_offsets_[channel + 1] - channel_offsets_[channel]};
}

Status SharedMemoryTransport::Acquire(int channel, Deadline deadline) {
  const Status status = AwaitAll(&Header::released, channel, deadline);
  if (status.ok()) HeaderOf(rank_).stamps[channel].incarnation = 0;
  return status;
}

void SharedMemoryTransport::Publish(int channel) {
  Header& own = HeaderOf(rank_);
  own.stamps[channel].epoch = epoch_;
  own.stamps[channel].incarnation = incarnations_[rank_];
  Advance(own.published[channel], ++sequences_[channel]);
}

Status SharedMemoryTransport::Receive(int channel, Deadline deadline) {
  const Status status = AwaitAll(&Header::published, channel, deadline);
  return status.ok() ? CheckStamps(channel) : status;
}

Status SharedMemoryTransport::Release(int channel) {
  const Status status = CheckStamps(channel);
  Advance(HeaderOf(rank_).released[channel], sequences_[channel]);
  return status;
}

Status SharedMemoryTransport::CheckStamps(int channel) const {
  for (int peer = 0; peer < ranks(); ++peer) {
    const Header& header = HeaderOf(peer);
    if (header.stamps[channel].incarnation != incarnations_[peer] || header.stamps[channel].epoch != epoch_ ||
        header.published[channel] != sequences_[channel]) {
      return {Status::Code::kBadMessage, peer};
    }
  }
  return {};
}

Status SharedMemoryTransport::AwaitAll(Counter (Header::*counters)[kMaxChannels], int channel,
                                       Deadline deadline) {
  // Sequence numbers wrap, so they are compared by their difference.
  const auto reached = [&](std::uint32_t value) {
    return static_cast<std::int32_t>(value - sequences_[channel]) >= 0;
  };
  for (int peer = 0; peer < ranks(); ++peer) {
    const Counter& counter = (HeaderOf(peer).*counters)[channel];
    if (YieldUntil([&] { return reached(counter); }, kPatience)) continue;
    HeaderOf(rank_).asleep = true;
    for (std::uint32_t seen = counter; !reached(seen) && Clock::now() < deadline; seen = counter) {
      FutexWait(counter, seen, deadline);
    }
    HeaderOf(rank_).asleep = false;
    if (!reached(counter)) return {Status::Code::kTimedOut, peer};
  }
  return {};
}

// A sleeper raises its flag and then reads the counter; this does the reverse, so one sees the other.
void SharedMemoryTransport::Advance(Counter& counter, std::uint32_t value) {
  counter = value;
  for (int peer = 0; peer < ranks(); ++peer) {
    if (HeaderOf(peer).asleep) return FutexWakeAll(counter);
  }
}

}  // namespace moiety
