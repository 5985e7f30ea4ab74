// Buffer's combine. A message is a head, a table that says where each owner's blocks of rows lie, and the
// rows.

#include "ep/library/combine.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "ep/library/checks.h"

namespace moiety::ep {
namespace {

constexpr std::int64_t kPageBytes = 4096;

// The place of one block of results in a message.
struct Block {
  std::int64_t offset;          // The rows' offset in the message.
  std::int64_t weights_offset;  // Not for kByExpert.
  std::int64_t rows;
};

// A view of the start of a combine's message: its head, and each owner's blocks.
struct Table {
  Table(MessageCursor& cursor, int ranks, int blocks_per_owner)
      : head(cursor.Take<CombineHead>(1)),
        blocks(cursor.Take<Block>(std::int64_t{ranks} * blocks_per_owner)),
        per_owner(blocks_per_owner) {}

  std::span<Block> Of(int owner) const { return blocks.subspan(owner * per_owner, per_owner); }

  std::span<CombineHead> head;
  std::span<Block> blocks;
  std::int64_t per_owner;
};

bool ByExpert(const DispatchState& dispatch) { return dispatch.shape.order == Order::kByExpert; }

// Returns the least number of rows that the caller's results must have.
std::int64_t ResultRows(const DispatchState& dispatch) {
  if (ByExpert(dispatch)) return dispatch.local_experts() * dispatch.rows_per_expert();
  if (!dispatch.slot_rows.empty()) return std::ranges::max(dispatch.slot_rows) + 1;
  return std::reduce(dispatch.tokens_from.begin(), dispatch.tokens_from.end(), std::int64_t{0});
}

void PlanByExpert(const DispatchState& dispatch, const Results& results, CombineState& state) {
  const std::int64_t top_k = dispatch.shape.top_k;
  std::vector<std::int32_t> indices(top_k);
  for (int token = 0; token < dispatch.tokens; ++token) {
    const std::span sent = std::span(dispatch.expert_ids).subspan(token * top_k, top_k);
    const auto first_slot = [&](std::int64_t expert) {
      return std::ranges::find(sent, expert) - sent.begin();
    };
    // An expert's id is its place in [ranks][blocks].
    for (int slot = 0; slot < top_k; ++slot) {
      if (sent[slot] >= 0 && first_slot(sent[slot]) == slot)
        indices[slot] = state.expected_rows[sent[slot]]++;
    }
    for (std::int64_t i = token * top_k; i < (token + 1) * top_k; ++i) {
      const std::int64_t expert = results.expert_ids[i];
      if (expert == -1) continue;
      if (first_slot(expert) == top_k)
        Fail<InvalidArgumentError>("token {} was not dispatched to expert {}", token, expert);
      state.terms.push_back({static_cast<int>(expert / state.blocks), static_cast<int>(expert % state.blocks),
                             indices[first_slot(expert)], results.weights[i]});
    }
    state.term_ends.push_back(std::ssize(state.terms));
  }
}

void PlanByRank(const DispatchState& dispatch, CombineState& state) {
  for (std::int64_t token = 0; token < dispatch.tokens; ++token) {
    for (int rank = 0; rank < dispatch.ranks; ++rank) {
      if (dispatch.to_rank[rank * std::int64_t{dispatch.tokens} + token] == 0) continue;
      state.terms.push_back({rank, 0, state.expected_rows[rank]++, 1});
    }
    state.term_ends.push_back(std::ssize(state.terms));
  }
}

void PlanBySlot(const DispatchState& dispatch, CombineState& state) {
  if (!dispatch.follows_experts)
    Fail<InvalidArgumentError>("a sum in order of slots needs a dispatch that went by expert ids alone");
  std::vector<int> ranks(dispatch.shape.top_k);
  for (std::int64_t token = 0; token < dispatch.tokens; ++token) {
    std::ranges::transform(std::span(dispatch.expert_ids).subspan(token * Count(ranks), ranks.size()),
                           ranks.begin(),
                           [&](int id) { return id < 0 ? -1 : id / dispatch.local_experts(); });
    for (auto rank = ranks.begin(); rank != ranks.end(); ++rank) {
      const bool has_row = state.head.reduction == Reduction::kBySlot ||
                           std::find(rank + 1, ranks.end(), *rank) == ranks.end();
      if (*rank >= 0 && has_row) state.terms.push_back({*rank, 0, state.expected_rows[*rank]++, 1});
    }
    state.term_ends.push_back(std::ssize(state.terms));
  }
}

// A writer of the rows that answer a dispatch of kExpanded, whose results lie by expert and not by token.
class Reducer {
 public:
  Reducer(const DispatchState& dispatch, const Results& results)
      : dispatch_(dispatch), results_(results), rest_(dispatch.slot_rows) {}

  // Returns the number of rows for each owner.
  std::vector<std::int32_t> Counts() const {
    if (results_.reduction != Reduction::kBySlot) return dispatch_.tokens_from;
    std::vector<std::int32_t> counts;
    counts.reserve(dispatch_.ranks);
    std::span<const std::int32_t> rest = dispatch_.slot_rows;
    for (int owner = 0; owner < dispatch_.ranks; ++owner) {
      counts.push_back(
          static_cast<int>(std::ranges::count_if(Take(owner, rest), [](int row) { return row >= 0; })));
    }
    return counts;
  }

  // Writes an owner's rows and weights, or skips them if there is no room. Owners must come in order.
  void Write(int owner, Bytes rows, std::span<float> weights) {
    const std::span<const std::int32_t> slot_rows = Take(owner, rest_);
    const std::int64_t row_bytes = ResultRowBytes(results_.element, results_.hidden);
    const int top_k = dispatch_.shape.top_k;
    std::ranges::fill(weights, 0);
    for (std::int64_t i = 0, written = 0; i < std::ssize(slot_rows) && !rows.empty(); ++i) {
      const std::int64_t row = slot_rows[i];
      if (row >= 0) sum_.Add(&results_.rows[row * row_bytes], 1);
      if (row >= 0 && !weights.empty()) weights[written * top_k + i % top_k] = results_.weights[row];
      if (results_.reduction == Reduction::kBySlot ? row >= 0 : (i + 1) % top_k == 0)
        sum_.Write(results_.element, results_.hidden, &rows[written++ * row_bytes]);
    }
  }

 private:
  // Cuts the slots of an owner's tokens off the front of `rest`.
  std::span<const std::int32_t> Take(int owner, std::span<const std::int32_t>& rest) const {
    const std::int64_t slots = std::int64_t{dispatch_.tokens_from[owner]} * dispatch_.shape.top_k;
    return std::exchange(rest, rest.subspan(slots)).first(slots);
  }

  const DispatchState& dispatch_;
  const Results& results_;
  std::span<const std::int32_t> rest_;
  RowSum sum_;
};

std::string Describe(const CombineHead& head) {
  constexpr const char* kOrders[] = {"by rank", "by last slot", "by slot"};
  return fmt::format("rows of {} {} with {} weights, {}, for dispatch {}", head.hidden,
                     Name(TypeOf(head.element)), head.weight_cols,
                     kOrders[static_cast<unsigned>(head.reduction) % 3], head.dispatch);
}

// The addresses at which one block's rows and weights are read.
struct Source {
  const std::byte* rows = nullptr;
  const std::byte* weights = nullptr;
};

// Fills `sources` with the peer's blocks for this rank. Returns false if they do not match the rows that this
// rank sent it, as after a one-sided timeout.
bool FindBlocks(const CombineState& state, const Channel& channel, int peer, std::span<Source> sources) {
  const int rank = channel.transport().rank();
  const std::span expected = std::span(state.expected_rows).subspan(peer * sources.size(), sources.size());
  const std::optional dispatch = state.dispatches[peer];
  if (!dispatch) return std::ranges::count(expected, 0) == state.blocks;
  const Bytes message = channel.Inbox(peer);
  MessageCursor cursor(message);
  const Table table(cursor, Count(state.dispatches), state.blocks);
  CombineHead own = state.head;
  own.dispatch = *dispatch;
  if (const CombineHead head = Snapshot(table.head[0]); head != own) {
    Fail<MismatchedCallError>("the ranks disagree: rank {} combines {}; rank {} {}", rank, Describe(own),
                              peer, Describe(head));
  }
  const auto inside = [&](std::int64_t offset, std::int64_t bytes) {
    return offset >= 0 && offset <= std::ssize(message) - bytes;
  };
  for (int b = 0; b < state.blocks; ++b) {
    const Block block = Snapshot(table.Of(rank)[b]);
    if (block.rows != expected[b]) return false;
    const bool borrowed = peer == rank && !state.borrowed.empty();
    if (!borrowed &&
        !inside(block.offset, block.rows * ResultRowBytes(state.head.element, state.head.hidden)))
      return false;
    if (!inside(block.weights_offset, block.rows * state.head.weight_cols * sizeof(float))) return false;
    sources[b] = {borrowed ? state.borrowed[b] : message.data() + block.offset,
                  message.data() + block.weights_offset};
  }
  return true;
}

}  // namespace

Bytes ResultsInPlace(const DispatchState& dispatch, Element element, int hidden, const Channel& channel) {
  if (!ByExpert(dispatch))
    Fail<InvalidArgumentError>("only a dispatch by expert has room for results in place");
  MessageCursor cursor(channel.Outbox());
  const Table table(cursor, dispatch.ranks, dispatch.local_experts());
  return cursor.Take<std::byte>(ResultRows(dispatch) * ResultRowBytes(element, hidden));
}

void PrepareCombine(const DispatchState& dispatch, const Results& results, CombineState& state) {
  CheckResults(dispatch.shape, dispatch.tokens, ResultRows(dispatch), results);
  state.head = {dispatch.number, results.element, results.hidden,
                ByExpert(dispatch) ? 0 : results.weight_cols, results.reduction};
  state.dispatches = dispatch.numbers;
  state.blocks = ByExpert(dispatch) ? dispatch.local_experts() : 1;
  state.expected_rows.assign(std::int64_t{dispatch.ranks} * state.blocks, 0);
  state.out = results.out;
  state.out_weights = results.out_weights;
  state.biases = results.biases;
  if (ByExpert(dispatch)) return PlanByExpert(dispatch, results, state);
  (results.reduction == Reduction::kByRank ? PlanByRank : PlanBySlot)(dispatch, state);
}

void SendCombine(const DispatchState& dispatch, const Results& results,
                 const std::shared_ptr<CombineState>& state, Channel& channel, const Peers& peers) {
  const Bytes outbox = channel.Outbox();
  const std::int64_t row_bytes = ResultRowBytes(results.element, results.hidden);
  const std::int64_t weight_bytes = state->head.weight_cols * std::int64_t{sizeof(float)};
  MessageCursor cursor(outbox);
  const Table table(cursor, dispatch.ranks, state->blocks);
  const bool in_place = results.rows.data() == MessageCursor(cursor).Take<std::byte>(0).data();
  if (in_place) cursor.Take<std::byte>(std::ssize(results.rows));
  channel.Acquire("combine", peers);
  table.head[0] = state->head;

  // The caller's rows are in order of block and then of owner.
  std::vector<std::int64_t> next_row(state->blocks);
  for (int b = 0; b < state->blocks; ++b) next_row[b] = b * dispatch.rows_per_expert();
  Reducer reducer(dispatch, results);
  const std::vector<std::int32_t> counts = ByExpert(dispatch) ? dispatch.expert_rows : reducer.Counts();
  const auto pack = [&](const void* source, std::int64_t bytes, int owner) {
    const Bytes copy = cursor.Take<std::byte>(bytes);
    Channel::Write(source, bytes, copy.data(), channel.transport().IsDistant(owner));
    return copy.data() - outbox.data();
  };
  // If there is room, the rows for another host start at the same place every time. Otherwise they would
  // wander, and touch twice as much of its image of this outbox.
  const Bytes room = outbox.subspan(cursor.Take<std::byte>(0).data() - outbox.data());
  const std::int64_t section = std::ssize(room) / (dispatch.ranks + 1) / kPageBytes * kPageBytes;
  const std::int64_t all_rows = std::reduce(counts.begin(), counts.end(), std::int64_t{0});
  const bool has_sections = all_rows * (row_bytes + weight_bytes) + kPageBytes * Count(counts) <= section;
  for (int owner = 0; owner < dispatch.ranks; ++owner) {
    if (has_sections && !channel.transport().ReadsInPlace(owner))
      cursor = MessageCursor(room.subspan((owner + 1) * section));
    for (int b = 0; b < state->blocks; ++b) {
      Block block{.rows = counts[std::int64_t{b} * dispatch.ranks + owner]};
      if (dispatch.shape.order == Order::kExpanded) {
        const Bytes rows = cursor.Take<std::byte>(peers.active[owner] != 0 ? block.rows * row_bytes : 0);
        const std::span weights = cursor.Take<float>(block.rows * results.weight_cols);
        reducer.Write(owner, rows, weights);
        table.Of(owner)[b] = {rows.data() - outbox.data(), std::as_bytes(weights).data() - outbox.data(),
                              block.rows};
        continue;
      }
      const std::byte* rows = results.rows.data() + next_row[b] * row_bytes;
      if (in_place && channel.transport().ReadsInPlace(owner)) {
        block.offset = rows - outbox.data();
      } else if (owner == dispatch.rank && results.borrow_rows) {
        state->borrowed.push_back(rows);
      } else if (peers.active[owner] != 0) {
        // Rows that are in place but go to another host are packed too, to take less of its memory.
        block.offset = pack(rows, block.rows * row_bytes, owner);
      }
      if (weight_bytes > 0) {
        block.weights_offset = pack(results.weights.data() + next_row[b] * results.weight_cols,
                                    block.rows * weight_bytes, owner);
      }
      table.Of(owner)[b] = block;
      next_row[b] += block.rows;
    }
  }

  channel.Publish(state, peers, [&](int owner, GatherList& gather_list) {
    gather_list.Add(table.head);
    gather_list.Add(table.Of(owner));
    for (const Block& block : table.Of(owner)) {
      gather_list.Add(outbox.subspan(block.offset, block.rows * row_bytes));
      gather_list.Add(outbox.subspan(block.weights_offset, block.rows * weight_bytes));
    }
  });
}

void ReceiveCombine(const CombineState& state, Channel& channel, const Peers& peers) {
  const CombineHead& head = state.head;
  const std::int64_t row_bytes = ResultRowBytes(head.element, head.hidden);
  std::vector<Source> sources(state.expected_rows.size());
  RowSum rows;
  RowSum weights;
  const auto add_biases = [&](std::int64_t token) {
    for (const ConstBytes bias : state.biases) rows.Add(&bias[token * row_bytes], 1);
  };
  channel.Read(Arrival::kWhole, peers, [&] {
    for (int peer = 0; peer < Count(state.dispatches); ++peer) {
      const std::span own = std::span(sources).subspan(std::int64_t{peer} * state.blocks, state.blocks);
      if (peers.active[peer] != 0 && !FindBlocks(state, channel, peer, own)) peers.active[peer] = 0;
    }
    for (std::int64_t token = 0, i = 0; token < std::ssize(state.term_ends); ++token) {
      if (head.reduction != Reduction::kByRank) add_biases(token);
      for (; i < state.term_ends[token]; ++i) {
        const CombineState::Term& term = state.terms[i];
        if (peers.active[term.rank] == 0) continue;
        const Source& source = sources[std::int64_t{term.rank} * state.blocks + term.block];
        rows.Add(source.rows + term.index * row_bytes, term.weight);
        if (head.weight_cols > 0)
          weights.Add(source.weights + term.index * sizeof(float) * head.weight_cols, 1);
      }
      if (head.reduction == Reduction::kByRank) add_biases(token);
      rows.Write(head.element, head.hidden, &state.out[token * row_bytes]);
      if (head.weight_cols > 0)
        weights.Write(Element::kF32, head.weight_cols, &state.out_weights[token * head.weight_cols]);
    }
  });
}

}  // namespace moiety::ep
