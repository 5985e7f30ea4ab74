#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/timeline.h"
#include "moe/loaded_shards.h"

namespace moiety {

// The expert shards that a rank has in memory, when it has no room for all that it owns. Any other is loaded
// when a token wants it.
//
// The layers share the budget evenly, and each evicts what it has used least recently. One order for all
// layers would never hit once a token's experts exceed the budget.
class ExpertCache {
 public:
  // The misses that are read at one time. Each needs a buffer as large as its weights in the checkpoint.
  static constexpr int kMissesInFlight = 4;

  // One of the wanted shards, by its index among them, and its weights.
  struct Resident {
    int index;
    Ffn ffn;
  };
  using Compute = FunctionRef<void(std::span<const Resident>)>;

  ExpertCache(const ExpertSource& source, std::int64_t budget, Device& device, ThreadPool& pool,
              Timeline& timeline);

  // Calls `compute` with the hits, even if there are none, while the misses are read. Then calls it with
  // each miss as it arrives. The shards must be of one layer.
  void Use(std::span<const ExpertShard> wanted, Compute compute);

  // Returns the digests of the misses since the last call.
  ShardDigests TakeDigests() { return std::exchange(digests_, {}); }

 private:
  // A shard that is in memory, or on its way there.
  struct Entry {
    ExpertShard shard;
    std::int64_t bytes = 0;
    DeviceMemory memory;
    Ffn ffn;
    bool is_in_use = true;
    std::future<void> write;  // Of its memory to the weight cache.
  };
  using Layer = std::list<Entry>;  // The least recently used first.

  // A miss in flight.
  struct Miss {
    int index;
    Entry& entry;
    ReadAhead extents;
    std::shared_ptr<const Mapping>& buffer;  // One of `buffers_`, which misses take in turn.
    PartLoad load;
  };

  // Starts to read a shard. Returns false if the shards that are in use leave no room.
  bool Start(int index, const ExpertShard& shard);
  Resident Finish(Miss& miss);
  // Returns memory within the budget, or nothing if the shards that are in use leave no room.
  std::optional<DeviceMemory> MakeRoom(int layer, std::int64_t bytes);
  // Returns the layer that is to give up a shard for one of `layer`, or null if all shards are in use.
  Layer* FullestLayer(int layer);
  static void ReadCheckpoint(Miss& miss);
  // Waits until `is_done`, which itself waits briefly.
  void AwaitDisk(FunctionRef<bool()> is_done);

  ExpertSource source_;
  std::int64_t budget_;
  std::atomic<std::int64_t> loaded_bytes_{0};
  WeightLoader::Destination destination_;
  Timeline& timeline_;

  std::map<int, Layer> layers_;
  std::map<ExpertShard, Layer::iterator> entries_;
  std::int64_t bytes_ = 0;

  std::deque<Miss> in_flight_;
  std::array<std::shared_ptr<const Mapping>, kMissesInFlight> buffers_;
  std::uint64_t misses_ = 0;
  ShardDigests digests_;
  // Kept between calls for their memory.
  std::vector<Resident> ready_;
  std::vector<int> missing_;
};

}  // namespace moiety
