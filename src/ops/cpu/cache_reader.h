#pragma once

#include <algorithm>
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

// Returns whether attention over this cache multiplies BF16 pairs.
inline bool TakesPairs(const Context& context, const KvCache& cache) {
  return context.isa >= Isa::kAvx512Bf16 && cache.rows.dtype() == DType::kBF16;
}

// Allocates rows for the queries of a kernel, and fills them from query_at(i).
template <class QueryAt>
FloatRows LoadQueries(const RowKernels& kernels, const RowFormat& format, int count, Arena& scratch,
                      const QueryAt& query_at) {
  const DType dtype = format.in_pairs ? DType::kBF16 : DType::kF32;
  const auto words = static_cast<int>(format.key_cols * SizeOf(dtype) / 4);
  const int stride = RoundUp(words + 1, 16);
  const FloatRows rows{scratch.Take<float>(count * stride).address(), stride};
  for (int i = 0; i < count; ++i) {
    std::fill(rows[i] + words, rows[i] + stride, 0.0F);
    kernels.narrow(query_at(i), format.key_cols, dtype, rows[i]);
  }
  return rows;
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

  // Writes the addresses of consecutive entries' rows.
  void Rows(Range entries, const std::byte** rows) const {
    const std::int64_t stride = cache_.rows.row_bytes();
    const int per_page =
        cache_.ratio < kPageTokens && kPageTokens % cache_.ratio == 0 ? kPageTokens / cache_.ratio : 1;
    for (int entry = entries.first; entry < entries.end();) {
      const int end = std::min(entries.end(), RoundUp(entry + 1, per_page));
      for (const std::byte* row = Row(entry); entry < end; ++entry, row += stride) *rows++ = row;
    }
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
  int first_page_;
  int head_;
};

}  // namespace moiety::cpu
