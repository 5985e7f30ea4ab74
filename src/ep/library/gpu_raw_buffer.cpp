// ep::GpuRawBuffer: checks the sizes that the host knows, and queues the kernels that move runs of rows.

#include "ep/library/checks.h"
#include "moiety/gpu_ep.h"
#include "ops/gpus.h"
#include "ops/run_tables.h"
#include "transport/stream_transport.h"

namespace moiety::ep {

// A GpuRawBuffer's transport, and the runs of its last dispatch, which stay on the GPU.
class GpuRawBuffer::Impl {
 public:
  static constexpr int kDispatch = 0;
  static constexpr int kCombine = 1;

  Impl(const Group& group, int gpu, const RawShape& raw)
      : shape(CheckedRawShape(raw, group.size)),
        plan{group.rank, group.size, CeilDiv(shape.experts, group.size)},
        transport(
            group, OpenCommStream(gpu),
            plan.rows_offset() + shape.max_rows * std::max(shape.row_bytes, group.size * shape.result_bytes),
            /*channels=*/2),
        tables(transport.comm_stream(), plan.runs()) {}

  // Completes the arguments of both halves, and queues them.
  void AllToAll(int channel, const RawRows& rows, all_to_all::SendRuns send, all_to_all::ReceiveRuns receive,
                const GpuPeers& peers) {
    const std::int64_t most_bytes = channel == kDispatch ? shape.row_bytes : shape.result_bytes;
    RequireRange("row_bytes", rows.row_bytes, 0, most_bytes);
    if (!rows.send || !rows.received)
      Fail<InvalidArgumentError>("on a GPU, a call needs the rows to send and an array to receive into");
    transport.Rethrow();
    all_to_all::RawPlan call = plan;
    call.row_bytes = rows.row_bytes == 0 ? most_bytes : rows.row_bytes;
    call.capacity = std::int64_t{shape.max_rows} * (channel == kDispatch ? 1 : plan.ranks);
    call.moves = tables.moves();
    call.fault = transport.fault();
    send.plan = receive.plan = call;
    send.rows = rows.send->data();
    send.room = std::ssize(*rows.send) / call.row_bytes;
    receive.rows = rows.received->data();
    receive.room = std::ssize(*rows.received) / call.row_bytes;

    const StreamTransport::Label label{
        fmt::format("has rows of {} bytes for {} experts", call.row_bytes, shape.experts)};
    transport.Send(channel, label, peers, [&](std::byte* outbox) {
      send.outbox = outbox;
      transport.comm_stream().Run(send);
    });
    receive.inboxes = transport.Receive(channel, label, peers);
    transport.comm_stream().Run(receive);
    transport.Release(channel, peers)(peers.stream);
  }

  const RawShape shape;
  const all_to_all::RawPlan plan;
  StreamTransport transport;
  const all_to_all::RunTables tables;
  bool has_dispatched = false;
};

GpuRawBuffer::GpuRawBuffer(const Group& group, int gpu, const RawShape& shape)
    : impl_(std::make_unique<Impl>(group, gpu, shape)) {}
GpuRawBuffer::~GpuRawBuffer() = default;

bool GpuRawBuffer::is_usable() const { return impl_->transport.is_usable(); }

void GpuRawBuffer::Dispatch(std::span<const std::int64_t> rows_per_expert, std::span<std::int32_t> counts,
                            const GpuPeers& peers, const RawRows& rows, const RawLayout& layout) {
  Impl& self = *impl_;
  CheckRawLayout(self.shape, self.plan.ranks, rows_per_expert, layout);
  RequireSize("counts", counts.size(), self.plan.runs());
  const auto or_null = [](std::span<const std::int64_t> starts) {
    return starts.empty() ? nullptr : starts.data();
  };
  self.AllToAll(Impl::kDispatch, rows,
                {.runs = self.tables.sent(),
                 .counts = rows_per_expert.data(),
                 .experts = self.shape.experts,
                 .starts = or_null(layout.send_starts)},
                {.runs = self.tables.received(),
                 .counts = counts.data(),
                 .starts = or_null(layout.received_starts),
                 .starts_by_source = Count(layout.received_starts) != self.plan.local},
                peers);
  self.has_dispatched = true;
}

void GpuRawBuffer::Combine(const GpuPeers& peers, const RawRows& rows) {
  if (!impl_->has_dispatched) Fail<InvalidArgumentError>("a combine needs a dispatch before it");
  impl_->AllToAll(Impl::kCombine, rows, {.runs = impl_->tables.received()}, {.runs = impl_->tables.sent()},
                  peers);
}

}  // namespace moiety::ep
