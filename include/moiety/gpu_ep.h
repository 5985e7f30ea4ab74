#pragma once

#include <functional>

#include "moiety/ep.h"

/// Buffer's dispatch and combine between the GPUs of one host. The arrays of Tokens, Received and Results are
/// in GPU memory, and peers read each other's rows in place.
///
/// A call queues its work on the buffer's own stream, after what the caller's stream has so far, and returns.
/// All calls but AwaitCounts can be captured in a CUDA graph. So what goes wrong while the work runs is
/// thrown by a later call, and an expert id out of range counts as -1.

namespace moiety::ep {

/// Peers, for work that runs later.
struct GpuPeers {
  void* stream = nullptr;          ///< The caller's cudaStream_t.
  std::span<std::int32_t> active;  ///< In GPU memory. Empty stands for the buffer's own list.
  std::optional<std::chrono::microseconds> timeout = std::chrono::seconds(100);
  bool requires_all = false;  ///< Losing a rank is a RankError, and leaves the list as it is.
  bool ignores_list = false;  ///< With `requires_all`: every rank takes part.
};

/// Makes a cudaStream_t wait for an operation. Its arrays must last until one has.
using GpuEvent = std::function<void(void* stream)>;

struct GpuOperation;

class GpuBuffer {
 public:
  /// Meets those of the other ranks that come. It takes four times `max_message_bytes` of the GPU.
  GpuBuffer(const Group& group, int gpu, std::int64_t max_message_bytes);
  ~GpuBuffer();
  GpuBuffer(const GpuBuffer&) = delete;
  GpuBuffer& operator=(const GpuBuffer&) = delete;

  /// Whether all ranks can read each other's memory. If not, no rank can use its buffer.
  bool is_usable() const;
  /// The buffer's own list of active ranks, in host memory. Synchronize before touching it.
  std::shared_ptr<std::vector<std::int32_t>> active() const;
  /// Waits for the buffer's work, and for the caller's stream, on which a graph may be replaying some.
  void Synchronize(void* stream);

  /// A dispatch keeps its state in GPU memory of the caller's, for as long as it is used. Once it is counted,
  /// that starts with tokens_from (for kByRank) and then expert_rows, as Dispatch has them.
  std::int64_t StateWords(const DispatchShape& shape, int tokens) const;

  using Handle = std::shared_ptr<GpuOperation>;

  /// The caller's stream waits until the tokens have been copied. kByRank needs `per_expert`.
  Handle StartDispatch(const DispatchShape& shape, const Tokens& tokens, std::span<std::int32_t> state,
                       const GpuPeers& peers);
  /// Returns when the state has the counts.
  void AwaitCounts(const Handle& dispatch, const GpuPeers& peers);
  GpuEvent FinishDispatch(const Handle& dispatch, const Received& received, const GpuPeers& peers);

  /// The caller's stream waits until the rows have been copied. There are at most two biases.
  Handle StartCombine(const Handle& dispatch, const Results& results, const GpuPeers& peers);
  GpuEvent FinishCombine(const Handle& combine, const GpuPeers& peers);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace moiety::ep
