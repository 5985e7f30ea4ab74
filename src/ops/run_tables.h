#pragma once

#include "ops/comm_stream.h"

namespace moiety::all_to_all {

// The GPU memory in which the kernels keep the runs of a dispatch for its combines, and plan their moves.
class RunTables {
 public:
  RunTables(CommStream& stream, int runs)
      : count_(runs),
        runs_(stream.Allocate(2 * count_ * std::int64_t{sizeof(RowRun)})),
        moves_(stream.Allocate(count_ * std::int64_t{sizeof(RunMove)})) {}

  RowRun* sent() const { return reinterpret_cast<RowRun*>(runs_.bytes.address()); }
  RowRun* received() const { return sent() + count_; }
  RunMove* moves() const { return reinterpret_cast<RunMove*>(moves_.bytes.address()); }

 private:
  std::int64_t count_;
  DeviceMemory runs_;
  DeviceMemory moves_;
};

}  // namespace moiety::all_to_all
