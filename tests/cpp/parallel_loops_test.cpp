// Tests of how a decode step divides its work on a machine with many cores. The loops are recorded and not
// run, so the weights and the cache have their real sizes but are never touched.

#include <algorithm>
#include <map>
#include <numeric>

#include "engine/layout.h"
#include "helpers.h"
#include "model/model.h"
#include "ops/cpu/cpu_device.h"

namespace moiety::test {
namespace {

constexpr const char* kDeepSeekV3 = R"({
  "model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 1, "vocab_size": 129280,
  "hidden_size": 7168, "intermediate_size": 18432, "max_position_embeddings": 163840,
  "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
  "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256, "n_shared_experts": 1,
  "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4})";

constexpr const char* kQwen397B = R"({
  "model_type": "qwen3_5_moe_text", "num_hidden_layers": 4, "full_attention_interval": 4, "vocab_size": 248320,
  "hidden_size": 4096, "max_position_embeddings": 262144, "num_attention_heads": 32, "num_key_value_heads": 2,
  "head_dim": 256, "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
  "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_key_head_dim": 128,
  "linear_num_value_heads": 64, "linear_value_head_dim": 128, "num_experts": 512, "num_experts_per_tok": 10,
  "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024})";

// A pool that records each loop by layer. It runs only those with a single task, which need no barrier.
class RecordingPool final : public ThreadPool {
 public:
  RecordingPool(int threads, const Timeline& timeline) : ThreadPool(threads), timeline_(timeline) {}

  void Run(Loop loop, Task task) override {
    loops[timeline_.layer()].push_back(loop);
    if (loop.tasks == 1) task(0, 0);
  }

  std::map<int, std::vector<Loop>> loops;

 private:
  const Timeline& timeline_;
};

// One rank that holds a whole model, with dummy weights in int8.
class Rank {
 public:
  static constexpr int kMostTokens = 128'000;

  Rank(const char* json, int threads)
      : pool_(threads, timeline_), device_(pool_, Precision::kAuto, cpu::ChooseIsa()) {
    const TemporaryFolder folder;
    folder.Write("config.json", json);
    const ModelSource source{
        .path = folder.path(), .dummy = true, .weights = {.quantization = Encoding::kInt8}};
    config_ = source.ReadConfig();
    Checkpoint checkpoint = source.Open(config_);
    std::atomic<std::int64_t> loaded = 0;
    const WeightLoader::Destination destination{&device_, &pool_, &loaded};
    const ModelShare share{{0, config_.layers()}, {}};
    WeightLoader counter(checkpoint, source.weights);
    layout_.cache = GroupCaches(ModelWeights(config_, share, counter).caches, source.cache_type());
    layout_.cache.blocks =
        kMostTokens / kPageTokens * layout_.cache.groups[0].blocks + 2 * layout_.cache.groups.back().blocks;
    memory_ = device_.Allocate(counter.bytes());
    WeightLoader loader(checkpoint, source.weights, destination, memory_.bytes);
    model_.emplace(config_, ModelWeights(config_, share, loader), layout_.limits, layout_.cache,
                   source.cache_type(), device_, timeline_);

    // The router's logits stay zero, and ties go to the first experts.
    std::vector<ExpertShard> shards;
    std::vector<LayerRoutes> routes(config_.layers());
    for (int layer = 0; layer < config_.layers(); ++layer) {
      if (config_.specs[layer].experts == 0) continue;
      routes[layer] = {1, std::vector<std::int32_t>(config_.moe.router.experts)};
      for (int expert = 0; expert < config_.moe.router.top_k; ++expert) shards.push_back({layer, expert, 0});
    }
    WeightSource weights{checkpoint, source.weights};
    shards_ = LoadShards({weights, config_.moe, 1}, shards, destination);
    const auto all_gather = [](const std::string& message, std::span<const int>) {
      return std::vector{message};
    };
    const CommunicatorOptions alone{.group = {0, 1, all_gather}, .members = {0}, .timeline = &timeline_};
    links_.experts = std::make_unique<Experts>(device_, shards_, routes, 1);
    links_.exchange = std::make_unique<Exchange>(device_, alone, source.ExchangeFor(config_, layout_, 1));
    links_.tensor = std::make_unique<AllReduce>(device_, alone,
                                                AllReduce::Shape{1, config_.hidden, 1, config_.vocab_size});
  }

  // Returns the loops of each layer in the step that follows a prompt of `context` tokens. The head comes
  // last.
  const std::map<int, std::vector<ThreadPool::Loop>>& Decode(int context) {
    int next_block = 0;
    const auto take = [&](int count) {
      std::vector<std::int32_t> blocks(count);
      std::iota(blocks.begin(), blocks.end(), std::exchange(next_block, next_block + count));
      return blocks;
    };
    Chunk chunk{.tokens = {1}, .first_position = context - 1, .prompt_len = context - 1, .outputs = 1};
    chunk.cache.tables = {{0, take(CeilDiv(context, kPageTokens) * layout_.cache.groups[0].blocks)}};
    for (int position = context - 1; position <= context && layout_.cache.has_state(); ++position)
      chunk.cache.states.push_back({position, take(layout_.cache.groups.back().blocks)});
    pool_.loops.clear();
    model_.value().Forward({&chunk, 1}, 1, links_);
    EXPECT_EQ(links_.exchange->Finish().shards_touched, Count(shards_));
    timeline_.Enter(0, config_.layers());
    model_.value().Logits(0, 1, *links_.tensor);
    return pool_.loops;
  }

 private:
  Timeline timeline_;
  RecordingPool pool_;
  cpu::CpuDevice device_;
  ModelConfig config_;
  Layout layout_{.limits = {.max_tokens = 1, .max_sequences = 1}};
  DeviceMemory memory_;
  std::optional<Model> model_;
  LoadedShards shards_;
  Connections links_;
};

void ExpectAllThreadsBusy(const char* json, int layers, int threads) {
  Rank rank(json, threads);
  for (const int context : {1000, Rank::kMostTokens}) {
    const auto& by_layer = rank.Decode(context);
    EXPECT_EQ(Count(by_layer), layers + 1);
    for (const auto& [layer, loops] : by_layer) {
      std::int64_t bytes = 0;
      std::int64_t bytes_on_all_threads = 0;
      int barriers = 0;
      for (const ThreadPool::Loop& loop : loops) {
        bytes += loop.bytes;
        bytes_on_all_threads += loop.tasks >= threads ? loop.bytes : 0;
        barriers += loop.tasks > 1 ? 1 : 0;
      }
      const double share = static_cast<double>(bytes_on_all_threads) / static_cast<double>(bytes);
      const std::string line =
          fmt::format("{} threads, {} tokens, layer {}: {} barriers, {} MB, {:.1f}% on all threads", threads,
                      context, layer, barriers, bytes / 1'000'000, 100 * share);
      std::puts(line.c_str());
      EXPECT_GT(bytes, 200'000'000) << line;
      EXPECT_GE(share, 0.95) << line;
      EXPECT_LE(barriers, 9) << line;
    }
  }
}

TEST(ParallelLoops, KeepAllThreadsBusyOnDeepSeekV3) {
  for (const int threads : {64, 192}) ExpectAllThreadsBusy(kDeepSeekV3, 2, threads);
}

TEST(ParallelLoops, KeepAllThreadsBusyOnQwen397B) {
  for (const int threads : {64, 192}) ExpectAllThreadsBusy(kQwen397B, 4, threads);
}

}  // namespace
}  // namespace moiety::test
