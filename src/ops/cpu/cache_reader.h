#pragma once

#include <span>

#include "ops/cpu/cpu_device.h"

// Access to the paged KV cache, shared by attention, the indexer and the operations that fill it.

namespace moiety::cpu {

inline std::span<const AttentionSegment> Segments(const AttentionArgs& args) {
  return {args.segments.address(), static_cast<std::size_t>(args.segments.size())};
}

inline std::byte* CacheRow(const KvCache& cache, int page, int token, int head) {
  return cache.rows.address(RowInPage(token, head)) + page * cache.page_bytes;
}

// Returns the row of a sequence's entry. Unless the cache is compressed, an entry is a position.
inline std::byte* EntryRow(const KvCache& cache, const std::int32_t* pages, int first_page, int entry,
                           int head) {
  const int last = (entry + 1) * cache.ratio - 1;
  const int token = last % kPageTokens;
  return CacheRow(cache, pages[first_page + last / kPageTokens],
                  cache.ratio == 1 ? token : token / cache.ratio, head);
}

// Converts values to the cache's type, and writes them to some columns of a row.
inline void WriteCacheRow(const RowKernels& kernels, const float* values, const KvCache& cache, Range cols,
                          std::byte* row) {
  const DType dtype = cache.rows.dtype();
  row += cols.first * SizeOf(dtype);
  if (dtype != DType::kF8E4M3) return kernels.narrow(values, cols.count, dtype, row);
  kernels.narrow_fp8(values, cols.count, cache.ScaleAt(cols.first), row);
}

// A reader of one sequence's rows in the KV cache, for one KV head.
class CacheReader {
 public:
  CacheReader(const Context& context, const AttentionArgs& args, const AttentionSegment& segment, int head)
      : kernels_(context.row),
        cache_(args.cache),
        pages_(args.pages.address()),
        first_page_(segment.first_page),
        head_(head) {}

  const std::byte* Row(int entry) const { return EntryRow(cache_, pages_, first_page_, entry, head_); }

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
  int first_page_;
  int head_;
};

}  // namespace moiety::cpu
