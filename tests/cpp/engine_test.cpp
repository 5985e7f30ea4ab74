// Tests of the whole engine with real workers, so that the sanitizers see every layer. tests/python compares
// the numbers with transformers.

#include "moiety/engine.h"

#include <fmt/ranges.h>

#include <csignal>
#include <random>

#include "checkpoint/checkpoint.h"
#include "checkpoint/stored_matrix.h"
#include "engine/memory_plan.h"
#include "helpers.h"

namespace moiety::test {
namespace {

using namespace std::chrono_literals;

// A builder of a safetensors file of random BF16 tensors.
class SafetensorsWriter {
 public:
  void Add(const std::string& name, const Shape& shape) {
    const std::size_t start = data_.size();
    for (std::int64_t i = 0; i < shape[0] * (shape.size() > 1 ? shape[1] : 1); ++i) {
      const std::uint16_t bits =
          ToBF16(std::normal_distribution<float>(shape.size() > 1 ? 0 : 1, 0.3F)(random_));
      data_.append(reinterpret_cast<const char*>(&bits), sizeof(bits));
    }
    header_ += fmt::format(R"(,"{}":{{"dtype":"BF16","shape":[{}],"data_offsets":[{},{}]}})", name,
                           fmt::join(shape, ","), start, data_.size());
  }

  void AddFfn(const std::string& prefix, int hidden, int width) {
    Add(prefix + "gate_proj.weight", {width, hidden});
    Add(prefix + "up_proj.weight", {width, hidden});
    Add(prefix + "down_proj.weight", {hidden, width});
  }

  std::string Bytes() const {
    const std::uint64_t length = header_.size() + 1;
    return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header_ + "}" + data_;
  }

 private:
  std::mt19937 random_{1};
  std::string header_ = R"({"__metadata__":{})";
  std::string data_;
};

constexpr const char* kConfig = R"({
  "vocab_size": 50, "hidden_size": 20, "num_hidden_layers": 2, "max_position_embeddings": 400,
  "tie_word_embeddings": true, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 9,
  "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "n_shared_experts": 1,
  "moe_intermediate_size": 9, "q_lora_rank": 7, "kv_lora_rank": 11, "qk_nope_head_dim": 5,
  "qk_rope_head_dim": 4, "v_head_dim": 6, "rope_scaling": {"type": "yarn", "factor": 4}, "model_type": )";

// Returns a safetensors file with the tensors of DeepSeek-V3 and Mixtral, so that one folder serves as
// either.
std::string Weights() {
  SafetensorsWriter file;
  file.Add("model.embed_tokens.weight", {50, 20});
  file.Add("model.norm.weight", {20});
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    const std::vector<std::pair<std::string, Shape>> tensors = {{"input_layernorm", {20}},
                                                                {"post_attention_layernorm", {20}},
                                                                {"self_attn.q_a_proj", {7, 20}},
                                                                {"self_attn.q_a_layernorm", {7}},
                                                                {"self_attn.q_b_proj", {18, 7}},
                                                                {"self_attn.kv_a_proj_with_mqa", {15, 20}},
                                                                {"self_attn.kv_a_layernorm", {11}},
                                                                {"self_attn.kv_b_proj", {22, 11}},
                                                                {"self_attn.o_proj", {20, 12}},
                                                                {"self_attn.q_proj", {12, 20}},
                                                                {"self_attn.k_proj", {6, 20}},
                                                                {"self_attn.v_proj", {6, 20}},
                                                                {"mlp.gate", {4, 20}},
                                                                {"block_sparse_moe.gate", {4, 20}}};
    for (const auto& [name, shape] : tensors) file.Add(layer + name + ".weight", shape);
    file.Add(layer + "mlp.gate.e_score_correction_bias", {4});
    file.AddFfn(layer + "mlp.shared_experts.", 20, 9);
    for (int expert = 0; expert < 4; ++expert) {
      file.AddFfn(fmt::format("{}mlp.experts.{}.", layer, expert), 20, 9);
      for (const int w : {1, 2, 3}) {
        file.Add(fmt::format("{}block_sparse_moe.experts.{}.w{}.weight", layer, expert, w),
                 w == 2 ? Shape{20, 9} : Shape{9, 20});
      }
    }
  }
  return file.Bytes();
}

class EngineTest : public testing::Test {
 protected:
  EngineOptions Write(const std::string& type) const {
    folder.Write("config.json", fmt::format(R"({}"{}", "head_dim": 6}})", kConfig, type));
    folder.Write("model.safetensors", Weights());
    return {.model = folder.path(), .tensor_parallel_size = 1};
  }

  TemporaryFolder folder;
};

// Runs one batch, and returns the tokens of four sampled requests and the logits of a fifth.
std::pair<std::vector<std::vector<TokenId>>, std::vector<float>> RunBatch(Engine& engine) {
  std::vector<Request> requests;
  for (const int length : {1, 270, 30, 30}) {
    requests.push_back({std::vector<TokenId>(length, length % 50),
                        {.top_p = 0.9F,
                         .presence_penalty = 0.5F,
                         .seed = requests.size(),
                         .max_tokens = 24,
                         .logprobs = 2}});
  }
  std::vector<RequestId> ids = engine.Submit(requests);
  ids.push_back(engine.SubmitLogits(std::vector<TokenId>(40, 3), /*prompt_len=*/25));
  std::map<RequestId, Output> outputs;
  while (!ids.empty()) {
    for (Output& output : engine.Poll(ids, 1min)) {
      if (output.finished()) std::erase(ids, output.id);
      Output& whole = outputs[output.id];
      whole.Append(std::move(output));
    }
  }
  std::vector<std::vector<TokenId>> tokens;
  tokens.reserve(outputs.size());
  for (const auto& entry : outputs) tokens.push_back(entry.second.token_ids);
  return {tokens, outputs.rbegin()->second.logits};
}

TEST_F(EngineTest, GivesTheSameBitsOnAnyLayout) {
  for (const std::string type : {"deepseek_v3", "mixtral"}) {
    EngineOptions options = Write(type);
    options.threads = 1;
    if (type == "deepseek_v3") options.quantization = "int8";
    Engine one(options);
    const auto expected = RunBatch(one);
    EXPECT_EQ(expected.first[1].size(), 24U);
    EXPECT_EQ(expected.second.size(), 40U * 50);

    options.data_parallel_size = 3;
    options.threads = 2;
    options.max_num_batched_tokens = 13;
    options.max_num_seqs = 2;
    Engine three(options);
    EXPECT_EQ(RunBatch(three), expected) << type;
  }
}

TEST_F(EngineTest, KeepsItsBitsThroughOverlapFailuresAndResizing) {
  EngineOptions options = Write("deepseek_v3");
  options.threads = 1;
  options.tensor_parallel_size = 2;
  options.overlap = "off";
  Engine plain(options);
  const auto expected = RunBatch(plain);

  options.pipeline_parallel_size = 2;
  options.expert_only_ranks = 1;
  options.overlap = "on";
  options.max_num_batched_tokens = 40;
  options.enable_eplb = true;
  options.eplb_interval = 3;
  options.num_redundant_experts = 1;
  Engine engine(options);
  EXPECT_EQ(RunBatch(engine), expected);
  kill(engine.ranks()[1].pid, SIGKILL);
  EXPECT_EQ(RunBatch(engine), expected);
  for (const int replicas : {2, 1}) {
    engine.Resize(replicas);
    EXPECT_EQ(Count(engine.ranks()), 4 * replicas + 1);
    EXPECT_EQ(RunBatch(engine), expected);
  }
  EXPECT_EQ(engine.stats().failovers, 1);
}

TEST_F(EngineTest, TakesMasksAndReportsOnThePrompt) {
  Engine engine(Write("mixtral"));
  const std::vector<TokenId> prompt(40, 3);
  EXPECT_EQ(engine.Generate({prompt, {.prompt_logprobs = 1}}).prompt.value().logprobs.size(), 39U);
  const RequestId id = engine.Submit({{prompt, {.max_tokens = 5}, {}, TokenMask{1}}}).front();
  EXPECT_TRUE(Throws<InvalidArgumentError>([&] { engine.Allow(id, {0, 0, 0, 0, 0, 0, 4}); }, "no token"));
  Output whole;
  while (!whole.finished()) {
    whole.Append(engine.PollAll(1min).at(0));
    engine.Allow(id, {static_cast<std::uint8_t>(1 << whole.token_ids.size())});
  }
  EXPECT_EQ(whole.token_ids, (std::vector{0, 1, 2, 3, 4}));
  EXPECT_EQ(whole.prompt.value().cached_tokens, 32);
}

TEST_F(EngineTest, ReportsProgressAndLetsTheCallbackStopTheLoad) {
  const EngineOptions options = Write("mixtral");
  std::int64_t missing = -1;
  const Engine engine(options, [&](std::int64_t loaded, std::int64_t total) { missing = total - loaded; });
  EXPECT_EQ(missing, 0);
  EXPECT_THROW(Engine(options, [](std::int64_t, std::int64_t) { throw std::logic_error("stop"); }),
               std::logic_error);
}

TEST_F(EngineTest, NamesWhatWentWrong) {
  EngineOptions options = Write("mixtral");
  const ParallelPlan plan(options, ParallelPlan::Inspect::kTensors);
  EXPECT_TRUE(Throws<OutOfMemoryError>([&] { PlanMemory(plan, std::vector<Resources>{{.memory = 1000}}); },
                                       "1000 bytes"));

  options.restart_workers = false;
  options.recovery_timeout = 0;
  Engine engine(options);
  const std::vector<RequestId> ids = engine.Submit({{{1}, {.max_tokens = std::nullopt}}});
  engine.Cancel(ids[0]);
  EXPECT_TRUE(Throws<InvalidArgumentError>([&] { engine.Poll(ids, 0ms); }, "cancelled"));
  kill(engine.ranks()[0].pid, SIGKILL);
  const Output output = engine.Generate({{1}});
  EXPECT_EQ(output.finish_reason, FinishReason::kUnavailable);
  EXPECT_NE(output.error.find("killed by SIGKILL"), std::string::npos) << output.error;

  options.worker_path = folder.path() / "absent";
  EXPECT_TRUE(Throws<RankError>([&] { Engine{options}; }, "cannot start"));
  options.worker_path = "false";
  EXPECT_TRUE(Throws<RankError>([&] { Engine{options}; }, "exited with status 1"));
}

TEST_F(EngineTest, ADamagedHeaderIsReadOrRefused) {
  SafetensorsWriter writer;
  writer.Add("w", {3, 5});
  const std::string clean = writer.Bytes();
  int refused = 0;
  for (std::size_t at = 0; at < clean.size() - 30; ++at) {
    for (const char byte : {'\0', '9', '-', '"', '[', '\xFF'}) {
      folder.Write("model.safetensors", std::string(clean).replace(at, 1, 1, byte));
      try {
        Checkpoint checkpoint(folder.path(), {});
        std::vector<float> values(15);
        StoredMatrix::Find(checkpoint, WeightSlice::All("w", 3, 5))
            .codes.tensor.ReadWidened(0, 15, values.data());
      } catch (const CheckpointError&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 300);
}

}  // namespace
}  // namespace moiety::test
