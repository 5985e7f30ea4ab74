#include "model/cache_map.h"

#include <set>
#include <utility>

namespace moiety {
namespace {

// States are read and written with aligned vectors.
constexpr std::int64_t kStateAlignment = 64;

// Returns the bytes that must lie together in one block: a layer's page, or a piece of a state.
std::int64_t PieceBytes(const CacheSpec& spec, DType dtype) {
  if (spec.kind == CacheKind::kState) return spec.state.piece_bytes();
  if (spec.kind == CacheKind::kDraftInputs) return SizeOf(DType::kF32) * spec.cols();
  return SizeOf(dtype) * spec.cols() * spec.pages.heads * CeilDiv(kPageTokens, spec.pages.ratio);
}

bool IsIn(const CacheSpec& spec, const CacheGroup& group) {
  return spec.kind == group.kind && spec.window == group.window;
}

// Packs a group's specs, in order, into blocks that each hold any one piece. Fills their places, and returns
// the number of blocks.
int PackGroup(std::span<const CacheSpec> specs, DType dtype, const CacheGroup& group,
              std::int64_t block_bytes, std::span<CacheMap::Place> places) {
  int block = 0;
  std::int64_t used = 0;
  for (int i = 0; i < Count(specs); ++i) {
    if (!IsIn(specs[i], group)) continue;
    const std::int64_t bytes = PieceBytes(specs[i], dtype);
    if (group.is_paged()) {
      if (used + bytes > block_bytes) {
        ++block;
        used = 0;
      }
      places[i].block = block;
      places[i].offset = std::exchange(used, used + bytes);
      continue;
    }
    const std::int64_t per_block = block_bytes / bytes;
    const std::int64_t first = block * per_block + std::min(CeilDiv(used, bytes), per_block);
    const std::int64_t last = first + specs[i].state.pieces - 1;
    places[i].first_piece = static_cast<int>(first);
    block = static_cast<int>(last / per_block);
    used = (last % per_block + 1) * bytes;
  }
  return block + 1;
}

std::int64_t LargestPiece(std::span<const CacheSpec> specs, DType dtype) {
  std::int64_t largest = 0;
  for (const CacheSpec& spec : specs) largest = std::max(largest, PieceBytes(spec, dtype));
  return largest;
}

// Returns the least size at which a page or a state of each of the groups fits in its blocks.
std::int64_t LeastBlockBytes(std::span<const CacheSpec> specs, DType dtype,
                             std::span<const CacheGroup> groups) {
  std::vector<CacheMap::Place> places(specs.size());
  const auto fits = [&](std::int64_t bytes) {
    return std::ranges::all_of(groups, [&](const CacheGroup& group) {
      return PackGroup(specs, dtype, group, bytes, places) <= group.blocks;
    });
  };
  std::int64_t low = LargestPiece(specs, dtype);
  std::int64_t high = low;
  while (!fits(high)) high *= 2;
  while (low < high) {
    const std::int64_t middle = (low + high) / 2;
    fits(middle) ? high = middle : low = middle + 1;
  }
  const bool has_state = std::ranges::count(specs, CacheKind::kState, &CacheSpec::kind) > 0;
  return has_state ? RoundUp(low, kStateAlignment) : low;
}

}  // namespace

CacheLayout GroupCaches(const CacheSpecs& specs, DType dtype) {
  std::set<std::pair<CacheKind, int>> keys;
  for (const CacheSpec& spec : specs.all()) keys.emplace(spec.kind, spec.window);
  std::vector<CacheGroup> groups;
  groups.reserve(keys.size());
  for (const auto& [kind, window] : keys) groups.push_back({kind, window});
  const std::int64_t block_bytes = LeastBlockBytes(specs.all(), dtype, std::span(groups).first(1));
  std::vector<CacheMap::Place> places(specs.all().size());
  for (CacheGroup& group : groups) group.blocks = PackGroup(specs.all(), dtype, group, block_bytes, places);
  if (groups.back().kind != CacheKind::kDraftInputs) return {groups};
  return {.groups = {groups.begin(), groups.end() - 1}, .draft_blocks = groups.back().blocks};
}

CacheMap::CacheMap(const CacheSpecs& specs, DType dtype, const CacheLayout& layout)
    : places(specs.all().size()) {
  std::vector<CacheGroup> groups = layout.groups;
  if (layout.draft_blocks > 0)
    groups.push_back({.kind = CacheKind::kDraftInputs, .blocks = layout.draft_blocks});
  block_bytes = LeastBlockBytes(specs.all(), dtype, groups);
  for (int group = 0; group < Count(groups); ++group) {
    PackGroup(specs.all(), dtype, groups[group], block_bytes, places);
    for (int i = 0; i < Count(places); ++i) {
      if (IsIn(specs.all()[i], groups[group])) places[i].group = group;
    }
  }
}

}  // namespace moiety
