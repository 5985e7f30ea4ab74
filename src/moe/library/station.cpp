#include "moe/library/station.h"

#include <numeric>

#include "base/error.h"
#include "moe/library/arguments.h"
#include "ops/accelerator.h"

namespace moiety::moe {

TeamOptions Station::TeamFor(ep::Group group) {
  std::vector<int> members(group.size);
  std::iota(members.begin(), members.end(), 0);
  const auto keeps_waiting = [this](int, std::chrono::milliseconds silence) {
    if (options_.on_idle) options_.on_idle();
    return !options_.timeout || silence < *options_.timeout;
  };
  return {std::move(group), members, /*epoch=*/0, keeps_waiting, &timeline_};
}

Station::Station(Device& device, const RuntimeOptions& options, const ExchangeShape& shape, bool reduces)
    : device_(device),
      options_(options),
      shape_(shape),
      exchange_(device, TeamFor(reduces ? ep::Group() : options.group), shape) {
  if (reduces)
    all_reduce_.emplace(
        device, TeamFor(options.group),
        AllReduce::Shape{.max_rows = shape.max_tokens, .cols = shape.hidden, .checks_rows = true});
  memory_ = device.LayOut([&](Arena& arena) {
    const int tokens = shape.max_tokens;
    for (Lane& lane : lanes_) {
      lane.x = arena.TakeTensor(DType::kF32, tokens, shape.hidden);
      lane.sum = arena.TakeTensor(DType::kF32, tokens, shape.hidden);
      lane.token_ids = arena.Take<std::int32_t>(tokens);
      lane.given_routing = {arena.Take<std::int32_t>(tokens * shape.top_k),
                            arena.TakeTensor(DType::kF32, tokens, shape.top_k)};
      lane.scratch = arena.Take<std::byte>(MoeLayer::ScratchBytes({shape.experts, shape.top_k}, tokens));
    }
  });
}

void Station::Enter() {
  if (std::exchange(halfway_, true))
    Fail<RankError>("the ranks are out of step, since an earlier call lost one or was interrupted");
}

void Station::Leave() {
  // It waits for the device, and only a peer can have sent a bad message.
  if (exchange_.team().size() > 1) exchange_.Finish();
  const Status status = all_reduce_ ? all_reduce_->team().status() : exchange_.team().status();
  if (!status.ok())
    Fail<RankError>("rank {} was lost: it fell silent, or {}", status.lost_rank,
                    all_reduce_ ? "brought another number of tokens" : "gave up on this one");
  halfway_ = false;
}

int Station::FreeLane() {
  for (int index = 0; index < kMaxMicroBatches; ++index) {
    if (!lanes_[index].weights) return index;
  }
  for (int index = 0; index < kMaxMicroBatches; ++index) {
    if (!lanes_[index].ticket.expired()) continue;
    Finish(index, {});
    return index;
  }
  Fail<InvalidArgumentError>("{} batches are in flight already; finish one first", kMaxMicroBatches);
}

void Station::Take(const std::int32_t* given, DeviceInts room) {
  Accelerator* gpu = device_.accelerator();
  if (gpu == nullptr) return device_.Upload(given, room);
  gpu->CopyWithin(ViewOf(std::span(given, room.size())), room);
}

Routing Station::Route(Lane& lane, Tensor x, const Batch& batch, Range rows) {
  const MoeLayer& moe = lane.weights->moe;
  if (batch.ids.empty() && moe.has_router()) {
    const DeviceInts token_ids = lane.token_ids.First(moe.needs_token_ids() ? rows.count : 0);
    if (!token_ids.empty()) Take(&batch.token_ids[rows.first], token_ids);
    return moe.Route(device_, x, token_ids, /*first_token=*/0, Arena(lane.scratch));
  }
  const Range slots = rows * shape_.top_k;
  const Routing given{lane.given_routing.experts.First(slots.count),
                      lane.given_routing.weights.FirstRows(rows.count)};
  Take(batch.ids.data() + slots.first, given.experts);
  device_.Copy(ViewOf({batch.weights.data(), Type::kF32, {shape_.top_k}}, rows), given.weights);
  return given;
}

// It overwrites `x`.
void Station::AddLocalTerms(Lane& lane, Tensor x, const Batch& batch, Range rows) {
  const MoeLayer& moe = lane.weights->moe;
  const Tensor sum = lane.sum.FirstRows(rows.count);
  const bool adds_residual = !batch.residual.shape.empty() && (!all_reduce_ || options_.group.rank == 0);
  lane.addend = moe.shared() || adds_residual ? sum : Tensor();
  if (const std::optional<Ffn>& shared = moe.shared()) {
    device_.DenseFfn(x, *shared, sum);
    moe.GateShared(device_, x, sum, Arena(lane.scratch));
  }
  if (!adds_residual) return;
  device_.Copy(ViewOf(batch.residual, rows), moe.shared() ? x : sum);
  if (moe.shared()) device_.Add(x, 1, sum);
}

void Station::Serve(int index) {
  Lane& lane = lanes_[index];
  if (lane.weights && !std::exchange(lane.served, true))
    lane.weights->experts.Serve(lane.weights->layer, exchange_, index);
}

int Station::Begin(std::shared_ptr<const LayerWeights> weights, const Batch& batch, Range rows,
                   std::weak_ptr<const void> ticket) {
  const int index = FreeLane();
  Enter();
  Lane& lane = lanes_[index];
  lane.weights = std::move(weights);
  lane.ticket = std::move(ticket);
  lane.served = false;
  lane.sums_ranks = all_reduce_ && batch.reduce;

  const Tensor x = lane.x.FirstRows(rows.count);
  device_.Copy(ViewOf(batch.hidden, rows), x);
  lane.routing = Route(lane, x, batch, rows);
  exchange_.SendTokens(index, x, lane.routing, lane.weights->experts.routes(lane.weights->layer));
  AddLocalTerms(lane, x, batch, rows);
  if (all_reduce_ && lane.sums_ranks) {
    Serve(index);
    lane.rows = OwnedRows::Even(index, rows.count, options_.group.size);
    exchange_.ReceiveResults(index, lane.routing.weights, lane.addend, all_reduce_->BeginSum(lane.rows));
    all_reduce_->SendParts(lane.rows);
  }
  Leave();
  return index;
}

void Station::Finish(int index, Tensor out) {
  Enter();
  Lane& lane = lanes_[index];
  Tensor result = lane.sum.FirstRows(lane.routing.weights.rows());
  if (all_reduce_ && lane.sums_ranks) {
    const Tensor own = all_reduce_->FinishSum(lane.rows, lane.sum);
    device_.Copy(own, all_reduce_->BeginShare(lane.rows));
    result = all_reduce_->FinishShare(lane.rows);
  } else {
    if (!lane.served) {
      Serve(index);
      // As in the engine's overlap: the other batch's experts run while this one's results travel.
      if (has_several_owners()) Serve(kMaxMicroBatches - 1 - index);
    }
    exchange_.ReceiveResults(index, lane.routing.weights, lane.addend, result);
  }
  lane.weights.reset();
  Leave();
  device_.Copy(result.FirstRows(out.rows()), out);
}

}  // namespace moiety::moe
