#include "transport/shared_memory_link.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cerrno>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/random.h"

namespace moiety {
namespace {

constexpr std::int64_t kPageBytes = 4096;
constexpr std::chrono::microseconds kSpin{2};
constexpr std::chrono::microseconds kPatience{200};
// A region that shrank would kill its readers with SIGBUS.
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW;

constexpr std::int64_t kHeaderBytes = kPageBytes + ep::kMaxRanks * sizeof(RejoinOffer);

// An offer as the words in which it is shared. The first is its version.
using OfferWords = std::array<std::uint64_t, sizeof(RejoinOffer) / 8>;

std::int64_t RegionBytes(std::int64_t channel_bytes) { return kHeaderBytes + kMaxChannels * channel_bytes; }

bool MeasuresAt(int channel, SequenceNumber sequence) {
  return channel == 0 && (sequence < 8 || sequence % 8 == 0);
}

FileDescriptor CreateFile(std::int64_t bytes) {
  // Going past this limit would raise SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < static_cast<rlim_t>(bytes)) {
    Fail("the limit on file sizes is below {}", FormatBytes(bytes));
  }
  FileDescriptor file(memfd_create("moiety-exchange", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.valid() || ftruncate(file.get(), bytes) != 0 || fcntl(file.get(), F_ADD_SEALS, kSeals) != 0) {
    throw Error(SystemMessage(errno));
  }
  return file;
}

}  // namespace

// The start of a region: the protocol's state, which peers poll. A new region's zeros are a valid
// header.
struct SharedMemoryLink::Header {
  struct alignas(64) ChannelState {
    // Twice the sequence number of the message, plus 1 once it is being overwritten.
    std::atomic<std::uint64_t> version;
    // The number of the last of the peers' messages that this rank has finished reading.
    std::atomic<SequenceNumber> released;
    std::atomic<std::uint64_t> addressees[ep::kMaxRanks / 64];
  };

  std::atomic<std::uint64_t> incarnation;
  std::atomic<std::uint64_t> keepalives;
  std::atomic<bool> asleep;                        // Spares the peers a system call when nobody needs waking.
  alignas(64) std::atomic<std::uint32_t> changes;  // The futex that sleeping peers wait on.
  ChannelState channels[kMaxChannels];
  // The cache line that MeasureDistances times. It lies apart, so that no prefetcher brings it along.
  alignas(2048) std::atomic<SequenceNumber> probe;
  // By peer. An offer's version is 0 while it is being written.
  alignas(kPageBytes) std::atomic<std::uint64_t> offers[ep::kMaxRanks][std::tuple_size_v<OfferWords>];
};

SharedMemoryLink::SharedMemoryLink(int rank, std::int64_t channel_bytes)
    : rank_(rank), address_{getpid(), -1, RandomBits(), RoundUp(channel_bytes, kPageBytes)} {
  static_assert(sizeof(Header) == kHeaderBytes);
  const std::int64_t bytes = RegionBytes(address_.channel_bytes);
  try {
    fd_ = CreateFile(bytes);
    own_ = std::make_shared<Mapping>(Mapping::Shared(fd_.get(), bytes, Mapping::Access::kReadWrite));
    address_.fd = fd_.get();
  } catch (const Error& error) {
    sharing_error_ = error.what();
    own_ = std::make_shared<Mapping>(Mapping::Sparse(bytes));
  }
  HeaderOf(*own_).incarnation = address_.incarnation;
  regions_[rank] = own_;
}

void SharedMemoryLink::Attach(int peer, const RegionAddress& address) {
  const std::string path = fmt::format("/proc/{}/fd/{}", address.pid, address.fd);
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  if (!file.valid()) Fail("cannot open {}: {}", path, SystemMessage(errno));
  // In another PID namespace, the same path leads to some other file.
  const std::int64_t bytes = RegionBytes(address.channel_bytes);
  struct stat info {};
  if (fstat(file.get(), &info) == 0 && info.st_size == bytes && fcntl(file.get(), F_GET_SEALS) >= kSeals) {
    auto region = std::make_shared<Mapping>(Mapping::Shared(file.get(), bytes, Mapping::Access::kRead));
    if (HeaderOf(*region).incarnation == address.incarnation) regions_[peer] = std::move(region);
  }
  if (!regions_.contains(peer)) Fail("{} is not its memory", path);
}

std::byte* SharedMemoryLink::Channel(const Mapping& region, int channel) {
  return region.data() + kHeaderBytes + channel * ((region.size() - kHeaderBytes) / kMaxChannels);
}

void SharedMemoryLink::Retract(int channel) {
  HeaderOf(*own_).channels[channel].version |= 1;
  // Peers must see the odd version before any new bytes.
  std::atomic_thread_fence(std::memory_order_release);
}

void SharedMemoryLink::Publish(int channel, SequenceNumber sequence, std::span<const std::int32_t> active,
                               FillGatherList) {
  Header::ChannelState& state = HeaderOf(*own_).channels[channel];
  for (int first = 0; first < Count(active); first += 64) {
    std::uint64_t bits = 0;
    for (int peer = first; peer < std::min(first + 64, Count(active)); ++peer) {
      bits |= std::uint64_t{active[peer] != 0} << (peer - first);
    }
    state.addressees[first / 64].store(bits, std::memory_order_relaxed);
  }
  if (MeasuresAt(channel, sequence)) HeaderOf(*own_).probe.store(sequence, std::memory_order_relaxed);
  state.version.store(2 * sequence, std::memory_order_release);
  Announce();
}

void SharedMemoryLink::Release(int channel, SequenceNumber sequence) {
  HeaderOf(*own_).channels[channel].released.store(sequence, std::memory_order_release);
  Announce();
  if (MeasuresAt(channel, sequence)) MeasureDistances();
}

// Times the read of a line that each peer has just written: some 25 ns from a shared cache, 100 or more
// without.
void SharedMemoryLink::MeasureDistances() {
  constexpr std::chrono::nanoseconds kDistant{70};
  for (const auto& [peer, region] : regions_) {
    if (peer == rank_) continue;
    const std::atomic<SequenceNumber>& probe = HeaderOf(*region).probe;
    Clock::now();  // Brings the clock's own code into the cache.
    const Deadline before = Clock::now();
    const Deadline start = Clock::now();
    probe.load();
    const bool slow = Clock::now() - start > start - before + kDistant;
    distances_[peer] = std::clamp(distances_[peer] + (slow ? 1 : -1), 0, kDistanceSamples);
  }
}

void SharedMemoryLink::SendKeepalive() { ++HeaderOf(*own_).keepalives; }

void SharedMemoryLink::Post(int peer, const RejoinOffer& offer, const Numbering&) {
  auto& shared = HeaderOf(*own_).offers[peer];
  const auto words = std::bit_cast<OfferWords>(offer);
  shared[0] = 0;
  for (int i = Count(words) - 1; i >= 0; --i) shared[i] = words[i];
}

RejoinOffer SharedMemoryLink::OfferFrom(int peer) {
  const auto& shared = HeaderOf(*regions_.at(peer)).offers[rank_];
  OfferWords words;
  std::ranges::copy(shared, words.begin());
  return words[0] != 0 && words[0] == shared[0] ? std::bit_cast<RejoinOffer>(words) : RejoinOffer();
}

// Wakes the peers that sleep in Wait. A sleeper raises its flag and then reads `changes`; Announce raises
// `changes` and then reads the flags, so one of the two sees the other.
void SharedMemoryLink::Announce() {
  ++HeaderOf(*own_).changes;
  for (const auto& entry : regions_) {
    if (HeaderOf(*entry.second).asleep) return FutexWakeAll(HeaderOf(*own_).changes);
  }
}

Arrival SharedMemoryLink::Check(int peer, int channel, SequenceNumber sequence) const {
  // When Check confirms a message, the reads of that message must be over first.
  std::atomic_thread_fence(std::memory_order_acquire);
  const Header::ChannelState& state = HeaderOf(*regions_.at(peer)).channels[channel];
  if (state.version < 2 * sequence) return Arrival::kPending;
  const bool addressed = (state.addressees[rank_ / 64] >> (rank_ % 64) & 1) != 0;
  return addressed && state.version == 2 * sequence ? Arrival::kWhole : Arrival::kMissed;
}

SequenceNumber SharedMemoryLink::Released(int peer, int channel) const {
  return HeaderOf(*regions_.at(peer)).channels[channel].released;
}

std::uint64_t SharedMemoryLink::Keepalives(int peer) const { return HeaderOf(*regions_.at(peer)).keepalives; }

bool SharedMemoryLink::Wait(int peer, FunctionRef<bool()> ready, Deadline deadline) {
  // A peer on another core often answers sooner than a yield returns.
  for (const Deadline end = Clock::now() + kSpin; Clock::now() < end;) {
    if (ready()) return true;
  }
  if (YieldUntil(ready, kPatience)) return true;
  const std::atomic<std::uint32_t>& changes = HeaderOf(*regions_.at(peer)).changes;
  HeaderOf(*own_).asleep = true;
  for (std::uint32_t seen = changes; !ready() && Clock::now() < deadline; seen = changes) {
    FutexWait(changes, seen, deadline);
  }
  HeaderOf(*own_).asleep = false;
  return ready();
}

}  // namespace moiety
