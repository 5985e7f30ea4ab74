// The kernels of the engine's dispatch and combine, which sort rows on their way to the experts and back.

#include "base/mix.h"
#include "ops/cuda/kernels/experts.h"
#include "ops/cuda/kernels/values.cuh"

namespace moiety::cuda {
namespace {

// Appends the sender's requests for this rank to `args.requests`. Returns false if an index is out of range.
MOIETY_DEVICE bool ReadRequests(const GroupByExpertArgs& args, int sender, int& count) {
  const MessageView message = args.messages[sender];
  const int first = *ShareByWarp(ReadOnce(message.offsets[args.rank]));
  const int end = *ShareByWarp(ReadOnce(message.offsets[args.rank + 1]));
  if (first < 0 || end < first || end > message.section ||
      end - first > args.out.awaited.sources.size() - count)
    return false;
  int faults = 0;
  for (int i = Thread(); i < end - first; i += Threads()) {
    const int token = ReadOnce(message.assignments[first + i].token);
    const int shard = ReadOnce(message.assignments[first + i].shard);
    const int local = shard >= 0 && shard < args.local_index.size() ? args.local_index.address()[shard] : -1;
    if (token < 0 || token >= message.tokens || local < 0) ++faults;
    args.requests[count + i] = {{sender, token}, sender * message.section + i, local};
  }
  count += end - first;
  return AcrossBlock(faults, Plus()) == 0;
}

}  // namespace

// Each block serves one destination rank: it counts the rows for lower ranks, and then lists its own in
// order.
MOIETY_KERNEL(PlanDispatch) {
  const int per_token = args.top_k * args.slices;
  const int count = static_cast<int>(args.experts.size()) * args.slices;
  const int ways = args.routes.ways;
  const auto experts = static_cast<int>(args.routes.ranks.size() / ways / args.slices);
  const auto shard_of = [&](int i) {
    return args.experts.address()[i / args.slices] * args.slices + i % args.slices;
  };
  const auto rank_of = [&](int i) {
    const int expert = args.experts.address()[i / args.slices];
    if (expert < 0 || expert >= experts) return -1;
    const int way = ways == 1 ? 0 : static_cast<int>(Mix(*args.first_token + i / per_token) % ways);
    return args.routes.ranks.address()[shard_of(i) * ways + way];
  };

  int earlier = 0;
  for (int i = Thread(); i < count; i += Threads()) {
    const int rank = rank_of(i);
    if (rank < 0 && Block() == 0) args.places[i] = {-1, 0};
    if (rank >= 0 && rank < Block()) ++earlier;
  }
  earlier = AcrossBlock(earlier, Plus());
  int own = 0;
  for (int start = 0; start < count; start += Threads()) {
    const int i = start + Thread();
    const bool is_own = i < count && rank_of(i) == Block();
    const int row = Scan(is_own ? 1 : 0, own);
    if (!is_own) continue;
    args.places[i] = {Block(), row};
    args.assignments[earlier + row] = {i / per_token, shard_of(i)};
  }
  if (Thread() != 0) return;
  if (Block() == 0) args.offsets[0] = 0;
  args.offsets[Block() + 1] = earlier + own;
}

// A counting sort. The atomics leave a group's rows in any order, which no row's bits depend on.
MOIETY_KERNEL(GroupByExpert) {
  const ExpertGroups& out = args.out;
  const int shards = static_cast<int>(out.awaited.offsets.size()) - 1;
  for (int shard = Thread(); shard < shards; shard += Threads())
    args.cursors[shard] = args.is_awaited[shard] = 0;
  int count = 0;
  for (int sender = 0; sender < args.senders; ++sender) {
    const int before = count;
    if (ReadRequests(args, sender, count)) {
      if (Thread() == 0) out.counts.address()[sender] = count - before;
      continue;
    }
    count = 0;
    for (int i = 0; i < out.counts.size() && Thread() == 0; ++i) out.counts.address()[i] = 0;
    if (Thread() == 0) args.report->bad_rank = sender;
    break;
  }
  __syncthreads();
  for (int i = Thread(); i < count; i += Threads()) {
    const Request request = args.requests[i];
    atomicAdd(args.cursors + request.shard, 1);
    if (request.source.tensor != args.rank) atomicAdd(args.is_awaited + request.shard, 1);
  }
  __syncthreads();

  int awaited_rows = 0;
  int local_rows = 0;
  int touched = 0;
  for (int start = 0; start <= shards; start += Threads()) {
    const int shard = start + Thread();
    const int rows = shard < shards ? args.cursors[shard] : 0;
    const bool is_awaited = shard < shards && args.is_awaited[shard] != 0;
    const int awaited = Scan(is_awaited ? rows : 0, awaited_rows);
    const int local = Scan(is_awaited ? 0 : rows, local_rows);
    touched += rows > 0 ? 1 : 0;
    if (shard > shards) continue;
    out.awaited.offsets.address()[shard] = awaited;
    out.local.offsets.address()[shard] = local;
    if (shard < shards) args.cursors[shard] = is_awaited ? awaited : local;
  }
  touched = AcrossBlock(touched, Plus());
  for (int i = Thread(); i < count; i += Threads()) {
    const Request request = args.requests[i];
    const RowGroups& groups = args.is_awaited[request.shard] != 0 ? out.awaited : out.local;
    const int entry = atomicAdd(args.cursors + request.shard, 1);
    groups.sources.address()[entry] = request.source;
    groups.targets.address()[entry] = request.target;
  }
  if (Thread() != 0) return;
  args.report->rows += count;
  args.report->shards_touched += touched;
}

MOIETY_KERNEL(Combine) {
  const int per_token = args.weights.cols * args.slices;
  const int cols = args.out.cols;
  ForEachChunk(args.out.rows, 1, cols, [&](int token, int, int first) {
    Chunk sum{};
    const auto add = [&](const View& rows, int row, float weight) {
      sum.Add(ReadChunk(first, cols, [&](int col) { return Load(rows.At(row), rows.dtype, col); }), weight);
    };
    for (int i = 0; i < per_token; ++i) {
      const RowRef place = args.places[token * per_token + i];
      if (place.tensor >= 0)
        add(args.results[place.tensor], place.row, As(args.weights.At(token))[i / args.slices]);
    }
    if (args.addend.rows > 0) add(args.addend, token, 1);
    WriteChunk(sum, first, cols, [&](int col, float value) { As(args.out.At(token))[col] = value; });
  });
}

}  // namespace moiety::cuda
