#include "transport/device_transport.h"

#include <algorithm>

namespace moiety {
namespace {

constexpr std::int64_t kBoxAlignment = 256;

ExportedMemory MakeOutboxes(Accelerator* gpu, int ranks, std::int64_t bytes) {
  if (gpu == nullptr) return {};
  if (ranks == 1) return {gpu->Allocate(bytes)};
  ExportedMemory outboxes = gpu->Export(bytes);
  gpu->Synchronize();
  return outboxes;
}

TransportOptions WithCovers(TransportOptions options, std::int64_t channel_bytes, int ranks,
                            const std::string& note) {
  options.channel_bytes = channel_bytes + ranks * sizeof(GatherList::Extent);
  options.note = note;
  return options;
}

GatherList::Extent Covering(std::span<const GatherList::Extent> extents) {
  if (extents.empty()) return {};
  const std::int64_t first = std::ranges::min(extents, {}, &GatherList::Extent::offset).offset;
  return {first, std::ranges::max(extents, {}, &GatherList::Extent::end).end() - first};
}

}  // namespace

DeviceTransport::DeviceTransport(Device& device, const ep::Group& group, TransportOptions options,
                                 FunctionRef<Extent(int channel)> read)
    : device_(device),
      gpu_(device.accelerator()),
      channel_bytes_(RoundUp(options.channel_bytes, kBoxAlignment)),
      read_{read(0), read(1), read(2), read(3)},
      handles_(gpu_ != nullptr),
      outboxes_(MakeOutboxes(gpu_, group.size, kMaxChannels * channel_bytes_)),
      transport_(group, WithCovers(std::move(options), channel_bytes_, group.size, handles_.note())),
      imported_(handles_.Swap(
          group, transport_, outboxes_.handle,
          [&](const FileDescriptor& handle) { return gpu_->Import(handle, kMaxChannels * channel_bytes_); })),
      boxes_(group.size),
      gather_lists_(group.size) {
  if (gpu_ != nullptr) {
    PlaceOnGpu(group);
    return;
  }
  for (int peer = 0; peer < group.size; ++peer) {
    for (int channel = 0; channel < kMaxChannels; ++channel)
      boxes_[peer][channel] = transport_.Inbox(channel, peer).data();
  }
}

void DeviceTransport::PlaceOnGpu(const ep::Group& group) {
  copies_ = device_.LayOut([&](Arena& arena) {
    for (int peer = 0; peer < group.size; ++peer) {
      const DeviceBytes whole = peer == group.rank ? outboxes_.memory.bytes : imported_[peer].bytes;
      for (int channel = 0; channel < kMaxChannels; ++channel) {
        if (!IsCopied(peer)) {
          boxes_[peer][channel] = whole.address() + channel * channel_bytes_;
          continue;
        }
        // Only the part of the inbox that this rank reads is backed by memory.
        const std::int64_t skipped = read_[channel].offset / kBoxAlignment * kBoxAlignment;
        std::byte* part = arena.Take<std::byte>(read_[channel].end() - skipped).address();
        boxes_[peer][channel] = part == nullptr ? nullptr : part - skipped;
      }
    }
  });
}

DeviceTransport::Extent& DeviceTransport::Cover(int channel, int sender, int receiver) const {
  return reinterpret_cast<Extent*>(transport_.Inbox(channel, sender).data() + channel_bytes_)[receiver];
}

void DeviceTransport::Publish(int channel, const ep::Peers& peers, FillGatherList describe) {
  const int rank = transport_.rank();
  if (gpu_ != nullptr && transport_.ranks() > 1) gpu_->Synchronize();
  covers_.clear();
  for (int peer = 0; peer < transport_.ranks(); ++peer) {
    const bool reads_in_place = gpu_ == nullptr && !HasGpu(peer) && transport_.ReadsInPlace(peer);
    if (peers.active[peer] == 0 || !IsCopied(peer) || reads_in_place) continue;
    gather_lists_[peer].Reset(boxes_[rank][channel]);
    describe(peer, gather_lists_[peer]);
    covers_.push_back(Cover(channel, rank, peer) = Covering(gather_lists_[peer].body()));
  }
  if (gpu_ != nullptr) CopyOut(channel);
  transport_.Publish(channel, peers, [&](int peer, GatherList& gather_list) {
    for (const Extent& extent : gather_lists_[peer].body())
      gather_list.Add(transport_.Outbox(channel).subspan(extent.offset, extent.bytes));
    if (HasGpu(peer)) gather_list.Add(&Cover(channel, rank, peer), sizeof(Extent));
  });
}

// Downloads what the peers need into the host's outbox. Their extents often overlap, and each byte is copied
// once.
void DeviceTransport::CopyOut(int channel) {
  std::ranges::sort(covers_, {}, &Extent::offset);
  std::int64_t copied = 0;
  for (const Extent& cover : covers_) {
    const std::int64_t first = std::max(cover.offset, copied);
    if (first >= cover.end()) continue;
    device_.Download(DeviceBytes(boxes_[transport_.rank()][channel] + first, cover.end() - first),
                     transport_.Outbox(channel).data() + first);
    copied = cover.end();
  }
}

void DeviceTransport::Receive(int channel, const ep::Peers& peers) {
  transport_.Receive(channel, peers);
  for (int peer = 0; peer < transport_.ranks() && gpu_ != nullptr; ++peer) {
    if (peers.active[peer] == 0 || !IsCopied(peer)) continue;
    const Extent cover = Cover(channel, peer, transport_.rank());
    const Extent room = read_[channel];
    if (cover.bytes == 0) continue;
    if (cover.offset < room.offset || cover.bytes < 0 || cover.bytes > room.end() - cover.offset) {
      peers.active[peer] = 0;
      continue;
    }
    device_.Upload(transport_.Inbox(channel, peer).data() + cover.offset,
                   DeviceBytes(boxes_[peer][channel] + cover.offset, cover.bytes));
  }
}

void DeviceTransport::Release(int channel, const ep::Peers& peers) {
  const auto is_mapped = [](const DeviceMemory& memory) { return !memory.bytes.empty(); };
  if (std::ranges::any_of(imported_, is_mapped)) gpu_->Synchronize();
  transport_.Confirm(channel, peers);
  transport_.Release(channel);
}

}  // namespace moiety
