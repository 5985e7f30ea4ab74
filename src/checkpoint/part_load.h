#pragma once

#include <chrono>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/cache_folder.h"
#include "base/io_queue.h"
#include "checkpoint/read_ahead.h"
#include "checkpoint/weight_loader.h"
#include "checkpoint/weight_reads.h"

namespace moiety {

// Where the parts of a model are loaded from: a checkpoint, and optionally a cache of packed weights. One
// thread at a time may use it.
struct WeightSource {
  // Enough that the disk has work while some wait for a core, and so few that the first miss arrives first.
  static constexpr int kDiskThreads = 6;

  WeightSource(Checkpoint& files, const WeightOptions& chosen) : checkpoint(files), options(chosen) {}

  Checkpoint& checkpoint;
  WeightOptions options;
  std::shared_ptr<CacheFolder> cache;
  std::uint64_t cache_key = 0;  // A digest of all that decides a part's bytes, apart from its name.
  WeightReads reads;
  IoQueue disk{kDiskThreads};
};

// The load of one part of a model, such as an expert shard, into memory of its own.
//
// The weight cache keeps an image of that memory. A loader lays a part out the same way every time, so after
// the image has been read, the same code runs again to find the matrices in it, and packs none.
class PartLoad {
 public:
  using Build = FunctionRef<void(WeightLoader&)>;

  // Returns memory for a part that takes `bytes`.
  static DeviceMemory Allocate(Device& device, std::int64_t bytes);

  // Starts to read the part from the weight cache. A part in a GPU's memory is not cached.
  PartLoad(WeightSource& source, const WeightLoader::Destination& destination, std::string name,
           DeviceMemory memory);

  // Whether the cache has a file of the part's name. The answer takes a call to the file system.
  bool SeemsCached() const { return !image_.empty() && source_.cache->Has(id_.name); }
  // Starts to read the part's extents of the checkpoint, in place of the reads that Finish would make.
  void ReadExtents(ReadAhead extents, std::shared_ptr<const Mapping> buffer);

  // Waits up to `timeout`, and returns whether the reads are done.
  bool AwaitReads(std::chrono::milliseconds timeout) const;
  // Waits for the reads, builds the part, and returns its digests. Starts to cache it, if it was not cached.
  WeightDigests Finish(Build build);

  const DeviceMemory& memory() const { return memory_; }
  bool has_extents() const { return extents_.has_value(); }
  // Valid once the reads are done.
  bool was_cached() const { return reading_ && reading_->note(); }
  // Returns a future that is ready once the memory may be changed. Not valid unless Finish began a write.
  std::future<void> TakeWrite() { return std::move(write_); }
  void AwaitWrite() {
    if (write_.valid()) write_.get();
  }

 private:
  WeightSource& source_;
  WeightLoader::Destination destination_;
  CacheFolder::Id id_;
  DeviceMemory memory_;
  std::span<std::byte> image_;                     // The memory, if it is to be cached.
  std::shared_ptr<CacheFolder::Reading> reading_;  // Its note has the checksums of the matrices.
  std::optional<ReadAhead> extents_;
  std::vector<std::future<void>> reads_;
  std::future<void> write_;
};

}  // namespace moiety
