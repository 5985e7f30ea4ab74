#include "moiety/engine.h"

#include <csignal>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/fork.h"
#include "base/host.h"
#include "base/log.h"
#include "base/random.h"
#include "engine/cluster.h"
#include "engine/coordinator.h"
#include "engine/mailbox.h"
#include "engine/validation.h"

namespace moiety {
namespace {

constexpr std::uint32_t kFirstEpoch = 1;

ModelConfig ValidatedConfig(const EngineOptions& options) {
  ValidateOptions(options);
  return ReadModelConfig(options.model);
}

std::vector<RankInfo> DescribeRanks(const Layout& layout, const Cluster& cluster) {
  std::vector<RankInfo> ranks;
  ranks.reserve(layout.ranks.size());
  for (const RankLayout& rank : layout.ranks) {
    ranks.push_back({.rank = Count(ranks),
                     .host = HostName(),
                     .pid = cluster.pid(Count(ranks)),
                     .threads = rank.threads,
                     .weight_bytes = rank.weight_bytes,
                     .kv_cache_bytes = layout.limits.pages * layout.page_bytes});
  }
  return ranks;
}

// Connects the coordinator to the workers and the callers, until the engine is closed or a rank is lost.
void Coordinate(const EngineOptions& options, const ModelConfig& config, const Layout& layout,
                Mailbox& mailbox) {
  Cluster cluster(layout, kFirstEpoch, options);
  mailbox.SetRanks(DescribeRanks(layout, cluster));
  Coordinator coordinator(
      {Count(layout.ranks), layout.limits, layout.max_model_len, config.end_tokens, kFirstEpoch});
  for (;;) {
    Mailbox::Inbox inbox = mailbox.TakeInbox();
    if (inbox.closing) return;
    for (Sequence& sequence : inbox.added) coordinator.Add(std::move(sequence));
    for (const RequestId id : inbox.cancelled) coordinator.Cancel(id);
    for (auto plans = coordinator.PlanStep(); !plans.empty(); plans = coordinator.PlanStep()) {
      for (int rank = 0; rank < Count(plans); ++rank) cluster.Send(rank, std::move(plans[rank]));
    }

    std::optional<Cluster::Event> event = cluster.Poll(mailbox.wake_fd());
    if (!event) continue;
    if (auto* result = std::get_if<StepResult>(&event->message)) {
      std::vector<Output> outputs = coordinator.OnResult(event->rank, std::move(*result));
      mailbox.Deliver(std::move(outputs), coordinator.stats());
    } else if (const auto* heartbeat = std::get_if<Heartbeat>(&event->message)) {
      mailbox.SetLoaded(event->rank, heartbeat->loaded_bytes);
    } else if (const auto* ready = std::get_if<Ready>(&event->message)) {
      mailbox.SetUp(event->rank, ready->kernels);
    }
  }
}

}  // namespace

class Engine::Impl {
 public:
  explicit Impl(const EngineOptions& options)
      : config(ValidatedConfig(options)),
        layout(PlanLayout(options, config, AvailableMemory())),
        thread_([this, options] { Run(options); }) {}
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

  const ModelConfig config;
  const Layout layout;

 private:
  void Run(const EngineOptions& options) {
    // Signals are the host program's business.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    try {
      Coordinate(options, config, layout, mailbox_);
      Fail("the engine is closed");
    } catch (const Error&) {
      mailbox_.Stop(std::current_exception());
    } catch (const std::exception& error) {
      mailbox_.Stop(std::make_exception_ptr(Error(fmt::format("the coordinator failed: {}", error.what()))));
    }
  }

  ForkCheck process_;
  Mailbox mailbox_;
  std::once_flag closed_;
  std::thread thread_;
};

void Engine::CheckConfig(const EngineOptions& options) {
  CheckWeightsCanFit(options, ValidatedConfig(options), AvailableMemory());
}

Engine::Engine(const EngineOptions& options, const LoadProgress& on_progress)
    : impl_(std::make_unique<Impl>(options)) {
  std::int64_t total = 0;
  for (const RankLayout& rank : impl_->layout.ranks) total += rank.weight_bytes;
  for (bool up = false; !up;) {
    up = impl_->mailbox().AwaitRanks(std::chrono::milliseconds(50));
    if (on_progress) on_progress(impl_->mailbox().loaded_bytes(), total);
  }
  const RankInfo first = ranks().front();
  LogInfo(fmt::format("{}: {} of weights, ranks: {}, threads per rank: {}, kernels: {}, context: {} tokens",
                      impl_->config.type, FormatBytes(total), options.data_parallel_size, first.threads,
                      first.kernels, max_model_len()));
}

Engine::~Engine() {
  if (impl_->forked()) std::ignore = impl_.release();
}

std::vector<RequestId> Engine::Submit(std::vector<Request> requests) {
  std::vector<Sequence> sequences;
  for (Request& request : requests) {
    ValidatePrompt(request.prompt, vocab_size(), max_model_len(), /*room=*/1);
    ValidateParams(request.params, vocab_size());
    if (!request.params.seed) request.params.seed = RandomBits();
    const int prompt_len = Count(request.prompt);
    sequences.push_back(
        {.tokens = std::move(request.prompt), .prompt_len = prompt_len, .params = request.params});
  }
  return impl_->mailbox().Submit(std::move(sequences));
}

RequestId Engine::SubmitLogits(std::vector<TokenId> tokens, std::optional<int> prompt_len) {
  ValidatePrompt(tokens, vocab_size(), max_model_len(), /*room=*/0);
  const int length = prompt_len.value_or(Count(tokens));
  if (length < 0 || length > Count(tokens)) {
    Fail<InvalidArgumentError>("prompt_len is {}, but it must be from 0 to {}", length, tokens.size());
  }
  return impl_->mailbox().Submit({{.tokens = std::move(tokens), .prompt_len = length}}).front();
}

std::vector<Output> Engine::Poll(std::span<const RequestId> ids, std::chrono::milliseconds timeout) {
  return impl_->mailbox().Poll(ids, timeout);
}

void Engine::Cancel(RequestId id) { impl_->mailbox().Cancel(id); }

Output Engine::Generate(Request request) {
  const std::vector<RequestId> ids = Submit({std::move(request)});
  Output output{.id = ids.front()};
  while (!output.finished()) {
    for (Output& more : Poll(ids, std::chrono::milliseconds::max())) output.Append(std::move(more));
  }
  return output;
}

int Engine::vocab_size() const { return impl_->config.vocab_size; }
int Engine::max_model_len() const { return impl_->layout.max_model_len; }
std::vector<RankInfo> Engine::ranks() const { return impl_->mailbox().ranks(); }
EngineStats Engine::stats() const { return impl_->mailbox().stats(); }

void Engine::Close() {
  if (!impl_->forked()) impl_->Close();
}

}  // namespace moiety
