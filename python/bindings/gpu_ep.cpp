// Bindings of moiety/gpu_ep.h: dispatch and combine on CUDA tensors. The Python side has checked the tensors
// and made them dense. Streams come as integers.

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "common.h"
#include "moiety/gpu_ep.h"

namespace moiety::ep {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using Tensor = nb::handle;

// The ranks that a call waits for, and its timeout. Keeps the tensor of active ranks, if any, alive.
struct GpuWaiting {
  nb::object active;
  std::int64_t timeout_us;  // Negative: no limit.
  bool requires_all;
  bool ignores_list;

  GpuPeers On(std::uintptr_t stream) const {
    return {PointerOf(stream), OnGpu<std::int32_t>(active), Timeout(timeout_us), requires_all, ignores_list};
  }
};

// A dispatch or a combine in flight.
struct HeldOperation {
  GpuBuffer::Handle handle;
};

// A function that makes a stream wait for `event`.
std::function<void(std::uintptr_t)> Waiter(GpuEvent event) {
  return [event = std::move(event)](std::uintptr_t stream) { event(PointerOf(stream)); };
}

int LengthOf(Tensor tensor, int axis) {
  return tensor.is_none() ? 0 : nb::cast<int>(tensor.attr("shape")[axis]);
}

RawRows RawRowsOnGpu(std::int64_t row_bytes, Tensor send, Tensor received) {
  return {row_bytes, OnGpu<const std::byte>(send), OnGpu<std::byte>(received)};
}

void BindGpuRawBuffer(nb::module_& module) {
  using Self = Guarded<GpuRawBuffer>;
  nb::class_<Self>(module, "GpuRawBuffer")
      .def(nb::init<const Group&, int, const RawShape&>(), "group"_a, "gpu"_a, "shape"_a)
      .def_prop_ro("is_usable", [](const Self& self) { return self.object()->is_usable(); })
      .def(
          "dispatch",
          [](Self& self, Tensor rows_per_expert, Tensor counts, const GpuWaiting& waiting,
             std::uintptr_t stream, std::int64_t row_bytes, Tensor send, Tensor received, Tensor send_starts,
             Tensor received_starts) {
            const std::span sizes = OnGpu<std::int64_t>(rows_per_expert);
            const std::span arrived = OnGpu<std::int32_t>(counts);
            const GpuPeers peers = waiting.On(stream);
            const RawRows rows = RawRowsOnGpu(row_bytes, send, received);
            const RawLayout layout{OnGpu<std::int64_t>(send_starts), OnGpu<std::int64_t>(received_starts)};
            self([&](GpuRawBuffer& buffer) { buffer.Dispatch(sizes, arrived, peers, rows, layout); });
          },
          "rows_per_expert"_a, "counts"_a, "waiting"_a, "stream"_a, "row_bytes"_a, "send"_a, "received"_a,
          "send_starts"_a.none(), "received_starts"_a.none())
      .def(
          "combine",
          [](Self& self, const GpuWaiting& waiting, std::uintptr_t stream, std::int64_t row_bytes,
             Tensor send, Tensor received) {
            const GpuPeers peers = waiting.On(stream);
            const RawRows rows = RawRowsOnGpu(row_bytes, send, received);
            self([&](GpuRawBuffer& buffer) { buffer.Combine(peers, rows); });
          },
          "waiting"_a, "stream"_a, "row_bytes"_a, "send"_a, "received"_a);
}

}  // namespace

void BindGpu(nb::module_& module) {
  nb::class_<GpuWaiting>(module, "GpuWaiting")
      .def(nb::init<nb::object, std::int64_t, bool, bool>(), "active"_a.none(), "timeout_us"_a,
           "requires_all"_a, "ignores_list"_a);
  nb::class_<HeldOperation>(module, "GpuOperation").def("drop", [](HeldOperation& held) { held = {}; });

  using Self = Guarded<GpuBuffer>;
  nb::class_<Self>(module, "GpuBuffer")
      .def(nb::init<const Group&, int, std::int64_t>(), "group"_a, "gpu"_a, "max_message_bytes"_a)
      .def_prop_ro("is_usable", [](const Self& self) { return self.object()->is_usable(); })
      .def("active",
           [](const Self& self) {
             const auto active = self.object()->active();
             return Shared(std::as_writable_bytes(std::span(*active)), active);
           })
      .def(
          "synchronize",
          [](Self& self, std::uintptr_t stream) {
            self([&](GpuBuffer& buffer) { buffer.Synchronize(PointerOf(stream)); });
          },
          "stream"_a)
      .def(
          "rejoin", [](Self& self, int peer) { self([&](GpuBuffer& buffer) { buffer.Rejoin(peer); }); },
          "peer"_a)
      .def(
          "state_words",
          [](const Self& self, const DispatchShape& shape, int tokens) {
            return self.object()->StateWords(shape, tokens);
          },
          "shape"_a, "tokens"_a)
      .def(
          "start_dispatch",
          [](Self& self, const DispatchShape& shape, const GpuWaiting& waiting, std::uintptr_t stream,
             Tensor state, Tensor rows, Tensor expert_ids, Tensor scales, Tensor weights, Tensor to_rank,
             Tensor per_expert) {
            const Tokens tokens{LengthOf(rows, 0),
                                OnGpu<std::byte>(rows),
                                OnGpu<std::int64_t>(expert_ids),
                                OnGpu<std::byte>(scales),
                                OnGpu<float>(weights),
                                OnGpu<std::uint8_t>(to_rank),
                                OnGpu<std::int32_t>(per_expert)};
            const std::span words = OnGpu<std::int32_t>(state);
            const GpuPeers peers = waiting.On(stream);
            return HeldOperation{
                self([&](GpuBuffer& buffer) { return buffer.StartDispatch(shape, tokens, words, peers); })};
          },
          "shape"_a, "waiting"_a, "stream"_a, "state"_a, "rows"_a, "expert_ids"_a.none() = nb::none(),
          "scales"_a.none() = nb::none(), "weights"_a.none() = nb::none(), "to_rank"_a.none() = nb::none(),
          "per_expert"_a.none() = nb::none())
      .def(
          "await_counts",
          [](Self& self, const HeldOperation& dispatch, const GpuWaiting& waiting, std::uintptr_t stream) {
            const GpuPeers peers = waiting.On(stream);
            self([&](GpuBuffer& buffer) { buffer.AwaitCounts(dispatch.handle, peers); });
          },
          "dispatch"_a, "waiting"_a, "stream"_a)
      .def(
          "finish_dispatch",
          [](Self& self, const HeldOperation& dispatch, const GpuWaiting& waiting, std::uintptr_t stream,
             Tensor rows, Tensor scales, Tensor source_tokens, Tensor expert_ids, Tensor weights) {
            const Received received{OnGpu<std::byte>(rows), OnGpu<std::byte>(scales),
                                    OnGpu<std::int32_t>(source_tokens), OnGpu<std::int64_t>(expert_ids),
                                    OnGpu<float>(weights)};
            const GpuPeers peers = waiting.On(stream);
            return Waiter(self(
                [&](GpuBuffer& buffer) { return buffer.FinishDispatch(dispatch.handle, received, peers); }));
          },
          "dispatch"_a, "waiting"_a, "stream"_a, "rows"_a, "scales"_a, "source_tokens"_a,
          "expert_ids"_a.none() = nb::none(), "weights"_a.none() = nb::none())
      .def(
          "start_combine",
          [](Self& self, const HeldOperation& dispatch, const GpuWaiting& waiting, std::uintptr_t stream,
             Element element, Tensor rows, Tensor out, Tensor expert_ids, Tensor weights, Tensor out_weights,
             const std::vector<nb::object>& biases) {
            Results results{element,
                            LengthOf(out, 1),
                            OnGpu<std::byte>(rows),
                            /*borrow_rows=*/false,
                            OnGpu<std::byte>(out),
                            OnGpu<std::int64_t>(expert_ids),
                            OnGpu<float>(weights),
                            LengthOf(out_weights, 1),
                            OnGpu<float>(out_weights)};
            for (const nb::object& bias : biases) results.biases.emplace_back(OnGpu<std::byte>(bias));
            const GpuPeers peers = waiting.On(stream);
            return HeldOperation{self(
                [&](GpuBuffer& buffer) { return buffer.StartCombine(dispatch.handle, results, peers); })};
          },
          "dispatch"_a, "waiting"_a, "stream"_a, "element"_a, "rows"_a, "out"_a,
          "expert_ids"_a.none() = nb::none(), "weights"_a.none() = nb::none(),
          "out_weights"_a.none() = nb::none(), "biases"_a = nb::tuple())
      .def(
          "finish_combine",
          [](Self& self, const HeldOperation& combine, const GpuWaiting& waiting, std::uintptr_t stream) {
            const GpuPeers peers = waiting.On(stream);
            return Waiter(
                self([&](GpuBuffer& buffer) { return buffer.FinishCombine(combine.handle, peers); }));
          },
          "combine"_a, "waiting"_a, "stream"_a);
  BindGpuRawBuffer(module);
}

}  // namespace moiety::ep
