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
  std::uint64_t number;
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
    per_expert =
        cursor.Take<std::int32_t>(shape.order == Order::kByExpert ? 0 : RoundUp(shape.experts, ranks));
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

// A peer's message, and its rank.
struct SourceMessage {
  int source;
  Message message;
};

// A reader of dispatch messages. It counts the tokens for this rank and, given `out`, copies them there.
class Unpacker {
 public:
  Unpacker(DispatchState& state, const Received* out)
      : state_(state),
        shape_(state.shape),
        out_(out),
        filled_(state.local_experts()),
        local_ids_(shape_.top_k) {}

  void Read(std::span<const SourceMessage> messages) {
    state_.tokens_from.assign(state_.ranks, 0);
    state_.expert_rows.assign(std::int64_t{state_.local_experts()} * state_.ranks, 0);
    state_.slot_rows.clear();
    for (const SourceMessage& each : messages) {
      const std::span counts = each.message.CountsFor(state_.rank, state_.ranks);
      for (std::int64_t expert = 0; expert < std::ssize(counts); ++expert)
        state_.expert_rows[expert * state_.ranks + each.source] = std::max(Snapshot(counts[expert]), 0);
    }
    if (shape_.order == Order::kExpanded) StartExperts();
    for (const SourceMessage& each : messages) Add(each.source, each.message);
  }

 private:
  // Sets `filled_` to the first row of each expert.
  void StartExperts() {
    std::int64_t row = 0;
    for (std::int64_t expert = 0; expert < state_.local_experts(); ++expert) {
      filled_[expert] = RoundUp<std::int64_t>(row, shape_.alignment);
      const auto counts = state_.expert_rows.begin() + expert * state_.ranks;
      row = std::accumulate(counts, counts + state_.ranks, filled_[expert]);
    }
  }

  void Add(int source, const Message& message) {
    borrowed_ = source == state_.rank ? state_.borrowed : ConstBytes();
    const std::span wanted = message.WantedBy(state_.rank);
    for (int token = 0; token < message.tokens; ++token) {
      if (wanted[token] == 0) continue;
      ++state_.tokens_from[source];
      if (out_ == nullptr && shape_.order != Order::kByExpert) continue;
      for (int slot = 0; slot < shape_.top_k; ++slot) {
        const std::int64_t id = Snapshot(message.expert_ids[std::int64_t{token} * shape_.top_k + slot]);
        const std::int64_t local = id - std::int64_t{state_.rank} * state_.local_experts();
        local_ids_[slot] = local >= 0 && local < state_.local_experts() ? local : -1;
      }
      if (shape_.order == Order::kByExpert) {
        AddForExperts(source, message, token);
      } else {
        WriteToken(source, message, token);
      }
    }
  }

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
  }

  void Write(const Message& message, int token, std::int64_t row) {
    const std::int64_t stride = out_->scale_stride;
    Write(message, token, row, stride == 0 ? row * words_ : row, stride == 0 ? 1 : stride);
  }

  // No expert's block overflows: a source has at most max_tokens tokens, and each comes once.
  void AddForExperts(int source, const Message& message, int token) {
    const std::int64_t block = state_.rows_per_expert();
    for (auto slot = local_ids_.begin(); slot != local_ids_.end(); ++slot) {
      const std::int64_t expert = *slot;
      if (expert < 0 || std::find(local_ids_.begin(), slot, expert) != slot) continue;
      ++state_.expert_rows[expert * state_.ranks + source];
      const std::int64_t index = filled_[expert]++;
      if (out_ == nullptr) continue;
      Write(message, token, expert * block + index, expert * block * words_ + index, block);
      out_->source_tokens[expert * block + index] = token;
    }
  }

  void WriteToken(int source, const Message& message, int token) {
    const std::int64_t index = tokens_++;
    RequireRoom("source_tokens", out_->source_tokens.size(), tokens_);
    out_->source_tokens[index] = token;
    std::ranges::copy(local_ids_, out_->expert_ids.begin() + index * shape_.top_k);
    const std::span weights =
        message.weights.subspan(std::int64_t{token} * shape_.weight_cols, shape_.weight_cols);
    if (shape_.order == Order::kExpanded) {
      Expand(message, token, weights);
    } else {
      Write(message, token, index);
      for (int slot = 0; slot < shape_.weight_cols; ++slot)
        out_->weights[index * shape_.top_k + slot] = local_ids_[slot] < 0 ? 0 : weights[slot];
    }
    if (out_->origins.empty()) return;
    const std::span origin = out_->origins.subspan(index * (2 + shape_.top_k), 2 + shape_.top_k);
    origin[0] = source * shape_.max_tokens + token;
    for (int slot = 0; slot < shape_.top_k; ++slot) {
      if (local_ids_[slot] >= 0) origin[1] = source * shape_.top_k + slot;
      origin[2 + slot] = state_.slot_rows.empty() ? -1 : state_.slot_rows[index * shape_.top_k + slot];
    }
  }

  void Expand(const Message& message, int token, std::span<const float> weights) {
    for (int slot = 0; slot < shape_.top_k; ++slot) {
      const std::int64_t row = local_ids_[slot] < 0 ? -1 : filled_[local_ids_[slot]]++;
      if (row >= room_) {
        Fail<InvalidArgumentError>(
            "there is room for only {} received rows; a token has a row for each time that it names an "
            "expert",
            room_);
      }
      state_.slot_rows.push_back(static_cast<std::int32_t>(row));
      if (row < 0) continue;
      Write(message, token, row);
      if (!weights.empty()) out_->weights[row] = weights[slot];
    }
  }

  DispatchState& state_;
  const DispatchShape& shape_;
  const Received* out_;
  const std::int64_t row_bytes_ = shape_.received_row_bytes();
  const std::int64_t scales_offset_ = ScalesOffset(shape_);
  const int words_ = shape_.received_scale_words();
  const std::int64_t room_ =
      out_ == nullptr ? 0 : std::min<std::int64_t>(ReceivedRows(shape_, *out_), INT32_MAX);
  std::vector<std::int64_t> filled_;
  std::vector<std::int64_t> local_ids_;
  ConstBytes borrowed_;  // If not empty, read in place of the current message's rows.
  std::int64_t tokens_ = 0;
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
  const double rows = 1.0 * ranks * max_tokens *
                      (order == Order::kByExpert ? 2 * local
                       : order == Order::kByRank ? 1
                                                 : top_k);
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
  state.follows_experts = tokens.to_rank.empty();
  if (state.follows_experts) {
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
  message.head[0] = {shape, tokens.count, state->number};
  std::ranges::copy(state->expert_ids, message.expert_ids.begin());
  std::ranges::copy(tokens.weights, message.weights.begin());
  std::ranges::copy(state->to_rank, message.to_rank.begin());
  std::ranges::fill(message.per_expert, 0);
  std::ranges::copy(tokens.per_expert, message.per_expert.begin());
  if (shape.order != Order::kByExpert && tokens.per_expert.empty()) {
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
    std::vector<SourceMessage> messages;
    messages.reserve(state.ranks);
    state.numbers.assign(state.ranks, std::nullopt);
    for (int source = 0; source < state.ranks; ++source) {
      if (peers.active[source] == 0) continue;
      const Head head = Snapshot(MessageCursor(channel.Inbox(source)).Take<Head>(1)[0]);
      const int most = state.shape.order == Order::kByExpert ? state.shape.max_tokens : kMaxRows;
      if (head.shape != state.shape || head.tokens < 0 || head.tokens > most) {
        Fail<MismatchedCallError>("the ranks disagree: rank {} dispatches rows of {}; rank {} rows of {}",
                                  state.rank, Describe(state.shape), source, Describe(head.shape));
      }
      messages.push_back({source, Message(channel.Inbox(source), state.shape, state.ranks, head.tokens)});
      state.numbers[source] = head.number;
    }
    Unpacker(state, received).Read(messages);
  });
  state.finished = received != nullptr;
}

}  // namespace moiety::ep
