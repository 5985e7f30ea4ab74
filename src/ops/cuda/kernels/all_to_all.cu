#include "ops/cuda/kernels/all_to_all.h"
#include "ops/cuda/kernels/bytes.cuh"
#include "ops/cuda/kernels/values.cuh"

namespace moiety::cuda {
namespace {

using all_to_all::Plan;

// Returns a slot's expert, or -1 for an id out of range. The host cannot check a caller's ids without waiting
// for the GPU.
MOIETY_DEVICE int ExpertOf(const Plan& plan, const std::int64_t* ids, std::int64_t slot) {
  return ids[slot] >= 0 && ids[slot] < plan.experts ? static_cast<int>(ids[slot]) : -1;
}

MOIETY_DEVICE int LocalExpert(const Plan& plan, std::int64_t id) {
  const std::int64_t local = id - plan.rank * plan.local_experts();
  return local >= 0 && local < plan.local_experts() ? static_cast<int>(local) : -1;
}

MOIETY_DEVICE bool GoesTo(const all_to_all::SendTokens& args, std::int64_t token, int block) {
  const Plan& plan = args.plan;
  if (args.to_rank != nullptr) return args.to_rank[token * plan.ranks + block] != 0;
  for (int slot = 0; slot < plan.top_k; ++slot) {
    const int expert = ExpertOf(plan, args.expert_ids, token * plan.top_k + slot);
    if (expert >= 0 && (plan.by_expert ? expert : expert / plan.local_experts()) == block) return true;
  }
  return false;
}

// Quantises a row to FP8, with one scale for each kChunkCols columns.
MOIETY_DEVICE void QuantizeRow(const Plan& plan, const std::byte* source, std::uint8_t* codes,
                               std::byte* scales) {
  const bool as_exponents = plan.rounding == all_to_all::Rounding::kFp8Ue8m0;
  for (int group = Warp(); group < plan.scale_words * (as_exponents ? 4 : 1); group += Warps()) {
    const int first = group * kChunkCols + Lane();
    const Chunk chunk = ReadChunk(first, plan.hidden, [&](int col) { return Load(source, plan.dtype, col); });
    float largest = chunk.LargestMagnitude();
    if (largest < 1e-4F) largest = 1e-4F;
    float scale = largest * (1.0F / 448);
    float gain = 448 / largest;
    if (plan.rounding != all_to_all::Rounding::kFp8) {
      if (scale < Infinity()) scale = __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & 0x7F800000);
      gain = 1 / scale;
    }
    WriteChunk(chunk, first, plan.hidden,
               [&](int col, float value) { codes[col] = RoundE4M3(value * gain); });
    if (Lane() != 0) continue;
    if (as_exponents) {
      As<std::uint8_t>(scales)[group] = first < plan.hidden ? __float_as_uint(scale) >> 23 : 0;
    } else {
      As(scales)[group] = scale;
    }
  }
}

// Calls add(message, its layout, row, weight) for each of a token's results, in order.
template <class Add>
MOIETY_DEVICE void ForEachResult(const all_to_all::SumResults& args, std::int64_t token, const Add& add) {
  const Plan& plan = args.plan;
  const std::int32_t* numbers = plan.state + plan.numbers() + token * plan.slots();
  const std::int32_t* sent = plan.state + plan.ids() + token * plan.top_k;
  for (int slot = 0; slot < plan.slots(); ++slot) {
    const int block = plan.by_expert ? ExpertOf(plan, args.expert_ids, token * plan.top_k + slot) : slot;
    int number = plan.by_expert ? -1 : numbers[slot];
    for (int i = 0; plan.by_expert && block >= 0 && i < plan.top_k; ++i)
      number = sent[i] == block ? numbers[i] : number;
    if (number < 0) continue;
    const int peer = block / plan.local_blocks();
    const int local = block % plan.local_blocks();
    const int block_rows = args.inboxes.sizes[peer];
    if (block_rows < 0) continue;
    const std::byte* box = args.inboxes.boxes[peer];
    const std::int32_t* starts = As<std::int32_t>(box) + local * (plan.ranks + 1) + plan.rank;
    const std::int64_t row = std::int64_t{ReadOnce(starts[0])} + number;
    if (row < 0 || row >= min(starts[1], block_rows)) continue;
    add(box, all_to_all::ResultMessage(plan, args.shape, block_rows), std::int64_t{local} * block_rows + row,
        plan.by_expert ? args.weights[token * plan.top_k + slot] : 1.0F);
  }
}

}  // namespace

MOIETY_KERNEL(NumberTokens) {
  const Plan& plan = args.plan;
  std::int32_t* numbers = As<std::int32_t>(args.outbox + all_to_all::TokenMessage(plan, plan.tokens).numbers);
  for (int block = Block(); block < plan.ranks * plan.local_blocks(); block += Blocks()) {
    int count = 0;
    for (int start = 0; start < plan.tokens; start += Threads()) {
      const std::int64_t token = start + Thread();
      const bool goes = token < plan.tokens && GoesTo(args, token, block);
      const int number = Scan(goes ? 1 : 0, count);
      for (int slot = 0; slot < plan.slots() && token < plan.tokens; ++slot) {
        const std::int64_t i = token * plan.slots() + slot;
        if (block == (plan.by_expert ? ExpertOf(plan, args.expert_ids, i) : slot))
          numbers[i] = plan.state[plan.numbers() + i] = goes ? number : -1;
      }
    }
    if (Thread() == 0) As<std::int32_t>(args.outbox)[block] = count;
  }
}

MOIETY_KERNEL(PackTokens) {
  const Plan& plan = args.plan;
  const all_to_all::TokenMessage message(plan, plan.tokens);
  for (int e = Block() * Threads() + Thread();
       args.per_expert != nullptr && e < plan.ranks * plan.local_experts(); e += Blocks() * Threads())
    As<std::int32_t>(args.outbox + message.per_expert)[e] = e < plan.experts ? args.per_expert[e] : 0;

  for (std::int64_t token = Block(); token < plan.tokens; token += Blocks()) {
    for (std::int64_t i = token * plan.top_k + Thread(); i < (token + 1) * plan.top_k; i += Threads()) {
      As<std::int32_t>(args.outbox + message.ids)[i] = plan.state[plan.ids() + i] =
          ExpertOf(plan, args.expert_ids, i);
      if (plan.weight_cols > 0) As(args.outbox + message.weights)[i] = args.weights[i];
    }
    const std::byte* source = args.rows + token * RowBytes(plan.dtype, plan.hidden);
    std::byte* row = args.outbox + message.rows + token * plan.row_bytes;
    std::byte* scales = args.outbox + message.scales + 4 * token * plan.scale_words;
    if (plan.rounding != all_to_all::Rounding::kNone) {
      QuantizeRow(plan, source, As<std::uint8_t>(row), scales);
    } else {
      CopyBytes(source, plan.row_bytes, row);
      CopyBytes(args.scales + token * plan.scale_words, 4 * plan.scale_words, scales);
    }
  }
}

MOIETY_KERNEL(CountArrivals) {
  const Plan& plan = args.plan;
  for (int local = Thread(); local < plan.local_experts(); local += Threads()) {
    std::int32_t* starts =
        local < plan.local_blocks() ? plan.state + plan.starts() + local * (plan.ranks + 1) : nullptr;
    if (starts != nullptr) starts[0] = 0;
    for (int source = 0; source < plan.ranks; ++source) {
      const int tokens = args.inboxes.sizes[source];
      const auto count_at = [&](std::int64_t offset, int per_rank) {
        return tokens <= 0 ? 0
                           : ReadOnce(As<std::int32_t>(args.inboxes.boxes[source] +
                                                       offset)[plan.rank * per_rank + local]);
      };
      const int rows = starts == nullptr ? 0 : max(min(count_at(0, plan.local_blocks()), tokens), 0);
      if (starts != nullptr) starts[source + 1] = starts[source] + rows;
      if (local == 0) plan.state[plan.tokens_from() + source] = plan.by_expert ? 0 : rows;
      plan.state[plan.expert_rows() + local * plan.ranks + source] =
          plan.by_expert ? rows
                         : count_at(all_to_all::TokenMessage(plan, 0).per_expert, plan.local_experts());
    }
  }
}

// A token that names an expert twice has one row there, which is written twice.
MOIETY_KERNEL(UnpackTokens) {
  const Plan& plan = args.plan;
  const auto source = static_cast<int>(blockIdx.y);
  const int tokens = args.inboxes.sizes[source];
  if (tokens <= 0) return;
  const std::byte* box = args.inboxes.boxes[source];
  const all_to_all::TokenMessage message(plan, tokens);
  const auto* ids = As<std::int32_t>(box + message.ids);
  const int per_token = plan.by_expert ? plan.top_k : 1;
  for (std::int64_t i = Block(); i < std::int64_t{tokens} * per_token; i += Blocks()) {
    const std::int64_t token = i / per_token;
    const int block = plan.by_expert ? LocalExpert(plan, ReadOnce(ids[i])) : 0;
    if (block < 0) continue;
    const int number = ReadOnce(
        As<std::int32_t>(box + message.numbers)[plan.by_expert ? i : token * plan.ranks + plan.rank]);
    const std::int32_t* starts = plan.state + plan.starts() + block * (plan.ranks + 1) + source;
    if (number < 0 || number >= starts[1] - starts[0]) continue;
    const int index = starts[0] + number;
    if (index >= args.block_rows) {
      *args.fault = all_to_all::Fault::kNoRoom;
      continue;
    }

    const std::int64_t first_row = std::int64_t{block} * args.block_rows;
    const std::int64_t row = first_row + index;
    CopyBytes(box + message.rows + token * plan.row_bytes, plan.row_bytes, args.rows + row * plan.row_bytes);
    for (std::int64_t word = Thread(); word < plan.scale_words; word += Threads()) {
      args.scales[plan.by_expert ? first_row * plan.scale_words + word * args.block_rows + index
                                 : row * plan.scale_words + word] =
          As<std::int32_t>(box + message.scales)[token * plan.scale_words + word];
    }
    if (Thread() == 0) args.source_tokens[row] = static_cast<int>(token);
    for (int slot = Thread(); slot < plan.top_k && !plan.by_expert; slot += Threads()) {
      const int local = LocalExpert(plan, ids[token * plan.top_k + slot]);
      args.expert_ids[row * plan.top_k + slot] = local;
      if (plan.weight_cols > 0)
        args.weights[row * plan.top_k + slot] =
            local < 0 ? 0.0F : As(box + message.weights)[token * plan.top_k + slot];
    }
  }
}

MOIETY_KERNEL(PackResults) {
  const Plan& plan = args.plan;
  const all_to_all::ResultMessage message(plan, args.shape, args.block_rows);
  const std::int32_t* starts = plan.state + plan.starts();
  if (Block() == 0) CopyBytes(starts, message.weights, args.outbox);
  const std::int64_t row_bytes = RowBytes(args.shape.dtype, args.shape.hidden);
  const int weight_cols = args.shape.weight_cols;
  for (std::int64_t row = Block(); row < std::int64_t{plan.local_blocks()} * args.block_rows;
       row += Blocks()) {
    if (row % args.block_rows >= starts[row / args.block_rows * (plan.ranks + 1) + plan.ranks]) continue;
    CopyBytes(args.rows + row * row_bytes, row_bytes, args.outbox + message.rows + row * row_bytes);
    CopyBytes(args.weights + row * weight_cols, 4 * weight_cols,
              args.outbox + message.weights + 4 * row * weight_cols);
  }
}

MOIETY_KERNEL(AddResults) {
  const all_to_all::ResultShape& shape = args.shape;
  const std::int64_t row_bytes = RowBytes(shape.dtype, shape.hidden);
  ForEachChunk(args.plan.tokens, 1, shape.hidden, [&](int token, int, int first) {
    Chunk sum{};
    const auto add = [&](const std::byte* row, float weight) {
      sum.Add(ReadChunk(first, shape.hidden, [&](int col) { return Load(row, shape.dtype, col); }), weight);
    };
    ForEachResult(args, token,
                  [&](const std::byte* box, const all_to_all::ResultMessage& message, std::int64_t row,
                      float weight) { add(box + message.rows + row * row_bytes, weight); });
    for (const std::byte* bias : args.biases) {
      if (bias != nullptr) add(bias + token * row_bytes, 1);
    }
    WriteChunk(sum, first, shape.hidden,
               [&](int col, float value) { Store(value, args.out + token * row_bytes, shape.dtype, col); });
  });
  ForEachValue(args.plan.tokens, 1, shape.weight_cols, [&](int token, int, int col) {
    float sum = 0;
    ForEachResult(args, token,
                  [&](const std::byte* box, const all_to_all::ResultMessage& message, std::int64_t row,
                      float) { sum += As(box + message.weights)[row * shape.weight_cols + col]; });
    args.out_weights[std::int64_t{token} * shape.weight_cols + col] = sum;
  });
}

}  // namespace moiety::cuda
