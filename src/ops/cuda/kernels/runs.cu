// The kernels of the all-to-all of opaque rows.

#include "ops/cuda/kernels/all_to_all.h"
#include "ops/cuda/kernels/bytes.cuh"
#include "ops/cuda/kernels/values.cuh"

namespace moiety::cuda {
namespace {

using all_to_all::RawPlan;
using all_to_all::RowRun;
using all_to_all::RunMove;

MOIETY_DEVICE bool IsInside(RowRun run, std::int64_t room) {
  return run.rows == 0 ||
         (run.first >= 0 && run.rows > 0 && run.rows <= room && run.first <= room - run.rows);
}

// Returns, to the whole block, whether `is_fine` holds in every thread. If not, reports the fault.
MOIETY_DEVICE bool AllFine(const RawPlan& plan, bool is_fine) {
  const bool are_fine = AcrossBlock(is_fine ? 0 : 1, Larger()) == 0;
  if (!are_fine && Thread() == 0) *plan.fault = all_to_all::Fault::kBadRuns;
  return are_fine;
}

// Returns whether this thread's share of the runs is inside the room, and if they may overlap, that none
// does.
MOIETY_DEVICE bool HavePlaces(const RawPlan& plan, const RowRun* runs, std::int64_t room, bool may_overlap) {
  __syncthreads();
  bool is_fine = true;
  for (int i = Thread(); i < plan.runs(); i += Threads()) {
    const RowRun run = runs[i];
    is_fine &= IsInside(run, room);
    for (int j = 0; j < plan.runs() && may_overlap && is_fine && run.rows > 0; ++j)
      is_fine =
          j == i || runs[j].rows <= 0 || runs[j].first < run.first || runs[j].first >= run.first + run.rows;
  }
  return is_fine;
}

// Calls body(i, the sum of rows(j) for all j < i) for each i below `count`, with all threads of the block.
template <class Rows, class Body>
MOIETY_DEVICE void ForEachAfter(int count, const Rows& rows, const Body& body) {
  std::int64_t total = 0;
  for (int start = 0; start < count; start += Threads()) {
    const int i = start + Thread();
    const std::int64_t before = Scan<std::int64_t>(i < count ? rows(i) : 0, total);
    if (i < count) body(i, before);
  }
}

// Returns the move of a peer's run for this rank, with no target yet. It has no rows if the peer is left out
// or the run lies outside the message.
MOIETY_DEVICE RunMove Arrived(const all_to_all::ReceiveRuns& args, int peer, int expert) {
  const RawPlan& plan = args.plan;
  if (args.inboxes.sizes[peer] < 0) return {};
  const std::byte* box = args.inboxes.boxes[peer];
  const volatile RowRun& shared = As<RowRun>(box)[plan.rank * plan.local + expert];
  const RowRun run{shared.first, shared.rows};
  if (run.rows == 0 || !IsInside(run, plan.capacity)) return {};
  return {box + plan.rows_offset() + run.first * plan.row_bytes, {0, run.rows}};
}

// Fills `runs` with a place for each run that has arrived.
MOIETY_DEVICE void PlaceArrivals(const all_to_all::ReceiveRuns& args) {
  const RawPlan& plan = args.plan;
  const auto rows_of = [&](int expert) {
    std::int64_t rows = 0;
    for (int peer = 0; peer < plan.ranks; ++peer) rows += plan.moves[peer * plan.local + expert].target.rows;
    return rows;
  };
  ForEachAfter(plan.local, rows_of, [&](int expert, std::int64_t first) {
    if (args.starts != nullptr && !args.starts_by_source) first = args.starts[expert];
    for (int peer = 0; peer < plan.ranks; ++peer) {
      if (args.starts != nullptr && args.starts_by_source) first = args.starts[expert * plan.ranks + peer];
      const std::int64_t rows = plan.moves[peer * plan.local + expert].target.rows;
      args.runs[peer * plan.local + expert] = {first, rows};
      if (IsInside({first, rows}, args.room)) first += rows;
    }
  });
}

}  // namespace

MOIETY_KERNEL(PlanSentRuns) {
  const RawPlan& plan = args.plan;
  bool is_fine = true;
  if (args.counts != nullptr) {
    const auto count = [&](int expert) {
      const std::int64_t rows = expert < args.experts ? args.counts[expert] : 0;
      is_fine &= IsInside({0, rows}, plan.capacity);
      return IsInside({0, rows}, plan.capacity) ? rows : 0;
    };
    ForEachAfter(plan.runs(), count, [&](int expert, std::int64_t before) {
      const std::int64_t rows = count(expert);
      is_fine &= before + rows <= plan.capacity;
      args.runs[expert] = {rows > 0 && args.starts != nullptr ? args.starts[expert] : before, rows};
    });
  }
  is_fine &= HavePlaces(plan, args.runs, args.room, args.starts != nullptr);
  is_fine = AllFine(plan, is_fine);
  const auto rows_of = [&](int i) { return is_fine ? args.runs[i].rows : 0; };
  ForEachAfter(plan.runs(), rows_of, [&](int i, std::int64_t before) {
    const RowRun packed{before, rows_of(i)};
    As<RowRun>(args.outbox)[i] = packed;
    plan.moves[i] = {args.rows + (packed.rows > 0 ? args.runs[i].first * plan.row_bytes : 0), packed, before};
    if (!is_fine && args.counts != nullptr) args.runs[i] = {};
  });
}

MOIETY_KERNEL(PlanReceivedRuns) {
  const RawPlan& plan = args.plan;
  bool is_fine = true;
  for (int i = Thread(); i < plan.runs(); i += Threads()) {
    plan.moves[i] = Arrived(args, i / plan.local, i % plan.local);
    // A rank that is left out has results of zeros. One that is not must have answered every row.
    if (args.counts == nullptr && plan.moves[i].target.rows != args.runs[i].rows)
      is_fine &= args.inboxes.sizes[i / plan.local] < 0;
  }
  __syncthreads();
  if (args.counts != nullptr) PlaceArrivals(args);
  is_fine &= HavePlaces(plan, args.runs, args.room, args.starts != nullptr);
  is_fine = AllFine(plan, is_fine);
  const auto rows_of = [&](int i) { return is_fine ? args.runs[i].rows : 0; };
  ForEachAfter(plan.runs(), rows_of, [&](int i, std::int64_t before) {
    plan.moves[i] = {plan.moves[i].source, {args.runs[i].first, rows_of(i)}, before};
    if (args.counts == nullptr) return;
    args.runs[i] = plan.moves[i].target;
    args.counts[i % plan.local * plan.ranks + i / plan.local] = static_cast<std::int32_t>(args.runs[i].rows);
  });
}

MOIETY_KERNEL(MoveRuns) {
  const RawPlan& plan = args.plan;
  const RunMove& last = plan.moves[plan.runs() - 1];
  for (std::int64_t row = Block(); row < last.earlier_rows + last.target.rows; row += Blocks()) {
    const RunMove move =
        plan.moves[LastWhere(plan.runs(), [&](int i) { return plan.moves[i].earlier_rows <= row; })];
    const std::int64_t offset = (row - move.earlier_rows) * plan.row_bytes;
    std::byte* target = args.target + move.target.first * plan.row_bytes + offset;
    if (move.source != nullptr) {
      CopyBytes(move.source + offset, plan.row_bytes, target);
    } else {
      for (std::int64_t i = Thread(); i < plan.row_bytes; i += Threads()) target[i] = std::byte{0};
    }
  }
}

}  // namespace moiety::cuda
