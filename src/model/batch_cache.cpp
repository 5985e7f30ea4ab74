#include "model/batch_cache.h"

#include <algorithm>
#include <array>
#include <utility>

namespace moiety {

DeviceBytes CachePool::Block(std::int32_t block) const {
  if (block < 0 || block >= blocks) Fail("the cache has no block {}", block);
  return memory.bytes.Slice(block * map.block_bytes, map.block_bytes);
}

std::string CachePool::Read(Device& device, std::span<const std::int32_t> some_blocks) const {
  std::string bytes(some_blocks.size() * map.block_bytes, '\0');
  for (int i = 0; i < Count(some_blocks); ++i)
    device.Download(Block(some_blocks[i]), reinterpret_cast<std::byte*>(bytes.data()) + i * map.block_bytes);
  return bytes;
}

void CachePool::Write(Device& device, std::span<const std::int32_t> some_blocks,
                      std::string_view bytes) const {
  if (std::ssize(bytes) != Count(some_blocks) * map.block_bytes)
    Fail("{} bytes do not fit {} blocks of the cache", bytes.size(), some_blocks.size());
  for (int i = 0; i < Count(some_blocks); ++i)
    device.Upload(reinterpret_cast<const std::byte*>(bytes.data()) + i * map.block_bytes,
                  Block(some_blocks[i]));
}

BatchCache::BatchCache(const CacheLayout& layout, const ModelLimits& limits, int max_positions,
                       Arena& arena) {
  const std::int64_t sequences = limits.max_sequences;
  for (const CacheGroup& group : layout.groups) {
    if (!group.is_paged()) {
      // A chunk has a slot at each end, and may have one at each page boundary between them, and two for
      // drafts.
      const std::int64_t slots = 5 * sequences + limits.max_tokens / kPageTokens;
      state_segments_ = {arena, slots};
      state_blocks_ = {arena, slots * group.blocks};
      draft_rows_ = {arena, limits.max_tokens};
      for (int block = 0; block < layout.draft_blocks; ++block)
        input_tables_.push_back({{arena, limits.max_tokens}, {arena, limits.max_tokens}});
      continue;
    }
    // Sequences share pages, so their tables together can be longer than the cache.
    const int positions =
        group.window > 0 ? group.window + limits.max_tokens + limits.max_draft + kPageTokens : max_positions;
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
  draft_rows_.host.clear();
  for (auto& [replayed_blocks, draft_slots] : input_tables_) {
    replayed_blocks.host.clear();
    draft_slots.host.clear();
  }
  // Each form's segments are in order of their chunks, and a chunk has at most one of each.
  std::array by_form = {std::span(batch.segments).first(batch.prompt_segments),
                        std::span(batch.segments).subspan(batch.prompt_segments)};
  for (int chunk = 0; chunk < Count(chunks) && !chunks[chunk].cache.states.empty(); ++chunk) {
    const std::vector<StateSlot>& slots = chunks[chunk].cache.states;
    bool continues = false;
    for (std::span<const Batch::Segment>& segments : by_form) {
      if (segments.empty() || segments.front().chunk != chunk) continue;
      const Batch::Segment& segment = segments.front();
      if (segment.first_position == chunks[chunk].first_position &&
          slots.front().position < segment.first_position) {
        AddReplay(chunks[chunk], chunk, Count(batch.tokens));
        continues = true;
      }
      AddStateSegments(segment, slots, std::exchange(continues, true));
      AddDraftRows(segment, chunks[chunk]);
      segments = segments.subspan(1);
    }
    for (const StateSlot& slot : slots) blocks.insert(blocks.end(), slot.blocks.begin(), slot.blocks.end());
  }
  state_segments_.Upload(device);
  state_blocks_.Upload(device);
  draft_rows_.Upload(device);
  for (auto& [replayed_blocks, draft_slots] : input_tables_) {
    replayed_blocks.Upload(device);
    draft_slots.Upload(device);
  }
}

void BatchCache::AddReplay(const Chunk& chunk, int chunk_index, int batch_rows) {
  const int first = chunk.cache.states.front().position;
  const Range rows{batch_rows + Count(input_tables_.at(0).replayed_blocks.host),
                   chunk.first_position - first};
  AddStateSegments({chunk_index, rows, first}, chunk.cache.states, /*continues=*/false);
  state_segments_.host.back().replays = 1;
  for (int i = 0; i < rows.count * Count(input_tables_); ++i)
    input_tables_[i % Count(input_tables_)].replayed_blocks.host.push_back(chunk.cache.replayed_inputs.at(i));
}

void BatchCache::AddDraftRows(const Batch::Segment& segment, const Chunk& chunk) {
  const int before_draft = chunk.end_position() - chunk.drafts - segment.first_position;
  for (int row = std::max(0, before_draft); row < segment.rows.count; ++row) {
    draft_rows_.host.push_back(segment.rows.first + row);
    for (int block = 0; block < Count(input_tables_); ++block) {
      const std::int32_t page =
          chunk.cache.draft_inputs.at((row - before_draft) * Count(input_tables_) + block);
      input_tables_[block].draft_slots.host.push_back(page * kPageTokens);
    }
  }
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

Tensor BatchCache::Replay(Device& device, CacheId id, Tensor x, Arena& scratch) const {
  const CacheMap::Place& place = pool_->map.places[id];
  const DeviceInts replayed = input_tables_[place.block].replayed_blocks.uploaded();
  const DeviceInts slots = input_tables_[place.block].draft_slots.uploaded();
  const Tensor room = scratch.TakeFloats(x.rows() + Count(replayed), x.cols());
  const auto block_floats = static_cast<int>(pool_->map.block_bytes / SizeOf(DType::kF32));
  const Tensor by_block =
      TensorAt(pool_->memory.bytes, place.offset, DType::kF32, pool_->blocks, block_floats).Cols(0, x.cols());
  if (!slots.empty()) {
    const Tensor drafts = room.FirstRows(Count(slots));
    device.GatherRows(x, draft_rows_.uploaded(), drafts);
    device.StoreInCache(drafts, slots,
                        {.rows = by_block, .key_cols = x.cols(), .page_bytes = by_block.row_bytes()}, 0);
  }
  if (replayed.empty()) return x;
  device.Copy(x, room.FirstRows(x.rows()));
  device.GatherRows(by_block, replayed, room.Rows(x.rows(), Count(replayed)));
  return room;
}

}  // namespace moiety
