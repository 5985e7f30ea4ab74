#pragma once

#include <span>
#include <string>
#include <string_view>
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
        map(specs, dtype, layout),
        memory(device.Allocate(blocks * map.block_bytes)) {}

  // Copy some blocks, end to end, to and from the host.
  std::string Read(Device& device, std::span<const std::int32_t> some_blocks) const;
  void Write(Device& device, std::span<const std::int32_t> some_blocks, std::string_view bytes) const;
  DeviceBytes Block(std::int32_t block) const;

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
  // Returns the arguments for advancing a spec's states. Their rows are those that Replay returns.
  StateArgs State(CacheId id) const;
  // Keeps the drafts' rows of a recurrence's input `x`, in the kDraftInputs spec `id`. Returns `x`, followed
  // by the kept rows of the accepted positions that the states have yet to pass. Takes room for that from
  // `scratch`.
  Tensor Replay(Device& device, CacheId id, Tensor x, Arena& scratch) const;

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

  // The places of draft positions' inputs, for one of the blocks of a page.
  struct InputTable {
    StagedArray<std::int32_t> replayed_blocks;
    StagedArray<std::int32_t> draft_slots;
  };

  void PreparePages(Device& device, int index, std::span<const Chunk> chunks, const Batch& batch);
  void PrepareStates(Device& device, std::span<const Chunk> chunks, const Batch& batch);
  // Cuts a segment where a snapshot is due. The slots' blocks must be the next to enter `state_blocks_`.
  void AddStateSegments(const Batch::Segment& segment, std::span<const StateSlot> slots, bool continues);
  // Adds the segments that take a chunk's state up to its start, with rows after the batch's own.
  void AddReplay(const Chunk& chunk, int chunk_index, int batch_rows);
  void AddDraftRows(const Batch::Segment& segment, const Chunk& chunk);

  const CachePool* pool_ = nullptr;
  std::vector<Group> groups_;
  StagedArray<StateSegment> state_segments_;
  StagedArray<std::int32_t> state_blocks_;
  StagedArray<std::int32_t> draft_rows_;
  std::vector<InputTable> input_tables_;
};

}  // namespace moiety
