#pragma once

#include <span>
#include <vector>

#include "ep/exchange.h"
#include "moe/expert_cache.h"

namespace moiety {

// Device::GroupedFfn for weights that are in an ExpertCache. It runs the groups in batches, as their weights
// arrive. A row's bits do not depend on the other rows of its call, so they do not depend on what was cached.
class CachedFfns {
 public:
  CachedFfns(Device& device, ExpertCache& cache) : device_(device), cache_(cache) {}

  // `shards` has each group's shard. Overwrites the arrays of `groups`, and `ffns`, which has as many items.
  void Run(std::span<const ExpertShard> shards, const ExpertWork& work, const RowGroups& groups,
           DeviceSpan<Ffn> ffns, DenseRows dense);

 private:
  // A host copy of RowGroups.
  struct HostGroups {
    std::vector<std::int32_t> offsets;
    std::vector<RowRef> sources;
    std::vector<std::int32_t> targets;
  };

  template <class T>
  void Download(DeviceSpan<T> source, std::int64_t count, std::vector<T>& values);
  // Returns the part of `room` that the values take.
  template <class T>
  DeviceSpan<T> Upload(const std::vector<T>& values, DeviceSpan<T> room);
  void SelectBatch(std::span<const ExpertCache::Resident> residents);

  Device& device_;
  ExpertCache& cache_;

  // These are kept between calls only for their memory.
  HostGroups all_;
  std::vector<ExpertShard> wanted_;  // The shards that have rows.
  std::vector<Range> wanted_entries_;
  HostGroups batch_;
  std::vector<Ffn> batch_ffns_;
};

}  // namespace moiety
