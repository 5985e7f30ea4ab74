#pragma once

#include "ops/cpu/cache_reader.h"

// MLA's prefill form: the keys and values of a head, computed from the cached latents a span at a time.

namespace moiety::cpu {

// The cached latents as inputs of the GEMMs that expand them, in blocks at fixed positions. Every head
// expands the same ones, so as many blocks as fit the shared scratch are staged once for all.
class StagedLatents {
 public:
  static constexpr int kBlockKeys = 64;

  // Uses what is left of `shared`.
  StagedLatents(const Context& context, const AttentionArgs& args, const LatentExpansion& expansion,
                Arena shared);

  // Returns one block of a segment, which must be one of `args` and no copy. A block that was not staged
  // ahead is staged in `scratch`, and lasts until that is next used.
  StagedRows Block(const AttentionSegment& segment, int block, const Matrix& weights, const InputForm& form,
                   Arena scratch) const;

 private:
  // The blocks of a segment that are staged ahead, from its first on. A block's task is also its index in
  // `data_`.
  struct StagedBlocks {
    Range tasks;
  };

  void Stage(const AttentionSegment& segment, int block, const Matrix& weights, const StagedRows& rows,
             Arena scratch) const;

  const Context& context_;
  const AttentionArgs& args_;
  std::span<StagedBlocks> staged_;  // By segment. Empty if nothing is staged ahead.
  std::byte* data_ = nullptr;
};

// One head's keys and values for one span. A row is a key, then its value.
class ExpandedSpan {
 public:
  ExpandedSpan(const Context& context, const AttentionArgs& args, const StagedLatents& latents,
               const Matrix& to_key, const Matrix& to_value, Arena& scratch);

  const RowFormat& format() const { return format_; }

  // Computes the rows of `positions`, which begin a span.
  void Expand(const AttentionSegment& segment, Range positions, const Arena& scratch);
  // Lists the rows of some of those positions.
  void ListRows(Range positions, SpanRows& rows) const;

 private:
  const Context& context_;
  const AttentionArgs& args_;
  const StagedLatents& latents_;
  const Matrix& to_key_;
  const Matrix& to_value_;
  Product of_keys_;
  Product of_values_;
  bool stages_once_;
  RowFormat format_;
  FloatRows products_;
  Tensor rows_;
};

}  // namespace moiety::cpu
