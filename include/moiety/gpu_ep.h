#pragma once

#include <functional>

#include "moiety/ep.h"

/// Buffer's dispatch and combine between the GPUs of one host. The arrays of Tokens, Received and Results are
/// in GPU memory, and peers read each other's rows in place.
///
/// A call queues its work on the buffer's own stream, after the work already on the caller's stream, and
/// returns. All calls but AwaitCounts can be captured in a CUDA graph. So an error that arises while the work
/// runs is thrown by a later call, and an expert id out of range counts as -1. These are refused:
/// Order::kExpanded, a reduction by slot, `expert_ranks`, `scale_stride` and `origins`.

namespace moiety::ep {

/// The counterpart of Peers for work that is queued on a stream: the active ranks, and how long to wait for
/// them.
struct GpuPeers {
  void* stream = nullptr;          ///< The caller's cudaStream_t.
  std::span<std::int32_t> active;  ///< In GPU memory. Empty stands for the buffer's own list.
  std::optional<std::chrono::microseconds> timeout = std::chrono::seconds(100);
  bool requires_all = false;  ///< Losing a rank is a RankError, and leaves the list as it is.
  bool ignores_list = false;  ///< With `requires_all`: every rank takes part.
};

/// An event that makes a cudaStream_t wait for an operation. The operation's arrays must stay valid until
/// some stream has waited for it.
using GpuEvent = std::function<void(void* stream)>;

struct GpuOperation;

/// A rank's endpoint for dispatch and combine in GPU memory.
class GpuBuffer {
 public:
  /// Connects to the other ranks that show up. Allocates four times `max_message_bytes` of GPU memory.
  GpuBuffer(const Group& group, int gpu, std::int64_t max_message_bytes);
  ~GpuBuffer();
  GpuBuffer(const GpuBuffer&) = delete;
  GpuBuffer& operator=(const GpuBuffer&) = delete;

  /// Returns whether all ranks can read each other's memory. If not, no rank can use its buffer.
  bool is_usable() const;
  /// Returns the buffer's own list of active ranks, in host memory. Call Synchronize before touching it.
  std::shared_ptr<std::vector<std::int32_t>> active() const;
  /// Waits for the buffer's work, and for the caller's stream, on which a CUDA graph may be replaying such
  /// work.
  void Synchronize(void* stream);
  /// Buffer::Rejoin. Call Synchronize first. The next call that is not being captured waits for the peers.
  void Rejoin(int peer);

  /// Returns the size of a dispatch's state, in int32 words. The caller keeps the state in GPU memory for as
  /// long as the dispatch is used. Once the tokens are counted, the state starts with tokens_from (for
  /// kByRank) and then expert_rows, laid out as in Dispatch.
  std::int64_t StateWords(const DispatchShape& shape, int tokens) const;

  using Handle = std::shared_ptr<GpuOperation>;

  /// Starts a dispatch. The caller's stream waits until the tokens have been copied. kByRank needs
  /// `per_expert`.
  Handle StartDispatch(const DispatchShape& shape, const Tokens& tokens, std::span<std::int32_t> state,
                       const GpuPeers& peers);
  /// Returns when the state has the counts.
  void AwaitCounts(const Handle& dispatch, const GpuPeers& peers);
  GpuEvent FinishDispatch(const Handle& dispatch, const Received& received, const GpuPeers& peers);

  /// Starts a combine. The caller's stream waits until the rows have been copied. There are at most two
  /// biases.
  Handle StartCombine(const Handle& dispatch, const Results& results, const GpuPeers& peers);
  GpuEvent FinishCombine(const Handle& combine, const GpuPeers& peers);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// RawBuffer's all-to-all in GPU memory. It has no arrays of its own: every call names the rows to send and
/// where to receive. The counts and layouts are in GPU memory too, so the calls can be captured in a CUDA
/// graph. The caller's stream waits for each. A call whose rows overlap or do not fit moves none, and a later
/// call throws.
class GpuRawBuffer {
 public:
  /// Connects to the other ranks that show up. Allocates GPU memory for twice the larger of the two messages.
  GpuRawBuffer(const Group& group, int gpu, const RawShape& shape);
  ~GpuRawBuffer();
  GpuRawBuffer(const GpuRawBuffer&) = delete;
  GpuRawBuffer& operator=(const GpuRawBuffer&) = delete;

  /// Returns whether all ranks can read each other's memory. If not, no rank can use its buffer.
  bool is_usable() const;

  /// `counts` gets the received counts, [L][R].
  void Dispatch(std::span<const std::int64_t> rows_per_expert, std::span<std::int32_t> counts,
                const GpuPeers& peers, const RawRows& rows, const RawLayout& layout = {});
  void Combine(const GpuPeers& peers, const RawRows& rows);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace moiety::ep
