#pragma once

#include <span>
#include <vector>

#include "base/split.h"
#include "ep/communicator.h"
#include "ops/device.h"

namespace moiety {

// The rows of a micro-batch, and the range of them that each rank of a tensor group owns.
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

// The collectives of tensor parallelism, in fp32. An all-reduce is done in two halves: a reduce-scatter,
// in which each row's owner adds the ranks' partial sums in slice order, and later an all-gather. In between,
// work on a row is done once, by its owner.
//
// Callers compute straight into the outboxes, so a group of one rank copies nothing.
class AllReduce {
 public:
  // The largest tensors that the collectives carry.
  struct Shape {
    int max_rows = 0;
    int cols = 0;
    int max_wide_rows = 0;  // The most rows that BeginGather takes.
    int wide_cols = 0;
    // Whether a rank that brings a different number of rows to a sum is treated as lost.
    bool checks_rows = false;
  };

  AllReduce(Device& device, const CommunicatorOptions& comm, const Shape& shape);

  Communicator& comm() { return comm_; }

  // Returns the tensor to fill with this rank's partial sum of every row.
  Tensor BeginReduceScatter(const OwnedRows& rows);
  void SendParts(const OwnedRows& rows);
  // Returns the sums of this rank's own rows, which may or may not be in `room`.
  Tensor FinishReduceScatter(const OwnedRows& rows, Tensor room);

  // Returns the tensor to fill with this rank's own rows.
  Tensor BeginAllGather(const OwnedRows& rows);
  // Returns every rank's rows, which stay valid until the micro-batch's next BeginAllGather.
  Tensor FinishAllGather(const OwnedRows& rows);

  // Begins a gather of wide rows, such as logits. Returns the tensor to fill with this rank's columns.
  Tensor BeginGather(int rows);
  // Gathers row i into the host memory of rank collectors[i], at host[i * wide_cols]. -1 is no rank.
  void FinishGather(std::span<const int> collectors, float* host);

  // Replaces each of up to `max_rows * cols` values in host memory by the largest that any rank has there.
  void TakeLargest(std::span<std::int32_t> values);

 private:
  Tensor InboxRows(int channel, int member, Range rows) const;
  DeviceInts InboxRowCount(int channel, int member) const;
  Range WideCols(int member) const { return Split{member, comm_.size()}.Of(shape_.wide_cols); }
  Tensor InboxWideRows(int member, int rows) const;

  Device& device_;
  Shape shape_;
  Communicator comm_;
};

}  // namespace moiety
