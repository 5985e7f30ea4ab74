#include "checkpoint/part_load.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/checksum.h"
#include "base/file_io.h"

namespace moiety {

DeviceMemory PartLoad::Allocate(Device& device, std::int64_t bytes) {
  return device.Allocate(RoundUp(bytes, kDirectAlignment));
}

PartLoad::PartLoad(WeightSource& source, const WeightLoader::Destination& destination, std::string name,
                   DeviceMemory memory)
    : source_(source), destination_(destination), id_{std::move(name)}, memory_(std::move(memory)) {
  if (source.cache) image_ = destination.device->InHostMemory(memory_.bytes);
  if (image_.empty()) return;
  id_.key = Checksum(std::as_bytes(std::span(id_.name)), source.cache_key);
  reading_ =
      std::make_shared<CacheFolder::Reading>(*source.cache, id_, std::array{image_}, destination.loaded);
  for (int piece = 0; piece < reading_->pieces(); ++piece) {
    reads_.push_back(source.disk.Submit([reading = reading_, piece, cache = source.cache,
                                         owner = memory_.owner] { reading->ReadPiece(piece); }));
  }
}

void PartLoad::ReadExtents(ReadAhead extents, std::shared_ptr<const Mapping> buffer) {
  std::ranges::move(extents_.emplace(std::move(extents)).Start(source_.disk, std::move(buffer)),
                    std::back_inserter(reads_));
}

bool PartLoad::AwaitReads(std::chrono::milliseconds timeout) const {
  const auto end = std::chrono::steady_clock::now() + timeout;
  return std::ranges::all_of(reads_, [&](const std::future<void>& read) {
    return read.wait_until(end) == std::future_status::ready;
  });
}

WeightDigests PartLoad::Finish(Build build) {
  for (std::future<void>& read : std::exchange(reads_, {})) read.get();
  WeightLoader loader(source_.checkpoint, source_.options, destination_, memory_.bytes);
  if (was_cached()) loader.AssumePacked(reading_->note().value());
  if (extents_) loader.ReadFrom(*extents_);
  build(loader);

  if (was_cached()) {
    ++source_.reads.cache_hits;
    source_.reads.cache_bytes += std::ssize(image_);
  } else if (!image_.empty()) {
    ++source_.reads.cache_misses;
    write_ = source_.disk.Submit(
        [cache = source_.cache, id = id_, image = std::as_bytes(image_), owner = memory_.owner,
         note = loader.matrix_checksums(),
         written = destination_.written] { cache->Write(id, std::array{image}, note, written); });
  }
  return loader.digests();
}

}  // namespace moiety
