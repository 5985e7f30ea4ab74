#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "moiety/group.h"

/// Dispatch and combine: sending tokens to the ranks that hold their experts, and summing what comes back.
///
/// Every rank makes the same calls in the same order, also when it has no tokens. An object is for one thread
/// at a time. A call that throws InvalidArgumentError leaves it usable. Arrays are dense, in host memory.
///
/// R is the number of ranks. Rank r holds the L = ceil(experts / R) experts from r * L on, as far as they
/// exist.

namespace moiety::ep {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

enum class Element : std::int32_t { kBF16, kF16, kF32, kFp8 };

/// The layout of a rank's received rows. In either layout, a token travels once to each rank that needs it.
enum class Order : std::int32_t {
  /// A row per (local expert, token), in [L][R * max_tokens][hidden]. Each expert's rows come first in its
  /// block, by source rank and then by token. A token that names an expert twice has one row there.
  kByExpert,
  /// A row per token, by source rank and then by token.
  kByRank,
  /// A row per top-k slot that names a local expert, with no gaps but those of `alignment`: by expert, then
  /// by source rank, token and slot.
  kExpanded,
};

/// How a combine adds up a token's results, for kByRank and kExpanded. Each sum is in fp32.
enum class Reduction : std::int32_t {
  /// A rank sends one row for each token, which for kExpanded is the rounded sum of its slots. The owner adds
  /// those by rank, and then the biases.
  kByRank,
  /// The same rows. The owner starts with the biases, and adds each rank's row at the rank's last slot.
  kByLastSlot,
  /// For kExpanded: every row travels. The owner starts with the biases, and adds the rows by slot.
  kBySlot,
};

/// Quantisation to FP8 E4M3 while sending, with a scale for each 128 channels.
enum class Quantize : std::int32_t {
  kNone,
  kFp8,            ///< An fp32 scale.
  kFp8PowerOfTwo,  ///< The scale is rounded up to a power of two.
  kFp8Ue8m0,       ///< Only the exponent byte of the power-of-two scale is kept, four to a word.
};

/// The sizes and types of a dispatch. All ranks must agree on them.
struct DispatchShape {
  Order order = Order::kByExpert;
  Element element = Element::kBF16;
  int hidden = 0;
  int experts = 0;
  int top_k = 0;
  int max_tokens = 0;  ///< Per rank; for kByExpert.
  Quantize quantize = Quantize::kNone;
  /// 4-byte scales that the caller sends with each row, if it has quantised the rows itself.
  int scale_words = 0;
  int weight_cols = 0;  ///< Floats that travel with each token; not for kByExpert. 0 or top_k.
  int alignment = 1;    ///< For kExpanded: each expert's first row is a multiple of this.
  /// R, if only that many of the buffer's first ranks hold experts. The others must not be active.
  int expert_ranks = 0;

  bool operator==(const DispatchShape&) const = default;

  /// Returns the size of a row as it is received, without its scales.
  std::int64_t received_row_bytes() const;
  int received_scale_words() const;
  /// Returns the most bytes that one rank's message can take, in this dispatch or its combine.
  std::int64_t MessageBytes(int ranks) const;
};

/// A rank's tokens. StartDispatch copies them, unless they are borrowed.
struct Tokens {
  int count = 0;
  ConstBytes rows;                           ///< [count][hidden]
  std::span<const std::int64_t> expert_ids;  ///< [count][top_k]; -1 is no expert.
  ConstBytes scales;                         ///< [count][scale_words]
  std::span<const float> weights;            ///< [count][weight_cols]
  /// [count][R], for kByRank: where each token goes. Empty: to the ranks of its experts.
  std::span<const std::uint8_t> to_rank;
  /// [experts], for kByRank: the counts that the receivers are told. Empty: how often each id occurs.
  std::span<const std::int32_t> per_expert;
  /// Promises that `rows` stays as it is until FinishDispatch, so that this rank can read its own from there.
  bool borrow_rows = false;
};

/// The arrays in which a dispatch puts what it receives. What lies past the received rows is left as it was.
struct Received {
  Bytes rows;
  /// kByExpert: [L][words][R * max_tokens], as GEMM kernels want them. Otherwise [rows][words], or
  /// [words][scale_stride] if that is not 0.
  Bytes scales;
  /// For each row, its token's index at the source. kExpanded: for each token, in the order of kByRank.
  std::span<std::int32_t> source_tokens;
  /// Not for kByExpert: [tokens][top_k], local ids, and -1 for the others.
  std::span<std::int64_t> expert_ids;
  /// kByRank: [rows][weight_cols], 0 for experts that are not local. kExpanded: [rows], if there are weights.
  std::span<float> weights;
  std::int64_t scale_stride = 0;
  /// Optional, and not for kByExpert: [tokens][2 + top_k]. For each token, source * max_tokens + token, then
  /// source * top_k + its last local slot, and then for kExpanded each slot's row or -1.
  std::span<std::int32_t> origins;
};

/// The experts' results, and where their sums go.
struct Results {
  Element element = Element::kBF16;
  int hidden = 0;
  /// The results, laid out as the received rows were. If they are in the memory that NextResults gave, they
  /// are not copied.
  ConstBytes rows;
  /// Promises that `rows` stays as it is until FinishCombine, which spares copying this rank's own rows.
  bool borrow_rows = false;
  Bytes out;  ///< [tokens][hidden]. Summed in fp32, by slot or by rank, and rounded once.

  /// kByExpert: [tokens][top_k]. Each id is -1, or one that the token was dispatched to.
  std::span<const std::int64_t> expert_ids;
  /// kByExpert: [tokens][top_k], multiplied in. kByRank: [rows][weight_cols], summed into `out_weights`.
  /// kExpanded: [rows], each put at its slot of `out_weights`; `weight_cols` is then top_k.
  std::span<const float> weights;
  int weight_cols = 0;
  std::span<float> out_weights;
  /// Arrays of [tokens][hidden] to add, for kByExpert last. They must stay valid until FinishCombine.
  std::vector<ConstBytes> biases;
  Reduction reduction = Reduction::kByRank;
};

struct DispatchState;
struct CombineState;

/// A handle to one dispatch, which can serve any number of combines. Dropping an unfinished one discards its
/// rows.
class Dispatch {
 public:
  /// `tokens_from` and `expert_rows` are known after AwaitCounts or FinishDispatch.
  std::span<const std::int32_t> tokens_from() const;  ///< [R]
  std::span<const std::int32_t> expert_rows() const;  ///< [L][R]: each local expert's tokens, by source rank.

 private:
  friend class Buffer;
  std::shared_ptr<DispatchState> state_;
};

/// A handle to one combine, from StartCombine to FinishCombine.
class Combine {
 private:
  friend class Buffer;
  std::shared_ptr<CombineState> state_;
};

/// A rank's endpoint for dispatch and combine in host memory. Between a Start and its Finish, rows travel
/// while the caller computes. Dispatches take turns on two channels, and so do combines: one must be finished
/// before the one after the next starts.
class Buffer {
 public:
  /// The default for `max_message_bytes`, which is reserved as address space. Only the bytes that messages
  /// use cost memory.
  static constexpr std::int64_t kDefaultMessageBytes = std::int64_t{16} << 30;

  /// Connects to the other ranks, which must be in this constructor too, or in UpdateMembers.
  explicit Buffer(Group group, std::int64_t max_message_bytes = kDefaultMessageBytes);
  /// Starts alone, with room for `ranks` ranks that Connect adds.
  Buffer(int rank, int ranks, std::int64_t max_message_bytes = kDefaultMessageBytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  int rank() const;
  int ranks() const;

  /// How this rank reaches a peer.
  enum class Path { kNone, kSharedMemory, kUcx };
  Path PathTo(int peer) const;
  /// Returns the lowest connected rank on the peer's host.
  int HostOf(int peer) const;

  /// Connects afresh with the ranks that show up, replacements included. Earlier handles become invalid. The
  /// ranks meet through `group`, which has the same rank and size, or else as they did before.
  void UpdateMembers(std::optional<Group> group = {});

  /// Connects with one peer, which makes the same call; only the two take part in the group's all_gather. No
  /// other rank notices, and other calls may be made while all_gather waits. The two then rejoin.
  void Connect(int peer, const Group& group);
  /// Drops the connection, if there is one, so that another process can take the peer's place.
  void Disconnect(int peer);
  /// Gets back in step with a peer after either has made calls without the other. If both call Rejoin, then
  /// the next calls in which each has the other active belong together. If only one does, nothing changes.
  /// Rejoin does not wait; that next call does, as for a message.
  void Rejoin(int peer);

  Dispatch StartDispatch(const DispatchShape& shape, const Tokens& tokens, const Peers& peers);
  /// Waits for the counts alone, so that the caller can size its arrays while the rows still travel.
  void AwaitCounts(const Dispatch& dispatch, const Peers& peers);
  void FinishDispatch(const Dispatch& dispatch, const Received& received, const Peers& peers);

  /// A range of the buffer's memory that is lent to the caller.
  struct Memory {
    Bytes bytes;
    std::shared_ptr<const void> owner;  ///< Keeps `bytes` mapped.
  };
  /// For kByExpert: returns memory for the next combine's rows, which peers on this host then read in place.
  /// The memory must not be written once that combine has started.
  Memory NextResults(const Dispatch& dispatch, Element element, int hidden, const Peers& peers);

  Combine StartCombine(const Dispatch& dispatch, const Results& results, const Peers& peers);
  void FinishCombine(const Combine& combine, const Peers& peers);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// The sizes of a RawBuffer. All ranks must agree on them.
struct RawShape {
  int experts = 0;
  int max_rows = 0;               ///< The most rows that one rank sends.
  std::int64_t row_bytes = 0;     ///< The largest size of a row in the dispatch.
  std::int64_t result_bytes = 0;  ///< The largest size of a row in the combine.
};

/// The rows of one call of a RawBuffer. They lie one after the other, whatever their size.
struct RawRows {
  std::int64_t row_bytes = 0;  ///< The same on all ranks. 0 is the size in the RawShape.
  /// The caller's own memory, in place of the buffer's array. Rows to send are copied over that array.
  std::optional<ConstBytes> send;
  std::optional<Bytes> received;
};

/// Where a dispatch's rows lie, and so its combine's results. By default there are no gaps.
struct RawLayout {
  std::span<const std::int64_t> send_starts;  ///< [experts]: the first of each expert's rows.
  /// [L]: the first of each local expert's rows. Or [L][R]: the first of those from each source rank.
  std::span<const std::int64_t> received_starts;
};

/// An all-to-all of opaque rows, over four arrays that keep their addresses. The caller fills and reads them
/// in place, at any time between calls.
class RawBuffer {
 public:
  RawBuffer(const Group& group, const RawShape& shape);
  ~RawBuffer();
  RawBuffer(const RawBuffer&) = delete;
  RawBuffer& operator=(const RawBuffer&) = delete;

  Bytes send_rows() const;         ///< [max_rows][row_bytes], sorted by expert.
  Bytes received_rows() const;     ///< [R * max_rows][row_bytes], by local expert and then by source rank.
  Bytes send_results() const;      ///< [R * max_rows][result_bytes], in the order of the received rows.
  Bytes received_results() const;  ///< [max_rows][result_bytes], in the order of the sent rows.

  /// Sends `send_rows`, given the number of rows for each expert. Returns the received counts, [L][R].
  std::span<const std::int32_t> Dispatch(std::span<const std::int64_t> rows_per_expert, const Peers& peers,
                                         const RawRows& rows = {}, const RawLayout& layout = {});
  /// Sends `send_results` back, reversing the last Dispatch. Results from a lost rank are zero bytes.
  void Combine(const Peers& peers, const RawRows& rows = {});

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// The result of Permute: how many rows each expert has, and where each slot's row went.
struct Permutation {
  std::vector<std::int64_t> rows_per_expert;
  std::vector<std::int64_t> positions;  ///< [tokens][top_k]: each slot's row in expert order, or -1.
};

/// Copies a token's row to `out` once for each of its slots that is not -1, sorted by expert and then by
/// token.
Permutation Permute(ConstBytes rows, std::int64_t row_bytes, std::span<const std::int64_t> expert_ids,
                    int top_k, int experts, Bytes out);

/// out[i] = rows[positions[i]], or zero bytes for -1.
void Unpermute(ConstBytes rows, std::int64_t row_bytes, std::span<const std::int64_t> positions, Bytes out);

/// out[t] = the sum over slots of weights[t][slot] * rows[positions[t][slot]], in fp32.
void UnpermuteAndSum(ConstBytes rows, Element element, int hidden, std::span<const std::int64_t> positions,
                     std::span<const float> weights, int top_k, Bytes out);

}  // namespace moiety::ep
