#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/file_descriptor.h"
#include "base/mapping.h"
#include "transport/transport.h"

namespace moiety {

// The transport within a host. Each rank owns one region, which only it can write; its peers map the region
// read-only and read messages where they lie. A region has no name, and goes with its last process.
class SharedMemoryTransport final : public Transport {
 public:
  static constexpr int kMaxChannels = 8;

  struct Member {
    int region = -1;  // A descriptor from CreateRegion, needed only during construction.
    std::uint64_t incarnation = 0;
  };

  static FileDescriptor CreateRegion(std::span<const std::int64_t> channel_bytes);

  SharedMemoryTransport(int rank, std::span<const Member> members, std::uint32_t epoch,
                        std::span<const std::int64_t> channel_bytes);

  int rank() const override { return rank_; }
  int ranks() const override { return static_cast<int>(regions_.size()); }
  DeviceBytes Outbox(int channel) const override { return Inbox(channel, rank_); }
  DeviceBytes Inbox(int channel, int peer) const override;

  Status Acquire(int channel, Deadline deadline) override;
  void Publish(int channel) override;
  Status Receive(int channel, Deadline deadline) override;
  Status Release(int channel) override;

 private:
  struct Header;
  using Counter = std::atomic<std::uint32_t>;

  Header& HeaderOf(int peer) const;
  Status AwaitAll(Counter (Header::*counters)[kMaxChannels], int channel, Deadline deadline);
  void Advance(Counter& counter, std::uint32_t value);
  Status CheckStamps(int channel) const;

  int rank_;
  std::uint32_t epoch_;
  std::vector<std::uint64_t> incarnations_;
  std::vector<std::int64_t> channel_offsets_;
  std::vector<Mapping> regions_;
  std::uint32_t sequences_[kMaxChannels] = {};  // Of the latest exchange that this rank published.
};

}  // namespace moiety
