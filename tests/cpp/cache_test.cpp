// Tests of the cache's layout and of its manager's policy. simulator_test.cpp checks what is read from it.

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "engine/coordinator/cache_manager.h"
#include "model/cache_map.h"

namespace moiety::test {
namespace {

TEST(CacheMap, NoTwoSpecsOfAGroupOverlapInAnyStage) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
    CacheSpecs all;
    CacheSpecs stage;
    for (int i = up_to(12); i > 0; --i) {
      const int kind = up_to(i == 1 ? 4 : 5);
      const CacheSpec spec =
          kind == 5   ? CacheSpec::DraftInputs(up_to(300))
          : kind == 4 ? CacheSpec::State({up_to(9), 16 * up_to(20)})
                      : CacheSpec::Pages({.heads = up_to(3), .key_cols = up_to(40), .ratio = up_to(20)},
                                         7 * (kind - 1));
      all.Add(spec);
      if (i == 1 || up_to(2) == 1) stage.Add(spec);
    }
    const CacheLayout layout = GroupCaches(all, DType::kBF16);
    const CacheMap map(stage, DType::kBF16, layout);
    std::vector<CacheGroup> groups = layout.groups;
    groups.push_back({CacheKind::kDraftInputs, 0, layout.draft_blocks});
    std::vector<std::vector<bool>> taken;
    taken.reserve(groups.size());
    for (const CacheGroup& group : groups) taken.emplace_back(group.blocks * map.block_bytes);
    for (int i = 0; i < Count(map.places); ++i) {
      const CacheSpec& spec = stage.all()[i];
      const CacheMap::Place& place = map.places[i];
      const auto take = [&](std::int64_t block, std::int64_t offset, std::int64_t bytes) {
        ASSERT_LT(block, groups[place.group].blocks) << "seed " << seed;
        ASSERT_LE(offset + bytes, map.block_bytes) << "seed " << seed;
        const auto first = taken[place.group].begin() + block * map.block_bytes + offset;
        ASSERT_EQ(std::count(first, first + bytes, true), 0) << "seed " << seed;
        std::fill_n(first, bytes, true);
      };
      ASSERT_EQ(std::pair(groups[place.group].kind, groups[place.group].window),
                std::pair(spec.kind, spec.window));
      if (spec.kind == CacheKind::kDraftInputs) take(place.block, place.offset, 4 * spec.cols());
      if (spec.kind < CacheKind::kState)
        take(place.block, place.offset,
             2 * spec.cols() * spec.pages.heads * CeilDiv(kPageTokens, spec.pages.ratio));
      for (int piece = place.first_piece; piece < place.first_piece + spec.state.pieces; ++piece) {
        const std::int64_t bytes = spec.state.piece_bytes();
        take(piece / (map.block_bytes / bytes), piece % (map.block_bytes / bytes) * bytes, bytes);
      }
    }
  }
}

constexpr CacheGroup kWindowGroup{CacheKind::kWindow, 40, 2};
constexpr CacheGroup kStateGroup{CacheKind::kState, 0, 5};

std::vector<TokenId> Counting(int length, TokenId first = 0) {
  std::vector<TokenId> tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// Computes a prompt in chunks of 64. Returns the positions that were cached, and the most blocks in use.
std::pair<int, int> Prefill(CacheManager& cache, const std::vector<TokenId>& tokens) {
  const int length = Count(tokens);
  const CacheManager::Hit hit = cache.Match(std::span(tokens).first(length - 1));
  SequenceCache sequence;
  cache.Admit(sequence, hit, length, length);
  int most = 0;
  for (int first = hit.positions(); first < length; first += 64) {
    const Range positions{first, std::min(64, length - first)};
    cache.Reserve(sequence, length, positions);
    most = std::max(most, cache.used_blocks());
    cache.Commit(sequence, positions.end(), std::span(tokens).first(positions.end()));
  }
  cache.Release(sequence);
  EXPECT_EQ(cache.used_blocks(), 0);
  return {hit.positions(), most};
}

TEST(CacheManager, OnlyFullPagesGrowWithTheContext) {
  CacheManager cache({{{}, kWindowGroup, kStateGroup}, 5000});
  const int at_1024 = Prefill(cache, Counting(1024)).second;
  EXPECT_EQ(Prefill(cache, Counting(30'720, 1)).second - at_1024, (30'720 - 1024) / kPageTokens);
}

TEST(CacheManager, AStateResumesOnlyWhereASnapshotWasKept) {
  CacheManager cache({{{}, kStateGroup}, 5000});
  const auto parting_at = [&](int position, TokenId other) {
    std::vector<TokenId> tokens = Counting(5000);
    tokens[position] = other;
    return Prefill(cache, tokens).first;
  };
  Prefill(cache, Counting(5000));
  EXPECT_EQ(parting_at(4999, -2), 4992);
  EXPECT_EQ(parting_at(4990, -2), 4960);
  EXPECT_EQ(parting_at(4500, -2), 4096);
  // The second prompt that parts at a place leaves a snapshot there for the third.
  EXPECT_EQ(parting_at(1000, -2), 0);
  EXPECT_EQ(parting_at(1000, -3), 992);
}

TEST(CacheManager, AWindowsOldPagesAreKeptOnlyNearTheStartAndAtResumePoints) {
  CacheManager cache({{{}, kWindowGroup}, 5000});
  Prefill(cache, Counting(5000));
  for (const auto& [length, cached] :
       {std::pair(500, 496), {3000, 1024}, {4500, 4096}, {4975, 4960}, {5000, 4992}})
    EXPECT_EQ(cache.Match(Counting(length)).positions(), cached);
}

}  // namespace
}  // namespace moiety::test
