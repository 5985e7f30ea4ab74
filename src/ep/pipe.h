#pragma once

#include "ep/team.h"
#include "ops/device.h"

namespace moiety {

// Carries fp32 rows from a rank of one pipeline stage to its counterpart in the next. The sender is the
// first of the team. It waits only while the micro-batch's previous rows have not been taken.
class Pipe {
 public:
  Pipe(Device& device, const TeamOptions& team, int max_rows, int cols)
      : device_(device), team_(device, team, SizeOf(DType::kF32) * max_rows * cols, "a pipeline") {}

  Team& team() { return team_; }

  void Send(int micro_batch, Tensor rows) {
    const auto timed = team_.timeline().Time(Activity::kPipeline);
    team_.Acquire(micro_batch);
    device_.Copy(rows, InTransit(micro_batch, rows));
    team_.Publish(micro_batch, [&](int, Parcel& parcel) { parcel.Add(InTransit(micro_batch, rows)); });
    team_.Release(micro_batch);
  }

  void Receive(int micro_batch, Tensor rows) {
    const auto timed = team_.timeline().Time(Activity::kPipeline);
    team_.Acquire(micro_batch);
    team_.Publish(micro_batch, [](int, Parcel&) {});
    team_.Receive(micro_batch);
    device_.Copy(InTransit(micro_batch, rows), rows);
    team_.Release(micro_batch);
  }

 private:
  Tensor InTransit(int micro_batch, Tensor like) const {
    return team_.Inbox(micro_batch, 0).TakeTensor(DType::kF32, like.rows(), like.cols());
  }

  Device& device_;
  Team team_;
};

}  // namespace moiety
