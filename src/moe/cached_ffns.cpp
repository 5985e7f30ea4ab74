#include "moe/cached_ffns.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace moiety {

template <class T>
void CachedFfns::Download(DeviceSpan<T> source, std::int64_t count, std::vector<T>& values) {
  values.resize(count);
  device_.Download(source.First(count), values.data());
}

template <class T>
DeviceSpan<T> CachedFfns::Upload(const std::vector<T>& values, DeviceSpan<T> room) {
  device_.Upload(values.data(), room.First(Count(values)));
  return room.First(Count(values));
}

void CachedFfns::Run(std::span<const ExpertShard> shards, const ExpertWork& work, const RowGroups& groups,
                     DeviceSpan<Ffn> ffns, DenseRows dense) {
  Download(groups.offsets, groups.offsets.size(), all_.offsets);
  Download(groups.sources, all_.offsets.back(), all_.sources);
  Download(groups.targets, all_.offsets.back(), all_.targets);
  wanted_.clear();
  wanted_entries_.clear();
  for (int i = 0; i < Count(shards); ++i) {
    if (all_.offsets[i + 1] == all_.offsets[i]) continue;
    wanted_.push_back(shards[i]);
    wanted_entries_.push_back({all_.offsets[i], all_.offsets[i + 1] - all_.offsets[i]});
  }
  cache_.Use(wanted_, [&](std::span<const ExpertCache::Resident> residents) {
    SelectBatch(residents);
    const RowGroups batch{Upload(batch_.offsets, groups.offsets), Upload(batch_.sources, groups.sources),
                          Upload(batch_.targets, groups.targets)};
    device_.GroupedFfn(work.inputs, batch, Upload(batch_ffns_, ffns), work.results, std::exchange(dense, {}));
  });
}

void CachedFfns::SelectBatch(std::span<const ExpertCache::Resident> residents) {
  batch_.offsets = {0};
  batch_.sources.clear();
  batch_.targets.clear();
  batch_ffns_.clear();
  for (const auto& [index, ffn] : residents) {
    const Range entries = wanted_entries_[index];
    std::copy_n(&all_.sources[entries.first], entries.count, std::back_inserter(batch_.sources));
    std::copy_n(&all_.targets[entries.first], entries.count, std::back_inserter(batch_.targets));
    batch_.offsets.push_back(Count(batch_.sources));
    batch_ffns_.push_back(ffn);
  }
}

}  // namespace moiety
