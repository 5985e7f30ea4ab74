#include "moe/library/moe_runner.h"

#include <numeric>

#include "base/error.h"
#include "moe/library/arguments.h"
#include "ops/accelerator.h"

namespace moiety::moe {
namespace {

Routing FirstTokens(const Routing& routing, int tokens) {
  return {routing.experts.First(std::int64_t{tokens} * routing.weights.cols()),
          routing.weights.FirstRows(tokens)};
}

}  // namespace

CommunicatorOptions MoeRunner::CommunicatorOptionsFor(ep::Group group) {
  std::vector<int> members(group.size);
  std::iota(members.begin(), members.end(), 0);
  const auto keeps_waiting = [this](int, std::chrono::milliseconds silence) {
    if (options_.on_idle) options_.on_idle();
    return !options_.timeout || silence < *options_.timeout;
  };
  return {std::move(group), members, /*epoch=*/0, keeps_waiting, &timeline_};
}

MoeRunner::MoeRunner(Device& device, const RuntimeOptions& options, const ExchangeShape& shape, bool reduces)
    : device_(device),
      options_(options),
      shape_(shape),
      exchange_(device, CommunicatorOptionsFor(reduces ? ep::Group() : options.group), shape) {
  if (reduces)
    all_reduce_.emplace(
        device, CommunicatorOptionsFor(options.group),
        AllReduce::Shape{.max_rows = shape.max_tokens, .cols = shape.hidden, .checks_rows = true});
  memory_ = device.LayOut([&](Arena& arena) {
    for (InFlightBatch& in_flight : in_flight_) LayOut(in_flight, arena);
    equal_logits_ = arena.TakeTensor(DType::kF32, shape.max_tokens, shape.top_k);
  });
}

void MoeRunner::LayOut(Buffers& buffers, Arena& arena) const {
  const int tokens = shape_.max_tokens;
  buffers.x = arena.TakeTensor(DType::kF32, tokens, shape_.hidden);
  buffers.sum = arena.TakeTensor(DType::kF32, tokens, shape_.hidden);
  buffers.token_ids = arena.Take<std::int32_t>(tokens);
  buffers.given_routing = {arena.Take<std::int32_t>(tokens * shape_.top_k),
                           arena.TakeTensor(DType::kF32, tokens, shape_.top_k)};
  buffers.scratch = arena.Take<std::byte>(MoeLayer::ScratchBytes({shape_.experts, shape_.top_k}, tokens));
}

void MoeRunner::Enter() {
  if (std::exchange(halfway_, true))
    Fail<RankError>("the ranks are out of step, since an earlier call lost one or was interrupted");
}

void MoeRunner::Leave() {
  // Skipped without peers: Finish waits for the device, and only a peer can have sent a bad message.
  if (exchange_.comm().size() > 1) exchange_.Finish();
  const Status status = all_reduce_ ? all_reduce_->comm().status() : exchange_.comm().status();
  if (!status.ok())
    Fail<RankError>("rank {} was lost: it fell silent, its message failed a checksum, or it {}",
                    status.lost_rank,
                    all_reduce_ ? "brought another number of tokens" : "gave up on this one");
  halfway_ = false;
}

int MoeRunner::FreeIndex() {
  for (int index = 0; index < kMaxMicroBatches; ++index) {
    if (!in_flight_[index].weights) return index;
  }
  for (int index = 0; index < kMaxMicroBatches; ++index) {
    if (!in_flight_[index].handle.expired()) continue;
    Finish(index, {});
    return index;
  }
  Fail<InvalidArgumentError>("{} batches are in flight already; finish one first", kMaxMicroBatches);
}

void MoeRunner::Take(const std::int32_t* given, DeviceInts room) {
  Accelerator* gpu = device_.accelerator();
  if (gpu == nullptr) return device_.Upload(given, room);
  gpu->CopyWithin(ViewOf(std::span(given, room.size())), room);
}

Routing MoeRunner::RunRouter(const MoeLayer& moe, Buffers& buffers, const Batch& batch, Range rows) {
  if (!moe.has_router()) {
    const Routing equal = FirstTokens(buffers.given_routing, rows.count);
    device_.Route(equal_logits_.FirstRows(rows.count), {shape_.top_k, shape_.top_k}, {}, equal);
    return equal;
  }
  const DeviceInts token_ids = buffers.token_ids.First(moe.needs_token_ids() ? rows.count : 0);
  if (!token_ids.empty()) Take(&batch.token_ids[rows.first], token_ids);
  return moe.Route(device_, moe.RouterInput(device_, buffers.x.FirstRows(rows.count), buffers.sum), token_ids,
                   /*first_token=*/0, Arena(buffers.scratch));
}

Routing MoeRunner::Route(const MoeLayer& moe, Buffers& buffers, const Batch& batch, Range rows) {
  device_.Copy(ViewOf(batch.hidden, rows), buffers.x.FirstRows(rows.count));
  if (!batch.ids.empty()) {
    const Routing given = FirstTokens(buffers.given_routing, rows.count);
    Take(batch.ids.data() + std::int64_t{rows.first} * shape_.top_k, given.experts);
    device_.Copy(ViewOf({batch.weights.data(), Type::kF32, {shape_.top_k}}, rows), given.weights);
    return given;
  }
  // The router also runs where its choice is replaced, so that a benchmark counts its time.
  Routing routing = RunRouter(moe, buffers, batch, rows);
  if (batch.simulated) {
    const Simulation simulation = ConfigOf(*batch.simulated);
    routing.first_token = simulation.first_token + rows.first;
    device_.ForceRouting(simulation.kind, shape_.experts, routing);
  }
  return routing;
}

void MoeRunner::RouteOnly(const MoeLayer& moe, const Batch& batch, Range rows, Tensor weights,
                          std::int32_t* ids) {
  if (routing_only_memory_.bytes.empty())
    routing_only_memory_ = device_.LayOut([&](Arena& arena) { LayOut(routing_only_, arena); });
  const Routing routing = Route(moe, routing_only_, batch, rows);
  device_.Copy(routing.weights, weights);
  Accelerator* gpu = device_.accelerator();
  if (gpu == nullptr) return device_.Download(routing.experts, ids);
  gpu->CopyWithin(routing.experts, {ids, routing.experts.size()});
}

// Computes the addend of the combine: the shared experts' output and the residual. Overwrites `x`.
void MoeRunner::AddLocalTerms(InFlightBatch& in_flight, Tensor x, const Batch& batch, Range rows) {
  const MoeLayer& moe = in_flight.weights->moe;
  const Tensor sum = in_flight.sum.FirstRows(rows.count);
  const bool adds_residual = !batch.residual.shape.empty() && (!all_reduce_ || options_.group.rank == 0);
  in_flight.addend = moe.shared() || adds_residual ? sum : Tensor();
  if (const std::optional<Ffn>& shared = moe.shared()) {
    device_.DenseFfn(x, *shared, sum);
    moe.GateShared(device_, x, sum, Arena(in_flight.scratch));
  }
  if (!adds_residual) return;
  device_.Copy(ViewOf(batch.residual, rows), moe.shared() ? x : sum);
  if (moe.shared()) device_.Add(x, 1, sum);
}

void MoeRunner::Serve(int index) {
  InFlightBatch& in_flight = in_flight_[index];
  if (in_flight.weights && !std::exchange(in_flight.served, true))
    in_flight.weights->experts.Serve(in_flight.weights->layer, exchange_, index);
}

int MoeRunner::Begin(std::shared_ptr<const LayerWeights> weights, const Batch& batch, Range rows,
                     std::weak_ptr<const void> handle) {
  const int index = FreeIndex();
  Enter();
  InFlightBatch& in_flight = in_flight_[index];
  in_flight.weights = std::move(weights);
  in_flight.handle = std::move(handle);
  in_flight.served = false;
  in_flight.sums_ranks = all_reduce_ && batch.reduce;

  in_flight.routing = Route(in_flight.weights->moe, in_flight, batch, rows);
  const Tensor x = in_flight.x.FirstRows(rows.count);
  exchange_.SendTokens(index, in_flight.weights->moe.ExpertInput(device_, x, in_flight.sum),
                       in_flight.routing, in_flight.weights->experts.routes(in_flight.weights->layer));
  AddLocalTerms(in_flight, x, batch, rows);
  if (all_reduce_ && in_flight.sums_ranks) {
    Serve(index);
    in_flight.rows = OwnedRows::Even(index, rows.count, options_.group.size);
    exchange_.ReceiveResults(index, in_flight.routing.weights, in_flight.addend,
                             all_reduce_->BeginReduceScatter(in_flight.rows));
    all_reduce_->SendParts(in_flight.rows);
  }
  Leave();
  return index;
}

void MoeRunner::Finish(int index, Tensor out) {
  Enter();
  InFlightBatch& in_flight = in_flight_[index];
  Tensor result = in_flight.sum.FirstRows(in_flight.routing.weights.rows());
  if (all_reduce_ && in_flight.sums_ranks) {
    const Tensor own = all_reduce_->FinishReduceScatter(in_flight.rows, in_flight.sum);
    device_.Copy(own, all_reduce_->BeginAllGather(in_flight.rows));
    result = all_reduce_->FinishAllGather(in_flight.rows);
  } else {
    if (!in_flight.served) {
      Serve(index);
      // As in the engine's overlap: the other batch's experts run while this one's results travel.
      if (has_several_owners()) Serve(kMaxMicroBatches - 1 - index);
    }
    exchange_.ReceiveResults(index, in_flight.routing.weights, in_flight.addend, result);
  }
  in_flight.weights.reset();
  Leave();
  device_.Copy(result.FirstRows(out.rows()), out);
}

}  // namespace moiety::moe
