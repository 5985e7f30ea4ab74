// Bindings of moiety/ep.h: dispatch and combine on numpy arrays. The Python side checks shapes and types, and
// keeps arrays alive while an operation is in flight; the library checks their sizes again.

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "common.h"
#include "moiety/ep.h"

namespace moiety::ep {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

ConstBytes View(const AnyInput& array) {
  return {static_cast<const std::byte*>(array.data()), array.nbytes()};
}
Bytes View(const AnyOutput& array) { return {static_cast<std::byte*>(array.data()), array.nbytes()}; }

// The ranks that a call waits for, and its timeout.
struct Waiting {
  ArrayOf<std::int32_t> active;
  std::int64_t timeout_us;  // Negative: no limit.

  Peers peers() const { return {Items(active), Timeout(timeout_us), CheckSignals}; }
};

Group GroupOf(int rank, int size, const nb::callable& all_gather, const std::string& meeting_host) {
  // The library copies and drops a group without the GIL.
  const std::shared_ptr<nb::callable> function(new nb::callable(all_gather),
                                               [](nb::callable* held) { WithGil([=] { delete held; }); });
  const auto gather = [function](const std::string& message, std::span<const int>) {
    std::vector<std::string> messages;
    WithGil([&] {
      for (const nb::handle item : (*function)(nb::bytes(message.data(), message.size()))) {
        const auto bytes = nb::cast<nb::bytes>(item);
        messages.emplace_back(bytes.c_str(), bytes.size());
      }
    });
    return messages;
  };
  return {rank, size, gather, meeting_host};
}

void BindTypes(nb::module_& module) {
  nb::class_<Group>(module, "Group")
      .def_static("from_all_gather", &GroupOf, "rank"_a, "size"_a, "all_gather"_a, "meeting_host"_a,
                  nb::sig("def from_all_gather(rank: int, size: int, all_gather: "
                          "collections.abc.Callable[[bytes], list[bytes]], meeting_host: str) -> Group"))
      .def_static(
          "rendezvous",
          [](const std::string& address, int rank, int size, std::int64_t timeout_ms) {
            return Rendezvous(address, rank, size, std::chrono::milliseconds(timeout_ms), CheckSignals);
          },
          "address"_a, "rank"_a, "size"_a, "timeout_ms"_a)
      .def_ro("rank", &Group::rank)
      .def_ro("size", &Group::size);

  nb::class_<Waiting>(module, "Waiting")
      .def(nb::init<ArrayOf<std::int32_t>, std::int64_t>(), "active"_a.noconvert(), "timeout_us"_a);

  nb::enum_<Element>(module, "Element")
      .value("bfloat16", Element::kBF16)
      .value("float16", Element::kF16)
      .value("float32", Element::kF32)
      .value("float8_e4m3fn", Element::kFp8);
  nb::enum_<Order>(module, "Order")
      .value("by_expert", Order::kByExpert)
      .value("by_rank", Order::kByRank)
      .value("expanded", Order::kExpanded);
  nb::enum_<Reduction>(module, "Reduction")
      .value("by_rank", Reduction::kByRank)
      .value("by_last_slot", Reduction::kByLastSlot)
      .value("by_slot", Reduction::kBySlot);
  nb::enum_<Quantize>(module, "Quantize")
      .value("none", Quantize::kNone)
      .value("fp8", Quantize::kFp8)
      .value("power_of_two", Quantize::kFp8PowerOfTwo)
      .value("ue8m0", Quantize::kFp8Ue8m0);

  nb::class_<DispatchShape>(module, "DispatchShape")
      .def(nb::init())
      .def_rw("order", &DispatchShape::order)
      .def_rw("element", &DispatchShape::element)
      .def_rw("hidden", &DispatchShape::hidden)
      .def_rw("experts", &DispatchShape::experts)
      .def_rw("top_k", &DispatchShape::top_k)
      .def_rw("max_tokens", &DispatchShape::max_tokens)
      .def_rw("quantize", &DispatchShape::quantize)
      .def_rw("scale_words", &DispatchShape::scale_words)
      .def_rw("weight_cols", &DispatchShape::weight_cols)
      .def_rw("alignment", &DispatchShape::alignment)
      .def_rw("expert_ranks", &DispatchShape::expert_ranks)
      .def_prop_ro("received_scale_words", &DispatchShape::received_scale_words)
      .def("message_bytes", &DispatchShape::MessageBytes, "ranks"_a);

  nb::class_<Dispatch>(module, "Dispatch")
      .def("tokens_from", [](const Dispatch& dispatch) { return Copied(dispatch.tokens_from()); })
      .def("expert_rows", [](const Dispatch& dispatch) { return Copied(dispatch.expert_rows()); })
      .def("drop", [](Dispatch& dispatch) { dispatch = {}; });
  nb::class_<Combine>(module, "Combine").def("drop", [](Combine& combine) { combine = {}; });
}

// Binds the calls that say who the buffer's peers are.
void BindMembers(nb::class_<Guarded<Buffer>>& buffers) {
  using Self = Guarded<Buffer>;
  const auto about_peer = [](auto method) {
    return [method](Self& self, int peer) {
      return self([&](Buffer& buffer) { return (buffer.*method)(peer); });
    };
  };
  buffers.def(nb::init<const Group&, std::int64_t>(), "group"_a, "max_message_bytes"_a)
      .def(nb::init<int, int, std::int64_t>(), "rank"_a, "ranks"_a, "max_message_bytes"_a)
      .def("host_of", about_peer(&Buffer::HostOf), "peer"_a)
      .def("disconnect", about_peer(&Buffer::Disconnect), "peer"_a)
      .def("rejoin", about_peer(&Buffer::Rejoin), "peer"_a)
      .def(
          "connect",
          [](Self& self, int peer, const Group& group) {
            Group yielding = group;
            yielding.all_gather = [&](const std::string& message, std::span<const int> expected) {
              return self.Unlocked([&] { return group.all_gather(message, expected); });
            };
            self([&](Buffer& buffer) { buffer.Connect(peer, yielding); });
          },
          "peer"_a, "group"_a)
      .def(
          "path_to",
          [](Self& self, int peer) {
            const Buffer::Path path = self([&](Buffer& buffer) { return buffer.PathTo(peer); });
            return path == Buffer::Path::kNone  ? "none"
                   : path == Buffer::Path::kUcx ? "ucx"
                                                : "shared memory";
          },
          "peer"_a)
      .def(
          "update_members",
          [](Self& self, const Group& group) { self([&](Buffer& buffer) { buffer.UpdateMembers(group); }); },
          "group"_a);
}

void BindBuffer(nb::module_& module) {
  using Self = Guarded<Buffer>;
  module.attr("DEFAULT_MESSAGE_BYTES") = Buffer::kDefaultMessageBytes;
  nb::class_<Self> buffers(module, "Buffer");
  BindMembers(buffers);
  buffers
      .def(
          "start_dispatch",
          [](Self& self, const DispatchShape& shape, const Waiting& waiting, const AnyInput& rows,
             bool borrow_rows, const ArrayOf<const std::int64_t>& expert_ids, const AnyInput& scales,
             const ArrayOf<const float>& weights, const ArrayOf<const std::uint8_t>& to_rank,
             const ArrayOf<const std::int32_t>& per_expert) {
            const Tokens tokens{static_cast<int>(rows.shape(0)),
                                View(rows),
                                Items(expert_ids),
                                View(scales),
                                Items(weights),
                                Items(to_rank),
                                Items(per_expert),
                                borrow_rows};
            return self([&](Buffer& buffer) { return buffer.StartDispatch(shape, tokens, waiting.peers()); });
          },
          "shape"_a, "waiting"_a, "rows"_a, "borrow_rows"_a, "expert_ids"_a.none() = nb::none(),
          "scales"_a.none() = nb::none(), "weights"_a.none() = nb::none(), "to_rank"_a.none() = nb::none(),
          "per_expert"_a.none() = nb::none())
      .def(
          "await_counts",
          [](Self& self, const Dispatch& dispatch, const Waiting& waiting) {
            self([&](Buffer& buffer) { buffer.AwaitCounts(dispatch, waiting.peers()); });
          },
          "dispatch"_a, "waiting"_a)
      .def(
          "finish_dispatch",
          [](Self& self, const Dispatch& dispatch, const Waiting& waiting, const AnyOutput& rows,
             const AnyOutput& scales, const ArrayOf<std::int32_t>& source_tokens,
             const ArrayOf<std::int64_t>& expert_ids, const ArrayOf<float>& weights,
             std::int64_t scale_stride, const ArrayOf<std::int32_t>& origins) {
            const Received received{View(rows),     View(scales), Items(source_tokens), Items(expert_ids),
                                    Items(weights), scale_stride, Items(origins)};
            self([&](Buffer& buffer) { buffer.FinishDispatch(dispatch, received, waiting.peers()); });
          },
          "dispatch"_a, "waiting"_a, "rows"_a, "scales"_a, "source_tokens"_a,
          "expert_ids"_a.none() = nb::none(), "weights"_a.none() = nb::none(), "scale_stride"_a = 0,
          "origins"_a.none() = nb::none())
      .def(
          "next_results",
          [](Self& self, const Dispatch& dispatch, const Waiting& waiting, Element element, int hidden) {
            Buffer::Memory memory = self([&](Buffer& buffer) {
              return buffer.NextResults(dispatch, element, hidden, waiting.peers());
            });
            return Shared(memory.bytes, std::move(memory.owner));
          },
          "dispatch"_a, "waiting"_a, "element"_a, "hidden"_a)
      .def(
          "start_combine",
          [](Self& self, const Dispatch& dispatch, const Waiting& waiting, Element element,
             const AnyInput& rows, bool borrow_rows, const AnyOutput& out,
             const ArrayOf<const std::int64_t>& expert_ids, const ArrayOf<const float>& weights,
             const ArrayOf<float>& out_weights, const std::vector<AnyInput>& biases, Reduction reduction) {
            Results results{
                element,           static_cast<int>(out.shape(1)),
                View(rows),        borrow_rows,
                View(out),         Items(expert_ids),
                Items(weights),    out_weights.is_valid() ? static_cast<int>(out_weights.shape(1)) : 0,
                Items(out_weights)};
            for (const AnyInput& bias : biases) results.biases.push_back(View(bias));
            results.reduction = reduction;
            return self(
                [&](Buffer& buffer) { return buffer.StartCombine(dispatch, results, waiting.peers()); });
          },
          "dispatch"_a, "waiting"_a, "element"_a, "rows"_a, "borrow_rows"_a, "out"_a,
          "expert_ids"_a.none() = nb::none(), "weights"_a.none() = nb::none(),
          "out_weights"_a.none() = nb::none(), "biases"_a = nb::tuple(), "reduction"_a = Reduction::kByRank)
      .def(
          "finish_combine",
          [](Self& self, const Combine& combine, const Waiting& waiting) {
            self([&](Buffer& buffer) { buffer.FinishCombine(combine, waiting.peers()); });
          },
          "combine"_a, "waiting"_a);
}

RawRows RawRowsOf(std::int64_t row_bytes, const AnyInput& send, const AnyOutput& received) {
  RawRows rows{row_bytes};
  if (send.is_valid()) rows.send = View(send);
  if (received.is_valid()) rows.received = View(received);
  return rows;
}

void BindRawRows(nb::module_& module) {
  nb::class_<RawShape>(module, "RawShape")
      .def(nb::init())
      .def_rw("experts", &RawShape::experts)
      .def_rw("max_rows", &RawShape::max_rows)
      .def_rw("row_bytes", &RawShape::row_bytes)
      .def_rw("result_bytes", &RawShape::result_bytes);

  using Self = Guarded<RawBuffer>;
  const auto array = [](Bytes (RawBuffer::*get)() const) {
    return [get](const Self& self) { return Shared((*self.object().*get)(), self.object()); };
  };
  nb::class_<Self>(module, "RawBuffer")
      .def(nb::init<const Group&, const RawShape&>(), "group"_a, "shape"_a)
      .def("send_rows", array(&RawBuffer::send_rows))
      .def("received_rows", array(&RawBuffer::received_rows))
      .def("send_results", array(&RawBuffer::send_results))
      .def("received_results", array(&RawBuffer::received_results))
      .def(
          "dispatch",
          [](Self& self, const ArrayOf<const std::int64_t>& rows_per_expert, const Waiting& waiting,
             std::int64_t row_bytes, const AnyInput& send, const AnyOutput& received,
             const ArrayOf<const std::int64_t>& send_starts,
             const ArrayOf<const std::int64_t>& received_starts) {
            return Copied(self([&](RawBuffer& buffer) {
              return buffer.Dispatch(Items(rows_per_expert), waiting.peers(),
                                     RawRowsOf(row_bytes, send, received),
                                     {Items(send_starts), Items(received_starts)});
            }));
          },
          "rows_per_expert"_a, "waiting"_a, "row_bytes"_a, "send"_a.none(), "received"_a.none(),
          "send_starts"_a.none(), "received_starts"_a.none())
      .def(
          "combine",
          [](Self& self, const Waiting& waiting, std::int64_t row_bytes, const AnyInput& send,
             const AnyOutput& received) {
            self([&](RawBuffer& buffer) {
              buffer.Combine(waiting.peers(), RawRowsOf(row_bytes, send, received));
            });
          },
          "waiting"_a, "row_bytes"_a, "send"_a.none(), "received"_a.none());

  module.def(
      "permute",
      [](const AnyInput& rows, std::int64_t row_bytes, const ArrayOf<const std::int64_t>& expert_ids,
         int experts, const AnyOutput& out) {
        const Permutation permutation = Permute(View(rows), row_bytes, Items(expert_ids),
                                                static_cast<int>(expert_ids.shape(1)), experts, View(out));
        return std::pair(Copied<std::int64_t>(permutation.rows_per_expert),
                         Copied<std::int64_t>(permutation.positions));
      },
      "rows"_a, "row_bytes"_a, "expert_ids"_a, "experts"_a, "out"_a);
  module.def(
      "unpermute",
      [](const AnyInput& rows, std::int64_t row_bytes, const ArrayOf<const std::int64_t>& positions,
         const AnyOutput& out) { Unpermute(View(rows), row_bytes, Items(positions), View(out)); },
      "rows"_a, "row_bytes"_a, "positions"_a, "out"_a);
  module.def(
      "unpermute_and_sum",
      [](const AnyInput& rows, Element element, const ArrayOf<const std::int64_t>& positions,
         const ArrayOf<const float>& weights, const AnyOutput& out) {
        UnpermuteAndSum(View(rows), element, static_cast<int>(rows.shape(1)), Items(positions),
                        Items(weights), static_cast<int>(positions.shape(1)), View(out));
      },
      "rows"_a, "element"_a, "positions"_a, "weights"_a, "out"_a);
}

}  // namespace

void Bind(nb::module_& module) {
  BindTypes(module);
  BindBuffer(module);
  BindRawRows(module);
  BindGpu(module);
}

}  // namespace moiety::ep
