// moe::Layer: checks a call's arguments, and cuts its batch into pieces that fit an exchange.

#include "base/require.h"
#include "moe/library/arguments.h"
#include "moe/library/given_layer.h"
#include "moe/library/runtime.h"

namespace moiety::moe {
namespace {

// Throws if the batch does not suit the layer. Returns its number of tokens.
int CheckBatch(const Layer::Impl& layer, const Batch& batch) {
  const MoeConfig& config = layer.weights->config;
  const int tokens = CheckRows("hidden", batch.hidden, {}, config.hidden);
  const bool is_on_host = !layer.runtime->options.gpu;
  if (!batch.residual.shape.empty()) CheckRows("residual", batch.residual, tokens, config.hidden);
  Require(batch.reduce || !layer.runner->has_several_owners(), "reduce", "false", "true in all_to_all mode");
  if (batch.ids.empty() && batch.weights.empty()) {
    if (batch.simulated) ConfigOf(*batch.simulated);  // Throws here, before the ranks can fall out of step.
    if (tokens > 0 && !batch.simulated && !layer.weights->moe.has_router())
      Fail<InvalidArgumentError>("the layer has no router, so it needs the routing");
    if (layer.weights->moe.needs_token_ids())
      CheckTokenIds(batch.token_ids, tokens, is_on_host ? std::optional(config.hashed_tokens) : std::nullopt);
    return tokens;
  }
  if (batch.simulated) Fail<InvalidArgumentError>("the routing is both given and simulated");
  const std::int64_t slots = std::int64_t{tokens} * config.router.top_k;
  for (const std::int64_t size : {std::ssize(batch.ids), std::ssize(batch.weights)}) {
    Require(size == slots, "the size of the routing", size,
            fmt::format("{} tokens x top_k = {}", tokens, config.router.top_k));
  }
  for (const std::int32_t id : batch.ids.first(is_on_host ? slots : 0))
    RequireRange("an expert of the routing", id, -1, config.router.experts - 1);
  return tokens;
}

void CheckFits(const MoeRunner& runner, int tokens) {
  Require(tokens <= runner.max_tokens(), "the number of tokens", tokens,
          fmt::format("at most max_tokens = {}", runner.max_tokens()));
}

}  // namespace

// A batch that has been begun. The runner keeps its slot for as long as this object lives.
struct Pending::State {
  std::shared_ptr<const Layer::Impl> layer;
  Array out;
  int in_flight = 0;  // The runner's slot, or -1 once the batch is finished.
};

Layer::Layer(std::shared_ptr<Runtime> runtime, const Tensors& tensors, const RouterOptions& router,
             const Activation& activation, const Quantization& quantization, const TensorFormat& format) {
  const GivenLayer given(tensors, router, activation, format);
  Checkpoint checkpoint(given.stored, given.quantization);
  impl_ = Runtime::Load(std::move(runtime), checkpoint, given.config, /*layer=*/0, quantization);
}

void Layer::Forward(const Batch& batch, void* out) const {
  MoeRunner& runner = *impl_->runner;
  const int tokens = CheckBatch(*impl_, batch);
  if (runner.has_several_owners()) CheckFits(runner, tokens);
  const Array target{out, batch.hidden.type, batch.hidden.shape};
  const std::lock_guard lock(impl_->runtime->mutex);
  const auto following = impl_->runtime->Follow(batch.stream);
  // A rank with no tokens still serves its experts.
  for (int first = 0; first == 0 || first < tokens; first += runner.max_tokens()) {
    const Range rows{first, std::min(runner.max_tokens(), tokens - first)};
    runner.Finish(runner.Begin(impl_->weights, batch, rows, impl_), ViewOf(target, rows));
  }
}

void Layer::Route(const Batch& batch, float* weights, std::int32_t* ids) const {
  MoeRunner& runner = *impl_->runner;
  const int tokens = CheckBatch(*impl_, batch);
  const Tensor all_weights(weights, DType::kF32, tokens, top_k());
  const std::lock_guard lock(impl_->runtime->mutex);
  const auto following = impl_->runtime->Follow(batch.stream);
  for (int first = 0; first < tokens; first += runner.max_tokens()) {
    const Range rows{first, std::min(runner.max_tokens(), tokens - first)};
    runner.RouteOnly(impl_->weights->moe, batch, rows, all_weights.Rows(first, rows.count),
                     ids + std::int64_t{first} * top_k());
  }
}

Pending Layer::Begin(const Batch& batch) const {
  const int tokens = CheckBatch(*impl_, batch);
  CheckFits(*impl_->runner, tokens);
  Pending pending;
  pending.state_ = std::make_shared<Pending::State>(
      Pending::State{impl_, {nullptr, batch.hidden.type, batch.hidden.shape}});
  const std::lock_guard lock(impl_->runtime->mutex);
  const auto following = impl_->runtime->Follow(batch.stream);
  pending.state_->in_flight = impl_->runner->Begin(impl_->weights, batch, {0, tokens}, pending.state_);
  return pending;
}

void Pending::Finish(void* out, void* stream) {
  if (!state_) Fail<InvalidArgumentError>("the batch has been finished already");
  const Layer::Impl& layer = *state_->layer;
  const std::lock_guard lock(layer.runtime->mutex);
  if (state_->in_flight < 0) Fail<InvalidArgumentError>("the batch has been finished already");
  const auto following = layer.runtime->Follow(stream);
  state_->out.data = out;
  layer.runner->Finish(std::exchange(state_->in_flight, -1),
                       ViewOf(state_->out, {0, static_cast<int>(state_->out.shape[0])}));
}

int Layer::hidden_size() const { return impl_->weights->config.hidden; }
int Layer::experts() const { return impl_->weights->config.router.experts; }
int Layer::top_k() const { return impl_->weights->config.router.top_k; }

std::int64_t Layer::weight_bytes() const {
  std::int64_t bytes = impl_->weights->memory.bytes.size();
  for (const auto& [shard, held] : impl_->weights->shards) bytes += held.memory.bytes.size();
  return bytes;
}

}  // namespace moiety::moe
