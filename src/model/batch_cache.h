#pragma once

#include <span>
#include <vector>

#include "model/batch.h"
#include "model/cache_map.h"
#include "model/limits.h"
#include "model/staged_array.h"

namespace moiety {

// A rank's cache: its memory, and the places of its layers' pages and states there.
struct CachePool {
  CachePool(const CacheSpecs& declared, DType type, const CacheLayout& layout, Device& device)
      : specs(declared),
        dtype(type),
        blocks(layout.blocks),
        map(specs, dtype, layout.groups),
        memory(device.Allocate(blocks * map.block_bytes)) {}

  const CacheSpecs& specs;
  DType dtype;
  int blocks;
  CacheMap map;
  DeviceMemory memory;
};

// One micro-batch's view of the cache. It turns the chunks' tables into the arguments of the operations.
class BatchCache {
 public:
  BatchCache() = default;
  BatchCache(const CacheLayout& layout, const ModelLimits& limits, int max_positions, Arena& arena);

  void Prepare(Device& device, const CachePool& pool, std::span<const Chunk> chunks, const Batch& batch);

  // Returns the arguments for attending to a spec's pages, with the batch's segments.
  AttentionArgs Pages(CacheId id) const;
  // Returns the slot of each row in those pages, which must not be compressed.
  DeviceInts Slots(CacheId id) const;
  StateArgs State(CacheId id) const;

 private:
  // The chunks' page tables, end to end, for one of the blocks of a group's pages.
  struct BlockTable {
    StagedArray<std::int32_t> pages;
    StagedArray<std::int32_t> slots;
  };

  // The arrays of a paged group.
  struct Group {
    std::vector<int> first_pages;  // By chunk, as in AttentionSegment.
    StagedArray<AttentionSegment> segments;
    std::vector<BlockTable> tables;
  };

  void PreparePages(Device& device, int index, std::span<const Chunk> chunks, const Batch& batch);
  void PrepareStates(Device& device, std::span<const Chunk> chunks, const Batch& batch);
  // Cuts a segment where a snapshot is due. The slots' blocks must be the next to enter `state_blocks_`.
  void AddStateSegments(const Batch::Segment& segment, std::span<const StateSlot> slots, bool continues);

  const CachePool* pool_ = nullptr;
  std::vector<Group> groups_;
  StagedArray<StateSegment> state_segments_;
  StagedArray<std::int32_t> state_blocks_;
};

}  // namespace moiety
