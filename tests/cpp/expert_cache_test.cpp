#include "moe/expert_cache.h"

#include <gtest/gtest.h>

#include <thread>

#include "engine/layout.h"
#include "helpers.h"
#include "moe/ffn_weights.h"
#include "ops/cpu/cpu_device.h"

namespace moiety::test {
namespace {

class ExpertCacheTest : public testing::Test {
 protected:
  ExpertCacheTest() {
    folder_.Write("config.json", R"({"model_type": "mixtral", "vocab_size": 32, "hidden_size": 32,
      "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 1, "num_key_value_heads": 1,
      "num_local_experts": 8, "num_experts_per_tok": 2, "max_position_embeddings": 64})");
    const ModelSource source{.path = folder_.path(), .dummy = true};
    config_ = source.ReadConfig();
    weights_.emplace(checkpoint_.emplace(source.Open(config_)), source.weights);
  }

  void Start(int experts) {
    WeightLoader counter(weights().checkpoint, weights().options);
    LoadExpert(counter, config_.moe, {}, 1);
    cache_ = std::make_unique<ExpertCache>(ExpertSource{weights(), config_.moe, 1}, experts * counter.bytes(),
                                           device_, pool_, timeline_);
  }

  // Returns the experts of each batch. The first has the hits.
  std::vector<std::vector<int>> Use(int layer, const std::vector<int>& experts) {
    std::vector<ExpertShard> wanted;
    wanted.reserve(experts.size());
    for (const int expert : experts) wanted.push_back({layer, expert});
    std::vector<std::vector<int>> batches;
    cache_->Use(wanted, [&](std::span<const ExpertCache::Resident> residents) {
      batches.emplace_back();
      for (const ExpertCache::Resident& resident : residents)
        batches.back().push_back(experts[resident.index]);
    });
    return batches;
  }

  WeightSource& weights() { return weights_.value(); }

  TemporaryFolder folder_;
  ModelConfig config_;
  std::optional<Checkpoint> checkpoint_;
  std::optional<WeightSource> weights_;
  ThreadPool pool_{1};
  cpu::CpuDevice device_{pool_, Precision::kAuto, cpu::ChooseIsa()};
  Timeline timeline_;
  std::unique_ptr<ExpertCache> cache_;
};

using Batches = std::vector<std::vector<int>>;

TEST_F(ExpertCacheTest, ComputesTheHitsFirstAndEvictsTheLeastRecentlyUsed) {
  Start(3);
  EXPECT_EQ(Use(0, {1, 2, 3}), (Batches{{}, {1}, {2}, {3}}));
  EXPECT_EQ(Use(0, {0, 1}), (Batches{{1}, {0}}));
  EXPECT_EQ(Use(0, {0, 1, 2, 3}), (Batches{{0, 1, 3}, {2}}));
}

TEST_F(ExpertCacheTest, ALayerThatWantsManyLeavesTheOthersTheirShare) {
  Start(12);
  for (int layer = 0; layer < 3; ++layer) Use(layer, {0, 1, 2, 3});
  Use(1, {0, 1, 2, 3, 4, 5, 6, 7});
  for (const int layer : {0, 2}) EXPECT_EQ(Use(layer, {2, 3}), (Batches{{2, 3}})) << layer;
}

// The watchdog evicts a rank whose counter stands still.
TEST_F(ExpertCacheTest, AWaitForTheDiskCountsAsProgress) {
  weights().cache = std::make_shared<CacheFolder>(folder_.path() / "cache", CacheFolder::Access::kDirect);
  Start(1);
  const Deadline end = Clock::now() + std::chrono::seconds(20);
  for (int i = 0; i < WeightSource::kDiskThreads; ++i) {
    weights().disk.Submit([&] {
      while (pool_.progress() < 3 && Clock::now() < end)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    });
  }
  Use(0, {0});
  EXPECT_LT(Clock::now(), end);
  weights_.reset();  // Ends the threads, which refer to `end`.
}

}  // namespace
}  // namespace moiety::test
