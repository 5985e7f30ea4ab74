// Buffer's dispatch. A rank writes each token once, with its expert ids and a list of tokens for each rank.

#include "ep/library/dispatch.h"

#include <algorithm>
#include <numeric>

#include "ep/library/checks.h"

namespace moiety::ep {
namespace {

struct Head {
  DispatchShape shape;
  std::int32_t tokens;
};

// A row on the wire is its values, then its scales.
std::int64_t ScalesOffset(const DispatchShape& shape) {
  return RoundUp(shape.received_row_bytes(), kWordBytes);
}
std::int64_t WireBytes(const DispatchShape& shape) {
  return ScalesOffset(shape) + std::int64_t{kWordBytes} * shape.received_scale_words();
}

// A view of a dispatch's message, in an outbox or an inbox.
struct Message {
  Message(Bytes box, const DispatchShape& shape, int ranks, std::int64_t count)
      : tokens(count), row_bytes(WireBytes(shape)) {
    MessageCursor cursor(box);
    head = cursor.Take<Head>(1);
    expert_ids = cursor.Take<std::int32_t>(tokens * shape.top_k);
    weights = cursor.Take<float>(tokens * shape.weight_cols);
    to_rank = cursor.Take<std::uint8_t>(tokens * ranks);
    per_expert = cursor.Take<std::int32_t>(shape.order == Order::kByRank ? RoundUp(shape.experts, ranks) : 0);
    rows = cursor.Take<std::byte>(tokens * row_bytes);
  }

  std::span<std::uint8_t> WantedBy(int rank) const { return to_rank.subspan(rank * tokens, tokens); }
  std::span<std::int32_t> CountsFor(int rank, int ranks) const {
    return per_expert.subspan(per_expert.size() / ranks * rank, per_expert.size() / ranks);
  }
  Bytes Row(std::int64_t token) const { return rows.subspan(token * row_bytes, row_bytes); }

  std::int64_t tokens;
  std::int64_t row_bytes;
  std::span<Head> head;
  std::span<std::int32_t> expert_ids;
  std::span<float> weights;
  std::span<std::uint8_t> to_rank;
  std::span<std::int32_t> per_expert;
  Bytes rows;
};

void QuantizeRow(const DispatchShape& shape, const std::byte* source, Bytes row) {
  thread_local std::vector<float> scales;
  scales.resize(CeilDiv(shape.hidden, kScaledCols));
  Kernels().quantize_fp8(source, TypeOf(shape.element), shape.hidden, shape.quantize != Quantize::kFp8,
                         reinterpret_cast<std::uint8_t*>(row.data()), scales.data());
  const Bytes words = row.subspan(ScalesOffset(shape));
  if (shape.quantize != Quantize::kFp8Ue8m0) return CopyBytes(scales.data(), std::ssize(words), words.data());
  scales.resize(words.size());
  std::ranges::transform(scales, words.begin(), [](float scale) {
    return static_cast<std::byte>(std::bit_cast<std::uint32_t>(scale) >> 23);
  });
}

// A reader of dispatch messages, one source rank after another. It counts the tokens for this rank and, given
// `out`, copies them there.
class Unpacker {
 public:
  Unpacker(DispatchState& state, const Received* out)
      : state_(state),
        shape_(state.shape),
        out_(out),
        filled_(state.local_experts()),
        local_ids_(shape_.top_k) {
    state.tokens_from.assign(state.ranks, 0);
    state.expert_rows.assign(std::int64_t{state.local_experts()} * state.ranks, 0);
  }

  void Add(int source, const Message& message) {
    borrowed_ = source == state_.rank ? state_.borrowed : ConstBytes();
    const std::span wanted = message.WantedBy(state_.rank);
    for (int token = 0; token < message.tokens; ++token) {
      if (wanted[token] == 0) continue;
      ++state_.tokens_from[source];
      for (int slot = 0; slot < shape_.top_k; ++slot) {
        const std::int64_t id = Snapshot(message.expert_ids[std::int64_t{token} * shape_.top_k + slot]);
        const std::int64_t local = id - std::int64_t{state_.rank} * state_.local_experts();
        local_ids_[slot] = local >= 0 && local < state_.local_experts() ? local : -1;
      }
      if (shape_.order == Order::kByExpert) {
        AddForExperts(source, message, token);
      } else if (out_ != nullptr) {
        WriteForRank(message, token);
      }
    }
    const std::span counts = message.CountsFor(state_.rank, state_.ranks);
    for (std::int64_t expert = 0; expert < std::ssize(counts); ++expert) {
      state_.expert_rows[expert * state_.ranks + source] = counts[expert];
    }
  }

 private:
  // Copies a token to row `row` of the output. Its scales go to first_word, first_word + word_stride, and so
  // on.
  void Write(const Message& message, int token, std::int64_t row, std::int64_t first_word,
             std::int64_t word_stride) {
    const ConstBytes source = borrowed_.empty() ? message.Row(token) : borrowed_.subspan(token * row_bytes_);
    CopyBytes(source.data(), row_bytes_, &out_->rows[row * row_bytes_]);
    for (int word = 0; word < words_; ++word) {
      std::memcpy(&out_->scales[(first_word + word * word_stride) * kWordBytes],
                  &source[scales_offset_ + word * kWordBytes], kWordBytes);
    }
    out_->source_tokens[row] = token;
  }

  // No expert's block overflows: a source has at most max_tokens tokens, and each comes once.
  void AddForExperts(int source, const Message& message, int token) {
    const std::int64_t block = state_.rows_per_expert();
    for (auto slot = local_ids_.begin(); slot != local_ids_.end(); ++slot) {
      const std::int64_t expert = *slot;
      if (expert < 0 || std::find(local_ids_.begin(), slot, expert) != slot) continue;
      ++state_.expert_rows[expert * state_.ranks + source];
      const std::int64_t index = filled_[expert]++;
      if (out_ != nullptr)
        Write(message, token, expert * block + index, expert * block * words_ + index, block);
    }
  }

  void WriteForRank(const Message& message, int token) {
    const std::int64_t row = rows_++;
    RequireRoom("source_tokens", out_->source_tokens.size(), rows_);
    Write(message, token, row, row * words_, 1);
    std::ranges::copy(local_ids_, out_->expert_ids.begin() + row * shape_.top_k);
    for (int slot = 0; slot < shape_.weight_cols; ++slot) {
      const float weight = message.weights[std::int64_t{token} * shape_.top_k + slot];
      out_->weights[row * shape_.top_k + slot] = local_ids_[slot] < 0 ? 0 : weight;
    }
  }

  DispatchState& state_;
  const DispatchShape& shape_;
  const Received* out_;
  const std::int64_t row_bytes_ = shape_.received_row_bytes();
  const std::int64_t scales_offset_ = ScalesOffset(shape_);
  const int words_ = shape_.received_scale_words();
  std::vector<std::int64_t> filled_;
  std::vector<std::int64_t> local_ids_;
  ConstBytes borrowed_;  // If not empty, read in place of the current message's rows.
  std::int64_t rows_ = 0;
};

}  // namespace

std::int64_t DispatchShape::received_row_bytes() const {
  return quantize == Quantize::kNone ? hidden * SizeOf(TypeOf(element)) : hidden;
}

int DispatchShape::received_scale_words() const {
  if (quantize == Quantize::kNone) return scale_words;
  return CeilDiv(hidden, kScaledCols * (quantize == Quantize::kFp8Ue8m0 ? kWordBytes : 1));
}

std::int64_t DispatchShape::MessageBytes(int ranks) const {
  CheckShape(*this);
  RequireRange("the number of ranks", ranks, 1, kMaxRanks);
  const int local = CeilDiv(experts, ranks);
  // Allows for every block of results in place, and a packed copy of them for other hosts. Computed in
  // double, so that a huge size cannot wrap around.
  const double rows = 1.0 * ranks * max_tokens * (order == Order::kByExpert ? 2 * local : 1);
  const double row_bytes = std::max<std::int64_t>(WireBytes(*this), 2 * hidden) + 8 * top_k + ranks;
  return static_cast<std::int64_t>(std::min(rows * row_bytes + 128.0 * ranks * (local + 2) + 4096, 0x1p62));
}

void PrepareDispatch(const Tokens& tokens, DispatchState& state) {
  const DispatchShape& shape = state.shape;
  CheckTokens(shape, tokens, state.ranks);
  const std::int64_t count = state.tokens = tokens.count;
  RequireExpertIds(tokens.expert_ids, shape.top_k, shape.experts);
  state.expert_ids.assign(tokens.expert_ids.begin(), tokens.expert_ids.end());
  if (tokens.borrow_rows && shape.quantize == Quantize::kNone && shape.scale_words == 0)
    state.borrowed = tokens.rows;

  state.to_rank.assign(count * state.ranks, 0);
  if (tokens.to_rank.empty()) {
    for (std::int64_t i = 0; i < count * shape.top_k; ++i) {
      if (state.expert_ids[i] >= 0)
        state.to_rank[state.expert_ids[i] / state.local_experts() * count + i / shape.top_k] = 1;
    }
    return;
  }
  for (std::int64_t i = 0; i < count * state.ranks; ++i) {
    state.to_rank[i % state.ranks * count + i / state.ranks] = tokens.to_rank[i] != 0 ? 1 : 0;
  }
}

void SendDispatch(const Tokens& tokens, const std::shared_ptr<DispatchState>& state, Channel& channel,
                  const Peers& peers) {
  const DispatchShape& shape = state->shape;
  const Message message(channel.Outbox(), shape, state->ranks, tokens.count);
  channel.Acquire("dispatch", peers);
  message.head[0] = {shape, tokens.count};
  std::ranges::copy(state->expert_ids, message.expert_ids.begin());
  std::ranges::copy(tokens.weights, message.weights.begin());
  std::ranges::copy(state->to_rank, message.to_rank.begin());
  std::ranges::fill(message.per_expert, 0);
  std::ranges::copy(tokens.per_expert, message.per_expert.begin());
  if (shape.order == Order::kByRank && tokens.per_expert.empty()) {
    for (const std::int32_t expert : state->expert_ids) {
      if (expert >= 0) ++message.per_expert[expert];
    }
  }

  const std::int64_t source_bytes = shape.hidden * SizeOf(TypeOf(shape.element));
  const std::int64_t scale_bytes = std::int64_t{shape.scale_words} * kWordBytes;
  for (std::int64_t token = 0; token < tokens.count; ++token) {
    bool needed = state->borrowed.empty();
    bool distant = false;
    for (int peer = 0; peer < state->ranks; ++peer) {
      if (peer == state->rank || state->to_rank[peer * std::int64_t{tokens.count} + token] == 0) continue;
      needed = true;
      distant |= channel.transport().IsDistant(peer);
    }
    const Bytes row = message.Row(token);
    if (shape.quantize != Quantize::kNone) {
      QuantizeRow(shape, &tokens.rows[token * source_bytes], row);
    } else if (needed) {
      Channel::Write(&tokens.rows[token * source_bytes], source_bytes, row.data(), distant);
      CopyBytes(tokens.scales.data() + token * scale_bytes, scale_bytes, row.last(scale_bytes).data());
    }
  }

  channel.Publish(state, peers, [&](int peer, GatherList& gather_list) {
    const std::span wanted = message.WantedBy(peer);
    gather_list.Add(message.head);
    gather_list.Add(message.expert_ids);
    gather_list.Add(wanted);
    gather_list.Add(message.CountsFor(peer, state->ranks));
    gather_list.EndHead();
    gather_list.Add(message.weights);
    for (int token = 0; token < tokens.count; ++token) {
      if (wanted[token] != 0) gather_list.Add(message.Row(token));
    }
  });
}

void ReceiveDispatch(DispatchState& state, const Received* received, Channel& channel, const Peers& peers) {
  if (received != nullptr) CheckReceived(state.shape, state.ranks, *received);
  channel.Read(received != nullptr ? Arrival::kWhole : Arrival::kHead, peers, [&] {
    Unpacker unpacker(state, received);
    for (int source = 0; source < state.ranks; ++source) {
      if (peers.active[source] == 0) continue;
      const Head head = Snapshot(MessageCursor(channel.Inbox(source)).Take<Head>(1)[0]);
      const int most = state.shape.order == Order::kByExpert ? state.shape.max_tokens : kMaxRows;
      if (head.shape != state.shape || head.tokens < 0 || head.tokens > most) {
        Fail<MismatchedCallError>("the ranks disagree: rank {} dispatches rows of {}; rank {} rows of {}",
                                  state.rank, Describe(state.shape), source, Describe(head.shape));
      }
      unpacker.Add(source, Message(channel.Inbox(source), state.shape, state.ranks, head.tokens));
    }
  });
  state.finished = received != nullptr;
}

}  // namespace moiety::ep
