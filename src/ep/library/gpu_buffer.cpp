// ep::GpuBuffer: checks the arguments, and queues the all-to-all kernels on a StreamTransport.

#include <array>
#include <set>
#include <utility>

#include "ep/library/checks.h"
#include "moiety/gpu_ep.h"
#include "ops/gpus.h"
#include "transport/stream_transport.h"

namespace moiety::ep {

// The state of one dispatch or combine, behind a GpuBuffer::Handle.
struct GpuOperation {
  const void* buffer;
  int channel;
  StreamTransport::Label label;
  all_to_all::Plan plan;
  DispatchShape shape;
  int block_rows = -1;           // For a dispatch: rows per block. -1 until it has been finished.
  all_to_all::SumResults sum{};  // For a combine: the work that FinishCombine queues.
};

namespace {

template <class T>
const T* DataOrNull(std::span<const T> items) {
  return items.empty() ? nullptr : items.data();
}

void RequireOnGpu(bool is_supported, std::string_view what) {
  if (!is_supported) Fail<InvalidArgumentError>("a GpuBuffer does not take {}", what);
}

// Returns the largest size whose message fits in `box_bytes`. `bytes(size)` must be linear but for some
// padding.
int MostSize(std::int64_t box_bytes, FunctionRef<std::int64_t(int size)> bytes) {
  constexpr int kPadding = 16;
  const std::int64_t each = (bytes(kPadding) - bytes(0)) / kPadding;
  return static_cast<int>(std::clamp<std::int64_t>((box_bytes - bytes(0) - kPadding) / each, -1, kMaxRows));
}

}  // namespace

// A GpuBuffer's transport, and the operation in flight on each of its channels.
class GpuBuffer::Impl {
 public:
  Impl(const Group& group, int gpu, std::int64_t bytes) : transport(group, OpenCommStream(gpu), bytes) {}

  all_to_all::Plan PlanFor(const DispatchShape& shape, int tokens, std::int32_t* state) const {
    return {transport.rank(),
            transport.ranks(),
            shape.order == Order::kByExpert,
            shape.experts,
            shape.top_k,
            shape.weight_cols,
            shape.hidden,
            TypeOf(shape.element),
            static_cast<all_to_all::Rounding>(shape.quantize),
            shape.received_row_bytes(),
            shape.received_scale_words(),
            tokens,
            state};
  }

  // Dispatches take turns on the first two channels, and combines on the others.
  template <class Work>
  Handle Start(GpuOperation operation, bool is_combine, Work work, const GpuPeers& peers) {
    transport.Rethrow();
    if (!rejoined.empty() && !transport.comm_stream().IsCapturing(peers.stream)) {
      // A graph's replay may have met the peers already, but has not seen the counts of calls.
      transport.comm_stream().Await(peers.stream);
      transport.comm_stream().Synchronize();
      for (const int peer : std::exchange(rejoined, {})) transport.Rejoin(peer);
      const ChannelOrder order = OrderAfter(dispatches_, combines_);
      if (transport.Meet(order[is_combine ? 2 : 0], order, peers)) dispatches_ = combines_ = 0;
    }
    const int channel = operation.channel = is_combine ? 2 + combines_ % 2 : dispatches_ % 2;
    if (in_flight_[channel]) {
      if (!in_flight_[channel]->expired()) RefuseOneTooMany(is_combine ? "combine" : "dispatch");
      in_flight_[channel].reset();
      transport.Discard(channel, peers);
    }
    transport.Send(channel, operation.label, peers, [&](std::byte* outbox) {
      work.outbox = outbox;
      transport.comm_stream().Run(work);
    });
    ++(is_combine ? combines_ : dispatches_);
    Handle handle = std::make_shared<GpuOperation>(std::move(operation));
    in_flight_[channel] = handle;
    return handle;
  }

  GpuOperation& Own(const Handle& handle, bool is_combine) const {
    if (handle == nullptr || handle->buffer != this || (handle->channel >= 2) != is_combine)
      Fail<InvalidArgumentError>("this handle is of another call, or of another buffer");
    return *handle;
  }

  all_to_all::Inboxes Receive(const Handle& handle, const GpuPeers& peers) {
    const auto& current = in_flight_[handle->channel];
    if (!current || current->lock() != handle)
      Fail<InvalidArgumentError>("this operation is no longer in flight");
    return transport.Receive(handle->channel, handle->label, peers);
  }

  GpuEvent Finish(int channel, const GpuPeers& peers) {
    in_flight_[channel].reset();
    return transport.Release(channel, peers);
  }

  StreamTransport transport;
  std::set<int> rejoined;  // The peers since the last call that was not captured.

 private:
  // The operation in flight on each channel. Unset while a channel is free.
  std::array<std::optional<std::weak_ptr<GpuOperation>>, kMaxChannels> in_flight_;
  std::uint64_t dispatches_ = 0;
  std::uint64_t combines_ = 0;
};

GpuBuffer::GpuBuffer(const Group& group, int gpu, std::int64_t max_message_bytes) {
  RequireRange("the buffer's size", max_message_bytes, 1, std::int64_t{1} << 40);
  impl_ = std::make_unique<Impl>(group, gpu, max_message_bytes);
}

GpuBuffer::~GpuBuffer() = default;

bool GpuBuffer::is_usable() const { return impl_->transport.is_usable(); }
std::shared_ptr<std::vector<std::int32_t>> GpuBuffer::active() const { return impl_->transport.own_active(); }

void GpuBuffer::Synchronize(void* stream) {
  impl_->transport.comm_stream().Await(stream);
  impl_->transport.comm_stream().Synchronize();
  impl_->transport.Rethrow();
}

void GpuBuffer::Rejoin(int peer) {
  RequireRange("the rank", peer, 0, impl_->transport.ranks() - 1);
  impl_->transport.Rejoin(peer);
  impl_->rejoined.insert(peer);
}

std::int64_t GpuBuffer::StateWords(const DispatchShape& shape, int tokens) const {
  CheckShape(shape);
  return impl_->PlanFor(shape, tokens, nullptr).state_words();
}

GpuBuffer::Handle GpuBuffer::StartDispatch(const DispatchShape& shape, const Tokens& tokens,
                                           std::span<std::int32_t> state, const GpuPeers& peers) {
  CheckTokens(shape, tokens, impl_->transport.ranks());
  RequireOnGpu(shape.order != Order::kExpanded && shape.expert_ranks == 0, "kExpanded or `expert_ranks`");
  const all_to_all::Plan plan = impl_->PlanFor(shape, tokens.count, state.data());
  RequireRoom("the state", state.size(), plan.state_words());
  if (!plan.by_expert) RequireSize("per_expert", tokens.per_expert.size(), shape.experts);
  int most = MostSize(impl_->transport.box_bytes(),
                      [&](int count) { return all_to_all::TokenMessage(plan, count).bytes; });
  if (plan.by_expert) most = std::min(most, shape.max_tokens);
  const all_to_all::SendTokens work{plan,
                                    tokens.rows.data(),
                                    tokens.expert_ids.data(),
                                    reinterpret_cast<const std::int32_t*>(tokens.scales.data()),
                                    tokens.weights.data(),
                                    DataOrNull(tokens.to_rank),
                                    DataOrNull(tokens.per_expert)};
  GpuOperation dispatch{
      impl_.get(), 0, {"dispatches rows of " + Describe(shape), tokens.count, most}, plan, shape};
  return impl_->Start(std::move(dispatch), /*is_combine=*/false, work, peers);
}

void GpuBuffer::AwaitCounts(const Handle& dispatch, const GpuPeers& peers) {
  const all_to_all::Plan& plan = impl_->Own(dispatch, /*is_combine=*/false).plan;
  impl_->transport.comm_stream().Run(all_to_all::CountTokens{plan, impl_->Receive(dispatch, peers)});
  Synchronize(peers.stream);
}

GpuEvent GpuBuffer::FinishDispatch(const Handle& dispatch, const Received& received, const GpuPeers& peers) {
  GpuOperation& sent = impl_->Own(dispatch, /*is_combine=*/false);
  CheckReceived(sent.shape, sent.plan.ranks, received);
  RequireOnGpu(received.scale_stride == 0 && received.origins.empty(), "`scale_stride` or `origins`");
  const all_to_all::Inboxes inboxes = impl_->Receive(dispatch, peers);
  sent.block_rows = Count(received.source_tokens) / sent.plan.local_blocks();
  CommStream& comm_stream = impl_->transport.comm_stream();
  comm_stream.Run(all_to_all::CountTokens{sent.plan, inboxes});
  comm_stream.Run(all_to_all::ReceiveTokens{sent.plan, inboxes, sent.block_rows, received.rows.data(),
                                            reinterpret_cast<std::int32_t*>(received.scales.data()),
                                            received.source_tokens.data(), received.expert_ids.data(),
                                            received.weights.data(), impl_->transport.fault()});
  return impl_->Finish(sent.channel, peers);
}

GpuBuffer::Handle GpuBuffer::StartCombine(const Handle& dispatch, const Results& results,
                                          const GpuPeers& peers) {
  const GpuOperation& sent = impl_->Own(dispatch, /*is_combine=*/false);
  if (sent.block_rows < 0) Fail<InvalidArgumentError>("a dispatch must be finished before it is combined");
  const all_to_all::Plan& plan = sent.plan;
  CheckResults(sent.shape, plan.tokens, std::int64_t{sent.block_rows} * plan.local_blocks(), results);
  RequireOnGpu(results.reduction == Reduction::kByRank, "a reduction by slot");
  RequireRange("the number of biases", Count(results.biases), 0, all_to_all::kMaxBiases);
  const all_to_all::ResultShape shape{TypeOf(results.element), results.hidden,
                                      plan.by_expert ? 0 : results.weight_cols};
  const int most = MostSize(impl_->transport.box_bytes(),
                            [&](int rows) { return all_to_all::ResultMessage(plan, shape, rows).bytes; });
  const std::string terms = fmt::format("combines rows of {} {} with {} weights, for one that {}",
                                        shape.hidden, Name(shape.dtype), shape.weight_cols, sent.label.terms);
  GpuOperation combine{impl_.get(), 0, {terms, sent.block_rows, most}, plan};
  combine.sum = {plan,
                 shape,
                 {},
                 results.expert_ids.data(),
                 results.weights.data(),
                 {},
                 results.out.data(),
                 results.out_weights.data()};
  std::ranges::transform(results.biases, combine.sum.biases, DataOrNull<std::byte>);
  const all_to_all::SendResults work{plan, shape, sent.block_rows, results.rows.data(),
                                     results.weights.data()};
  return impl_->Start(std::move(combine), /*is_combine=*/true, work, peers);
}

GpuEvent GpuBuffer::FinishCombine(const Handle& combine, const GpuPeers& peers) {
  all_to_all::SumResults sum = impl_->Own(combine, /*is_combine=*/true).sum;
  sum.inboxes = impl_->Receive(combine, peers);
  impl_->transport.comm_stream().Run(sum);
  return impl_->Finish(combine->channel, peers);
}

}  // namespace moiety::ep
