#include "moe/expert_cache.h"

#include <utility>

#include "moe/ffn_weights.h"

namespace moiety {
namespace {

constexpr std::chrono::milliseconds kDiskPoll{20};
// For this long, a wait for the disk counts as progress. After that the rank counts as stuck.
constexpr std::chrono::seconds kLongestDiskWait{60};

}  // namespace

ExpertCache::ExpertCache(const ExpertSource& source, std::int64_t budget, Device& device, ThreadPool& pool,
                         Timeline& timeline)
    : source_(source), budget_(budget), destination_{&device, &pool, &loaded_bytes_}, timeline_(timeline) {}

void ExpertCache::Use(std::span<const ExpertShard> wanted, Compute compute) {
  ready_.clear();
  missing_.clear();
  for (int i = 0; i < Count(wanted); ++i) {
    const auto found = entries_.find(wanted[i]);
    if (found == entries_.end()) {
      missing_.push_back(i);
      continue;
    }
    Layer& layer = layers_[wanted[i].layer];
    layer.splice(layer.end(), layer, found->second);
    found->second->is_in_use = true;
    ready_.push_back({i, found->second->ffn});
  }
  source_.weights.reads.expert_hits += Count(ready_);
  source_.weights.reads.expert_misses += Count(missing_);

  auto next = missing_.begin();
  const auto start_misses = [&] {
    while (next != missing_.end() && Count(in_flight_) < kMissesInFlight && Start(*next, wanted[*next]))
      ++next;
  };
  for (;;) {
    start_misses();
    compute(ready_);
    for (const Resident& resident : ready_) entries_.at(wanted[resident.index])->is_in_use = false;
    start_misses();
    if (in_flight_.empty()) return;
    ready_ = {Finish(in_flight_.front())};
    in_flight_.pop_front();
  }
}

bool ExpertCache::Start(int index, const ExpertShard& shard) {
  WeightLoader counter(source_.weights.checkpoint, source_.weights.options);
  LoadExpert(counter, source_.config, shard, source_.slices);
  const std::optional<DeviceMemory> memory = MakeRoom(shard.layer, counter.bytes());
  if (!memory) return false;
  Layer& layer = layers_[shard.layer];
  Entry& entry = *(entries_[shard] = layer.insert(layer.end(), {shard, counter.bytes(), *memory}));
  bytes_ += entry.bytes;

  // Dummy weights are made, and not read.
  ReadAhead extents(source_.weights.checkpoint.is_dummy() ? std::vector<FileExtent>() : counter.extents());
  in_flight_.push_back({index,
                        entry,
                        std::move(extents),
                        buffers_[misses_++ % kMissesInFlight],
                        {source_.weights, destination_, source_.NameOf(shard), *memory}});
  if (!in_flight_.back().load.SeemsCached()) ReadCheckpoint(in_flight_.back());
  return true;
}

ExpertCache::Resident ExpertCache::Finish(Miss& miss) {
  Entry& entry = miss.entry;
  const auto has_arrived = [&] { return miss.load.AwaitReads(kDiskPoll); };
  AwaitDisk(has_arrived);
  if (!miss.load.was_cached() && !miss.load.has_extents()) {
    ReadCheckpoint(miss);
    AwaitDisk(has_arrived);
  }
  const auto timed = timeline_.Time(Activity::kPacking);
  digests_.emplace_back(entry.shard, miss.load.Finish([&](WeightLoader& loader) {
    entry.ffn = LoadExpert(loader, source_.config, entry.shard, source_.slices);
  }));
  entry.write = miss.load.TakeWrite();
  // Digests find a change only in a shard that some rank has loaded before.
  miss.extents.CheckUnchanged();
  source_.weights.reads.expert_bytes += miss.load.was_cached() ? entry.bytes : miss.extents.bytes();
  return {miss.index, entry.ffn};
}

std::optional<DeviceMemory> ExpertCache::MakeRoom(int layer, std::int64_t bytes) {
  // A victim's memory is used again if it has the right size, since new pages are slow to touch.
  std::optional<DeviceMemory> memory;
  while (bytes_ + bytes > budget_ && !entries_.empty()) {
    Layer* fullest = FullestLayer(layer);
    if (fullest == nullptr) return std::nullopt;
    const Entry& victim = fullest->front();
    if (victim.write.valid())
      AwaitDisk([&] { return victim.write.wait_for(kDiskPoll) == std::future_status::ready; });
    if (victim.bytes == bytes) memory = victim.memory;
    bytes_ -= victim.bytes;
    entries_.erase(victim.shard);
    fullest->pop_front();
  }
  return memory ? memory : PartLoad::Allocate(*destination_.device, bytes);
}

ExpertCache::Layer* ExpertCache::FullestLayer(int layer) {
  Layer* fullest = nullptr;
  std::pair<int, bool> most;
  for (auto& [index, entries] : layers_) {
    // The newcomer counts for its own layer, which also wins a tie.
    const std::pair size(Count(entries) + (index == layer ? 1 : 0), index == layer);
    if (entries.empty() || entries.front().is_in_use || size <= most) continue;
    fullest = &entries;
    most = size;
  }
  return fullest;
}

void ExpertCache::ReadCheckpoint(Miss& miss) {
  const std::int64_t bytes = miss.extents.bytes();
  if (!miss.buffer || miss.buffer->size() < bytes)
    miss.buffer = std::make_shared<Mapping>(Mapping::Private(bytes));
  miss.load.ReadExtents(miss.extents, miss.buffer);
}

void ExpertCache::AwaitDisk(FunctionRef<bool()> is_done) {
  const auto timed = timeline_.Time(Activity::kDisk);
  for (const Deadline end = Clock::now() + kLongestDiskWait; !is_done();) {
    if (Clock::now() < end) destination_.pool->CountProgress();
  }
}

}  // namespace moiety
