#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>

#include "base/file_descriptor.h"
#include "base/mapping.h"
#include "moiety/group.h"
#include "transport/link.h"

namespace moiety {

// Where a rank's outboxes can be found by another process of the same host.
struct RegionAddress {
  std::int32_t pid = 0;
  std::int32_t fd = -1;  // Negative if the region cannot be shared.
  std::uint64_t incarnation = 0;
  std::int64_t channel_bytes = 0;
};

// The link within a host, and from a rank to itself. Each rank owns one region, which only it can write;
// peers map it read-only and read messages where they lie. A region has no name in any file system, and goes
// with the last process that maps it.
class SharedMemoryLink final : public Link {
 public:
  // If shared memory cannot be had, the region is private and `sharing_error` says why.
  SharedMemoryLink(int rank, std::int64_t channel_bytes);

  const RegionAddress& address() const { return address_; }
  const std::string& sharing_error() const { return sharing_error_; }
  std::byte* Outbox(int channel) const { return Channel(*own_, channel); }
  // Keeps the outboxes' memory valid.
  std::shared_ptr<const void> memory() const { return own_; }

  // Throws if the peer's region cannot be mapped.
  void Attach(int peer, const RegionAddress& address);
  void Detach(int peer) { regions_.erase(peer); }

  // Returns whether the peer's core shares no cache with this rank's. The answer is measured, since threads
  // move and a virtual machine's topology is fictitious. It decides how bytes are copied, and never what they
  // are.
  bool IsDistant(int peer) const { return distances_[peer] > kDistanceSamples / 2; }

  const std::byte* Inbox(int peer, int channel) const override {
    return Channel(*regions_.at(peer), channel);
  }
  void Retract(int channel) override;
  void Publish(int channel, SequenceNumber sequence, std::span<const std::int32_t> active,
               FillGatherList) override;
  void Release(int channel, SequenceNumber sequence) override;
  void SendKeepalive() override;
  void Post(int peer, const RejoinOffer& offer, const Numbering&) override;
  RejoinOffer OfferFrom(int peer) override;
  Arrival Check(int peer, int channel, SequenceNumber sequence) const override;
  SequenceNumber Released(int peer, int channel) const override;
  std::uint64_t Keepalives(int peer) const override;
  bool Wait(int peer, FunctionRef<bool()> ready, Deadline deadline) override;

 private:
  struct Header;
  static constexpr int kDistanceSamples = 4;

  static std::byte* Channel(const Mapping& region, int channel);
  static Header& HeaderOf(const Mapping& region) { return *reinterpret_cast<Header*>(region.data()); }
  void Announce();
  void MeasureDistances();

  int rank_;
  RegionAddress address_;
  std::string sharing_error_;
  FileDescriptor fd_;
  std::shared_ptr<Mapping> own_;
  std::map<int, std::shared_ptr<Mapping>> regions_;  // By rank, including this rank.
  // By rank: a count that rises with each slow read of the peer's probe and falls with each quick one.
  std::array<std::int8_t, ep::kMaxRanks> distances_{};
};

}  // namespace moiety
