// The host side of routing, dispatch and combine: launches the kernels of kernels/experts.h.

#include "ops/cuda/cuda_device.h"
#include "ops/cuda/kernels/experts.h"

namespace moiety::cuda {
namespace {

DeviceInts SlotsOf(const Routing& routing) {
  return routing.experts.First(std::int64_t{routing.weights.rows()} * routing.weights.cols());
}

// Uploads the routing's `first_token`. As a kernel argument, it would make every step's launches differ, and
// so rule out CUDA graphs.
const std::uint64_t* PutFirstToken(Context& context, const Routing& routing) {
  Arena scratch = context.Scratch();
  return context.Put(std::span(&routing.first_token, 1), scratch);
}

}  // namespace

void CudaDevice::Route(Tensor logits, const RouterConfig& config, const RouterTables& tables,
                       const Routing& out) {
  context_.queue->Launch({logits.rows()}, RouteArgs{logits, config, tables.bias.address<float>(), tables.hash,
                                                    tables.token_ids.address(), out.experts.address(),
                                                    out.weights, tables.scales.address<float>()});
}

void CudaDevice::ForceRouting(ForcedRouting kind, int experts, const Routing& routing) {
  if (kind == ForcedRouting::kNone) return;
  const int tokens = routing.weights.rows();
  const bool is_fixed = context_.queue->InCallersGraph();
  context_.queue->Launch({CeilDiv(tokens, kRowThreads)},
                         ForceRoutingArgs{kind, experts, tokens, routing.weights.cols(),
                                          is_fixed ? nullptr : PutFirstToken(context_, routing),
                                          is_fixed ? routing.first_token : 0, routing.experts.address()});
}

void CudaDevice::CountTokens(const Routing& routing, DeviceInts counts) {
  const DeviceInts slots = SlotsOf(routing);
  context_.queue->Launch({CeilDiv(slots.size(), kRowThreads)}, CountTokensArgs{slots, counts.address()});
}

void CudaDevice::PlanDispatch(const Routing& routing, const ShardRoutes& routes,
                              const ExchangeContext& exchange, const DispatchMessage& message,
                              DeviceSpan<RowRef> places) {
  context_.queue->Launch(
      {message.offsets.size() - 1},
      PlanDispatchArgs{SlotsOf(routing), routing.weights.cols(), exchange.slices, routes,
                       routes.ways > 1 ? PutFirstToken(context_, routing) : nullptr,
                       message.offsets.address(), message.assignments.address(), places.address()});
}

void CudaDevice::GroupByExpert(std::span<const DispatchMessage> messages, DeviceInts local_index,
                               const ExchangeContext& exchange, const ExpertGroups& out) {
  std::vector<MessageView> views;
  for (const DispatchMessage& message : messages) {
    views.push_back({message.offsets.address(), message.assignments.address(), Count(message.assignments),
                     message.rows.rows()});
  }
  Arena scratch = context_.Scratch();
  const std::int64_t shards = out.awaited.offsets.size();
  context_.queue->Launch(
      {1}, GroupByExpertArgs{context_.OnGpu(views), Count(views), local_index, exchange.rank,
                             exchange.report.address(), out,
                             scratch.Take<Request>(out.awaited.sources.size()).address(),
                             scratch.Take<int>(shards).address(), scratch.Take<int>(shards).address()});
}

void CudaDevice::Combine(std::span<const Tensor> results, DeviceSpan<RowRef> places, Tensor weights,
                         int slices, Tensor addend, Tensor out) {
  context_.ForChunks(View(out).chunks(),
                     CombineArgs{context_.OnGpu(results), places.address(), weights, slices, addend, out});
}

}  // namespace moiety::cuda
