#pragma once

#include "ep/communicator.h"
#include "ops/device.h"

namespace moiety {

// A point-to-point connection that carries fp32 rows from a rank of one pipeline stage to its counterpart in
// the next. The sender is the communicator's first member, and waits only while the micro-batch's previous
// rows have not been taken.
class Pipe {
 public:
  Pipe(Device& device, const CommunicatorOptions& comm, int max_rows, int cols)
      : device_(device), comm_(device, comm, SizeOf(DType::kF32) * max_rows * cols, "a pipeline") {}

  Communicator& comm() { return comm_; }

  void Send(int micro_batch, Tensor rows) {
    const auto timed = comm_.timeline().Time(Activity::kPipeline);
    comm_.Acquire(micro_batch);
    device_.Copy(rows, InTransit(micro_batch, rows));
    comm_.Publish(micro_batch,
                  [&](int, GatherList& gather_list) { gather_list.Add(InTransit(micro_batch, rows)); });
    comm_.Release(micro_batch);
  }

  void Receive(int micro_batch, Tensor rows) {
    const auto timed = comm_.timeline().Time(Activity::kPipeline);
    comm_.Acquire(micro_batch);
    comm_.Publish(micro_batch, [](int, GatherList&) {});
    comm_.Receive(micro_batch);
    device_.Copy(InTransit(micro_batch, rows), rows);
    comm_.Release(micro_batch);
  }

 private:
  Tensor InTransit(int micro_batch, Tensor like) const {
    return comm_.Inbox(micro_batch, 0).TakeTensor(DType::kF32, like.rows(), like.cols());
  }

  Device& device_;
  Communicator comm_;
};

}  // namespace moiety
