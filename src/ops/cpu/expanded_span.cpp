#include "ops/cpu/expanded_span.h"

#include <algorithm>

namespace moiety::cpu {
namespace {

constexpr int kBlockKeys = StagedLatents::kBlockKeys;
static_assert(kSpanKeys % kBlockKeys == 0);

int KeysOf(const AttentionSegment& segment) {
  return segment.rows == 0 ? 0 : segment.first_position + segment.rows;
}
int KeysIn(const AttentionSegment& segment, int block) {
  return std::min(kBlockKeys, KeysOf(segment) - block * kBlockKeys);
}

}  // namespace

StagedLatents::StagedLatents(const Context& context, const AttentionArgs& args,
                             const LatentExpansion& expansion, Arena shared)
    : context_(context), args_(args) {
  const Matrix& weights = *expansion.keys.address();
  const auto stage_alike = [&](DeviceSpan<Matrix> heads) {
    return std::all_of(heads.address(), heads.address() + heads.size(),
                       [&](const Matrix& each) { return context.StagesAlike(weights, each); });
  };
  const InputForm form = context.ProductFor(weights).form;
  const std::int64_t block_bytes = kBlockKeys * form.row_bytes();
  const std::span segments = Segments(args);
  const std::int64_t list_bytes =
      Arena::Measure([&](Arena& counter) { counter.Take<StagedBlocks>(Count(segments)); });
  const auto most =
      static_cast<int>((context.shared_scratch_bytes() - shared.used() - list_bytes) / block_bytes);
  if (most <= 0 || !stage_alike(expansion.keys) || !stage_alike(expansion.values)) return;

  staged_ = {shared.Take<StagedBlocks>(Count(segments)).address(), segments.size()};
  int blocks = 0;
  for (int i = 0; i < Count(segments); ++i) {
    staged_[i].tasks = {blocks, std::min(CeilDiv(KeysOf(segments[i]), kBlockKeys), most - blocks)};
    blocks = staged_[i].tasks.end();
  }
  data_ = shared.Take<std::byte>(blocks * block_bytes).address();
  context.pool.ParallelFor(blocks, [&](int task, int thread) {
    const StagedBlocks& owner = OwnerOfTask(staged_, task);
    const AttentionSegment& segment = segments[&owner - staged_.data()];
    const int block = task - owner.tasks.first;
    Stage(segment, block, weights, {data_ + task * block_bytes, KeysIn(segment, block), form},
          context.ThreadScratch(thread));
  });
}

StagedRows StagedLatents::Block(const AttentionSegment& segment, int block, const Matrix& weights,
                                const InputForm& form, Arena scratch) const {
  const std::int64_t block_bytes = kBlockKeys * form.row_bytes();
  const Range staged = staged_.empty() ? Range() : staged_[&segment - args_.segments.address()].tasks;
  if (block < staged.count)
    return {data_ + (staged.first + block) * block_bytes, KeysIn(segment, block), form};
  const StagedRows rows{scratch.Take<std::byte>(block_bytes).address(), KeysIn(segment, block), form};
  Stage(segment, block, weights, rows, scratch);
  return rows;
}

void StagedLatents::Stage(const AttentionSegment& segment, int block, const Matrix& weights,
                          const StagedRows& rows, Arena scratch) const {
  const CacheReader cache(context_, args_, segment, 0);
  const int cols = args_.cache.value_cols;
  float* latent = scratch.Take<float>(cols).address();
  rows.ForEachRow({0, rows.rows}, [&](int row, StagedRow target) {
    cache.Read(block * kBlockKeys + row, {0, cols}, latent);
    context_.Stage(latent, DType::kF32, cols, weights, rows.form, target, scratch);
  });
}

ExpandedSpan::ExpandedSpan(const Context& context, const AttentionArgs& args, const StagedLatents& latents,
                           const Matrix& to_key, const Matrix& to_value, Arena& scratch)
    : context_(context),
      args_(args),
      latents_(latents),
      to_key_(to_key),
      to_value_(to_value),
      of_keys_(context.ProductFor(to_key)),
      of_values_(context.ProductFor(to_value)),
      stages_once_(context.StagesAlike(to_key, to_value)) {
  const bool in_pairs = TakesPairs(context, args.cache);
  const int key_cols = to_key.rows + args.cache.key_cols - args.cache.value_cols;
  format_ = {
      in_pairs ? DType::kBF16 : DType::kF32, in_pairs, key_cols, {key_cols, to_value.rows}, args.scale};
  // The strides cover whole strips, and avoid powers of two, whose rows would share cache sets.
  const int stride = RoundUp(key_cols, kStripOutputs) + RoundUp(to_value.rows, kStripOutputs) + kPanelRows;
  products_ = {scratch.Take<float>(kBlockKeys * stride).address(), stride};
  rows_ = scratch.TakeTensor(format_.dtype, kSpanKeys, RoundUp(format_.value_cols.end(), 64) + 32);
}

void ExpandedSpan::Expand(const AttentionSegment& segment, Range positions, const Arena& scratch) {
  const CacheReader cache(context_, args_, segment, 0);
  const Range rotary{args_.cache.value_cols, format_.key_cols - to_key_.rows};
  const Range rotary_bytes = rotary * static_cast<int>(SizeOf(args_.cache.rows.dtype()));
  for (int first = positions.first; first < positions.end(); first += kBlockKeys) {
    const int count = std::min(kBlockKeys, positions.end() - first);
    for (int i = 0; i < count; ++i)
      PrefetchBytes(cache.Row(first + i) + rotary_bytes.first, rotary_bytes.count);
    StagedRows staged = latents_.Block(segment, first / kBlockKeys, to_key_, of_keys_.form, scratch);
    context_.Multiply(of_keys_, staged, to_key_, {0, to_key_.rows}, products_, nullptr);
    if (!stages_once_)
      staged = latents_.Block(segment, first / kBlockKeys, to_value_, of_values_.form, scratch);
    context_.Multiply(of_values_, staged, to_value_, {0, to_value_.rows},
                      {products_.data + format_.key_cols, products_.stride}, nullptr);
    for (int i = 0; i < count; ++i) {
      cache.Read(first + i, rotary, products_[i] + to_key_.rows);
      context_.row.narrow(products_[i], format_.value_cols.end(), rows_.dtype(),
                          rows_.address((first + i) % kSpanKeys));
    }
  }
}

void ExpandedSpan::ListRows(Range positions, SpanRows& rows) const {
  for (int i = 0; i < positions.count; ++i) rows.at[i] = rows_.address((positions.first + i) % kSpanKeys);
  rows.Close(positions.count);
}

}  // namespace moiety::cpu
