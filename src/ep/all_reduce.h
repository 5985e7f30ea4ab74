#pragma once

#include <span>
#include <vector>

#include "base/split.h"
#include "ep/communicator.h"
#include "ops/device.h"

namespace moiety {

// The rows of a micro-batch, and the run of them that each rank of a tensor group owns.
struct OwnedRows {
  int micro_batch = 0;
  std::vector<Range> by_rank;

  static OwnedRows Even(int micro_batch, int rows, int ranks) {
    OwnedRows owned{micro_batch};
    for (int rank = 0; rank < ranks; ++rank) owned.by_rank.push_back(Split{rank, ranks}.Of(rows));
    return owned;
  }

  int count() const { return by_rank.back().end(); }
};

// The collectives of tensor parallelism, in fp32. An all-reduce is done in two halves: each row's owner sums
// the ranks' parts of it in slice order, and later shares the row. In between, work on a row is done once.
//
// Callers compute straight into the outboxes, so a group of one rank copies nothing.
class AllReduce {
 public:
  struct Shape {
    int max_rows = 0;
    int cols = 0;
    int max_wide_rows = 0;  // Those that Collect takes.
    int wide_cols = 0;
    bool checks_rows = false;  // A rank that brings another number of them to a sum is then taken for lost.
  };

  AllReduce(Device& device, const CommunicatorOptions& comm, const Shape& shape);

  Communicator& comm() { return comm_; }

  // Room for this rank's part of every row.
  Tensor BeginSum(const OwnedRows& rows);
  void SendParts(const OwnedRows& rows);
  // The sums of this rank's own rows. They may or may not be in `room`.
  Tensor FinishSum(const OwnedRows& rows, Tensor room);

  // Room for this rank's own rows.
  Tensor BeginShare(const OwnedRows& rows);
  // Every rank's. They stay until the micro-batch's next BeginShare.
  Tensor FinishShare(const OwnedRows& rows);

  // Room for this rank's columns of some wide rows, such as logits.
  Tensor BeginCollect(int rows);
  // Puts row i together in the host memory of rank collectors[i], at host[i * wide_cols]. -1 is no rank.
  void FinishCollect(std::span<const int> collectors, float* host);

 private:
  Tensor RowsOf(int channel, int member, Range rows) const;
  DeviceInts RowCountOf(int channel, int member) const;
  Range WideCols(int member) const { return Split{member, comm_.size()}.Of(shape_.wide_cols); }
  Tensor WideRowsOf(int member, int rows) const;

  Device& device_;
  Shape shape_;
  Communicator comm_;
};

}  // namespace moiety
