#include "model/batch_cache.h"

#include <algorithm>
#include <array>
#include <utility>

namespace moiety {

BatchCache::BatchCache(const CacheLayout& layout, const ModelLimits& limits, int max_positions,
                       Arena& arena) {
  const std::int64_t sequences = limits.max_sequences;
  for (const CacheGroup& group : layout.groups) {
    if (!group.is_paged()) {
      // A chunk has a slot at each end, and may have one at each page boundary between them.
      const std::int64_t slots = 3 * sequences + limits.max_tokens / kPageTokens;
      state_segments_ = {arena, slots};
      state_blocks_ = {arena, slots * group.blocks};
      continue;
    }
    // Sequences share pages, so their tables together can be longer than the cache.
    const int positions = group.window > 0 ? group.window + limits.max_tokens + kPageTokens : max_positions;
    const int pages = std::min(layout.blocks / group.blocks, CeilDiv(positions, kPageTokens));
    Group& arrays = groups_.emplace_back(Group{.segments = {arena, 2 * sequences}});
    for (int block = 0; block < group.blocks; ++block)
      arrays.tables.push_back({{arena, sequences * pages}, {arena, limits.max_tokens}});
  }
}

void BatchCache::Prepare(Device& device, const CachePool& pool, std::span<const Chunk> chunks,
                         const Batch& batch) {
  pool_ = &pool;
  for (int group = 0; group < Count(groups_); ++group) PreparePages(device, group, chunks, batch);
  PrepareStates(device, chunks, batch);
}

void BatchCache::PreparePages(Device& device, int index, std::span<const Chunk> chunks, const Batch& batch) {
  Group& group = groups_[index];
  const int blocks = Count(group.tables);
  group.first_pages.clear();
  for (BlockTable& table : group.tables) table.pages.host.clear();
  for (const Chunk& chunk : chunks) {
    const PageTable& given = chunk.cache.tables.at(index);
    group.first_pages.push_back(Count(group.tables.front().pages.host) - given.first_page);
    for (int block = 0; block < blocks; ++block) {
      for (int i = block; i < Count(given.blocks); i += blocks)
        group.tables[block].pages.host.push_back(given.blocks[i]);
    }
  }

  group.segments.host.clear();
  for (const Batch::Segment& segment : batch.segments) {
    group.segments.host.push_back(
        {segment.rows.first, segment.rows.count, segment.first_position, group.first_pages[segment.chunk]});
  }
  group.segments.Upload(device);
  for (auto& [pages, slots] : group.tables) {
    slots.host.clear();
    for (const AttentionSegment& segment : group.segments.host) {
      for (int position = segment.first_position; position < segment.first_position + segment.rows;
           ++position) {
        const std::int32_t page = pages.host.at(segment.first_page + position / kPageTokens);
        slots.host.push_back(page * kPageTokens + position % kPageTokens);
      }
    }
    pages.Upload(device);
    slots.Upload(device);
  }
}

void BatchCache::PrepareStates(Device& device, std::span<const Chunk> chunks, const Batch& batch) {
  std::vector<std::int32_t>& blocks = state_blocks_.host;
  state_segments_.host.clear();
  blocks.clear();
  // Each form's segments are in order of their chunks, and a chunk has at most one of each.
  std::array by_form = {std::span(batch.segments).first(batch.prompt_segments),
                        std::span(batch.segments).subspan(batch.prompt_segments)};
  for (int chunk = 0; chunk < Count(chunks) && !chunks[chunk].cache.states.empty(); ++chunk) {
    const std::vector<StateSlot>& slots = chunks[chunk].cache.states;
    bool continues = false;
    for (std::span<const Batch::Segment>& segments : by_form) {
      if (segments.empty() || segments.front().chunk != chunk) continue;
      AddStateSegments(segments.front(), slots, std::exchange(continues, true));
      segments = segments.subspan(1);
    }
    for (const StateSlot& slot : slots) blocks.insert(blocks.end(), slot.blocks.begin(), slot.blocks.end());
  }
  state_segments_.Upload(device);
  state_blocks_.Upload(device);
}

// A piece that begins between two slots' positions, after another form or micro-batch, goes on in the slot
// that the piece before it wrote, which is not committed yet.
void BatchCache::AddStateSegments(const Batch::Segment& segment, std::span<const StateSlot> slots,
                                  bool continues) {
  const auto start_of = [&](int slot) {
    return Count(state_blocks_.host) + slot * Count(slots[slot].blocks);
  };
  for (int done = 0, target = 1; done < segment.rows.count; done += state_segments_.host.back().rows) {
    const int position = segment.first_position + done;
    while (slots[target].position <= position) ++target;
    state_segments_.host.push_back(
        {.first_row = segment.rows.first + done,
         .rows = std::min(segment.rows.count - done, slots[target].position - position),
         .first_position = position,
         .first_page = groups_.empty() ? 0 : groups_.front().first_pages[segment.chunk],
         .source = start_of(slots[target - 1].position == position ? target - 1 : target),
         .target = start_of(target),
         .continues = continues || done > 0 ? 1 : 0});
  }
}

AttentionArgs BatchCache::Pages(CacheId id) const {
  const CacheSpec& spec = pool_->specs.all()[id];
  const CacheMap::Place& place = pool_->map.places[id];
  const Group& group = groups_[place.group];
  KvCache cache = spec.pages;
  cache.rows =
      TensorAt(pool_->memory.bytes, place.offset, pool_->dtype, pool_->blocks * kPageTokens, spec.cols());
  cache.page_bytes = pool_->map.block_bytes;
  return {.segments = group.segments.uploaded(),
          .pages = group.tables[place.block].pages.uploaded(),
          .cache = cache,
          .window = spec.window};
}

DeviceInts BatchCache::Slots(CacheId id) const {
  const CacheMap::Place& place = pool_->map.places[id];
  return groups_[place.group].tables[place.block].slots.uploaded();
}

StateArgs BatchCache::State(CacheId id) const {
  return {.segments = state_segments_.uploaded(),
          .blocks = state_blocks_.uploaded(),
          .pool = pool_->memory.bytes,
          .block_bytes = pool_->map.block_bytes,
          .shape = pool_->specs.all()[id].state,
          .first_piece = pool_->map.places[id].first_piece};
}

}  // namespace moiety
