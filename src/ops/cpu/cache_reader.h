#pragma once

#include <span>

#include "ops/cpu/cpu_device.h"

// Access to the paged KV cache, shared by attention and the indexer.

namespace moiety::cpu {

inline std::span<const AttentionSegment> Segments(const AttentionArgs& args) {
  return {args.segments.address(), static_cast<std::size_t>(args.segments.size())};
}

// A reader of one sequence's rows in the KV cache, for one KV head.
class CacheReader {
 public:
  CacheReader(const Context& context, const AttentionArgs& args, const AttentionSegment& segment, int head)
      : kernels_(context.row),
        cache_(args.cache),
        pages_(args.pages.address() + segment.first_page),
        head_(head) {}

  const std::byte* Row(int position) const {
    const std::int64_t slot =
        std::int64_t{pages_[position / kPageTokens]} * kPageTokens + position % kPageTokens;
    return cache_.rows.address(CacheRow(slot, head_, cache_.heads));
  }

  // Converts some columns of a position's row to fp32.
  void Read(int position, Range cols, float* values) const {
    const std::byte* row = Row(position) + cols.first * SizeOf(cache_.rows.dtype());
    if (cache_.rows.dtype() != DType::kF8E4M3)
      return kernels_.widen(row, cache_.rows.dtype(), cols.count, values);
    kernels_.widen_fp8(row, cols.count, cache_.ScaleAt(cols.first), values);
  }

 private:
  const RowKernels& kernels_;
  const KvCache& cache_;
  const std::int32_t* pages_;
  int head_;
};

}  // namespace moiety::cpu
