// The public Engine, which validates the callers' input and passes it through the Mailbox to the Driver.

#include "moiety/engine.h"

#include <atomic>
#include <csignal>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/fork.h"
#include "base/host.h"
#include "base/log.h"
#include "base/random.h"
#include "engine/coordinator/kv_key.h"
#include "engine/coordinator/token_masks.h"
#include "engine/driver.h"
#include "engine/mailbox.h"
#include "engine/validation.h"
#include "ops/gpus.h"

namespace moiety {
namespace {

using namespace std::chrono_literals;

// Throws early if the model cannot fit on this host. The memory of remote workers and of GPUs is not known
// until the workers have joined. For CUDA, only checks that a GPU exists, which must be clear before a model
// is downloaded.
void CheckLocalFit(const ParallelPlan& plan) {
  if (plan.options.device == "cuda") {
    if (plan.local_ranks > 0) CountGpus();
    return;
  }
  if (plan.local_ranks < Count(plan.roles)) return;
  PlanMemory(plan, std::vector(plan.roles.size(), Resources{.memory = AvailableMemory()}));
}

ParallelPlan CheckedPlan(const EngineOptions& options) {
  // A model that is far too large is refused as such, even if its files are not all there.
  Engine::CheckConfig(options);
  ParallelPlan plan(options, ParallelPlan::Inspect::kTensors);
  CheckLocalFit(plan);
  return plan;
}

}  // namespace

// The engine's private state: the plan, the mailbox and the thread that runs the Driver.
class Engine::Impl {
 public:
  explicit Impl(const EngineOptions& options) : plan(CheckedPlan(options)), thread_([this] { Run(); }) {}
  ~Impl() { Close(); }

  bool forked() const { return process_.forked(); }

  Mailbox& mailbox() {
    if (forked()) Fail("the engine cannot be used in a forked child");
    return mailbox_;
  }

  void Close() {
    std::call_once(closed_, [this] {
      mailbox_.RequestClose();
      thread_.join();
    });
  }

  std::uint64_t NextSeed() {
    return plan.options.seed ? Mix(Mix(*plan.options.seed) + seeds_given_++) : RandomBits();
  }

  const ParallelPlan plan;
  int max_model_len = 0;
  std::atomic<std::uint64_t> cache_resets = 0;

 private:
  void Run() {
    // Blocks all signals on this thread, since handling them is up to the host program.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    try {
      Driver(plan, mailbox_).Run();
      Fail("the engine is closed");
    } catch (const Error&) {
      mailbox_.Stop(std::current_exception());
    } catch (const std::exception& error) {
      mailbox_.Stop(std::make_exception_ptr(Error(fmt::format("the coordinator failed: {}", error.what()))));
    }
  }

  std::atomic<std::uint64_t> seeds_given_ = 0;
  ForkCheck process_;
  Mailbox mailbox_;
  std::once_flag closed_;
  std::thread thread_;
};

void Engine::CheckConfig(const EngineOptions& options) {
  CheckLocalFit(ParallelPlan(options, ParallelPlan::Inspect::kLowerBound));
}

Engine::Engine(const EngineOptions& options, const LoadProgress& on_progress)
    : impl_(std::make_unique<Impl>(options)) {
  Mailbox::Status status;
  while (!status.started) {
    status = impl_->mailbox().AwaitStart(50ms);
    if (on_progress) on_progress(status.loaded_bytes, status.total_bytes);
  }
  impl_->max_model_len = status.max_model_len;
  const RankInfo& first = status.ranks.front();
  LogInfo(fmt::format("{}: {} of weights, ranks: {}, threads per rank: {}, kernels: {}, context: {} tokens",
                      impl_->plan.config.type, FormatBytes(status.total_bytes), status.ranks.size(),
                      first.threads, first.kernels, max_model_len()));
}

Engine::~Engine() {
  if (impl_->forked()) std::ignore = impl_.release();
}

void Engine::CheckParams(const SamplingParams& params) const { ValidateParams(params, vocab_size()); }

std::vector<RequestId> Engine::Submit(std::vector<Request> requests) {
  std::vector<Sequence> sequences;
  for (Request& request : requests) {
    const bool embedded = !request.prompt_embeds.empty();
    if (embedded && impl_->plan.config.reads_token_ids())
      Fail<InvalidArgumentError>(
          "prompt_embeds cannot be used with this model, whose layers read the token ids");
    if (embedded) ValidateEmbeddings(request, hidden_size());
    const std::int64_t length =
        embedded ? std::ssize(request.prompt_embeds) / hidden_size() : std::ssize(request.prompt);
    ValidateLength(length, max_model_len(), /*room=*/1);
    ValidateTokens(request.prompt, vocab_size());
    request.prompt.resize(length, kNoToken);
    CheckParams(request.params);
    if (request.allowed) ValidateMask(*request.allowed, vocab_size());
    if (request.draft_logits && !impl_->plan.config.has_mtp_head)
      Fail<InvalidArgumentError>("draft_logits needs an engine whose speculative method is 'mtp'");
    const int prompt_len = CheckedPromptLen(request.prompt_len, Count(request.prompt));
    if (!request.params.seed) request.params.seed = impl_->NextSeed();
    TokenMask allowed_tokens = MaskOf(std::exchange(request.params.allowed_token_ids, {}));
    const KvKey salt = request.cache_salt.empty() ? KvKey{} : Chained({}, request.cache_salt);
    sequences.push_back({.tokens = std::move(request.prompt),
                         .prompt_len = prompt_len,
                         .params = std::move(request.params),
                         .embeddings = std::move(request.prompt_embeds),
                         .draft_logits = request.draft_logits,
                         .resumed = static_cast<int>(length) - prompt_len,
                         .allowed_tokens = std::move(allowed_tokens),
                         .scope = {salt, impl_->cache_resets}});
    if (request.allowed) sequences.back().masks = {{std::move(*request.allowed)}};
  }
  return impl_->mailbox().Submit(std::move(sequences));
}

RequestId Engine::SubmitLogits(std::vector<TokenId> tokens, std::optional<int> prompt_len) {
  ValidateLength(std::ssize(tokens), max_model_len(), /*room=*/0);
  ValidateTokens(tokens, vocab_size());
  const int length = CheckedPromptLen(prompt_len, Count(tokens));
  return impl_->mailbox()
      .Submit({{.tokens = std::move(tokens), .prompt_len = length, .scope = {.resets = impl_->cache_resets}}})
      .front();
}

std::vector<Output> Engine::Poll(std::span<const RequestId> ids, std::chrono::milliseconds timeout) {
  return impl_->mailbox().Poll(ids, timeout);
}

std::vector<Output> Engine::PollAll(std::chrono::milliseconds timeout) {
  return impl_->mailbox().PollAll(timeout);
}

void Engine::Allow(RequestId id, TokenMask allowed) { AllowDraft(id, {std::move(allowed)}, {}); }

void Engine::AllowDraft(RequestId id, std::vector<TokenMask> masks, std::vector<TokenId> draft) {
  if (masks.empty()) Fail<InvalidArgumentError>("masks lacks the next token's mask");
  ValidateDraft(draft, masks, vocab_size());
  draft.resize(std::min(Count(draft), max_draft_tokens()));
  masks.resize(draft.size() + 1);
  impl_->mailbox().Allow(id, {std::move(masks), std::move(draft)});
}

void Engine::Cancel(RequestId id) { impl_->mailbox().Cancel(id); }

void Engine::ResetPrefixCache() { ++impl_->cache_resets; }

Output Engine::Generate(Request request) {
  if (request.allowed) Fail<InvalidArgumentError>("a request with a token mask needs Submit, Poll and Allow");
  const std::vector<RequestId> ids = Submit({std::move(request)});
  Output output{.id = ids.front()};
  while (!output.finished()) {
    for (Output& more : Poll(ids, std::chrono::milliseconds::max())) output.Append(std::move(more));
  }
  return output;
}

void Engine::Resize(int data_parallel_size, const std::function<void()>& on_wait) {
  ValidateOptions({.data_parallel_size = data_parallel_size});
  impl_->plan.CheckReplicas(data_parallel_size);
  impl_->mailbox().RequestResize(data_parallel_size);
  while (!impl_->mailbox().AwaitResize(50ms)) {
    if (on_wait) on_wait();
  }
}

int Engine::vocab_size() const { return impl_->plan.config.vocab_size; }
int Engine::hidden_size() const { return impl_->plan.config.hidden; }
int Engine::max_model_len() const { return impl_->max_model_len; }
int Engine::max_draft_tokens() const { return impl_->plan.layout.limits.max_draft; }
const std::string& Engine::model_type() const { return impl_->plan.config.type; }
const std::vector<TokenId>& Engine::end_tokens() const { return impl_->plan.config.end_tokens; }
std::vector<RankInfo> Engine::ranks() const { return impl_->mailbox().ranks(); }
EngineStats Engine::stats() const { return impl_->mailbox().stats(); }
EngineHealth Engine::health() const { return impl_->mailbox().health(); }
std::vector<std::vector<std::int64_t>> Engine::expert_load() const { return impl_->mailbox().expert_load(); }

void Engine::Close() {
  if (!impl_->forked()) impl_->Close();
}

}  // namespace moiety
