// The attention kernels for one tile of queries and one span of keys: scores, softmax, the weighted sum of
// values, and the merge of spans.

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/attention_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/convert-inl.h"
#include "ops/cpu/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// The shape of a register tile: kTileVectors vectors of queries, by ScoredKeys keys or kWeighedCols value
// columns.
constexpr int kTileVectors = std::min(kTileQueries / kLanes, 2);
constexpr int ScoredKeys(InputType type) {
  if (type == InputType::kBF16) return 12;  // The BF16 dot product has the longest latency to hide.
  return kLanes == 16 ? 8 : kLanes == 1 ? 2 : 6;
}
constexpr int kWeighedCols = kLanes == 16 ? 16 : kLanes == 1 ? 2 : 6;
// Rows are widened in pieces that stay in L1.
constexpr int kKeyPieceCols = 512;
constexpr int kValuePieceCols = kLanes == 16 ? 32 : 48;
constexpr int kValuePieceRows = kLanes == 16 ? 128 : 64;

HWY_INLINE void WidenCols(const KeyRows& source, int row, Range cols, float* target) {
  const std::byte* start = source.rows[row] + (source.cols.first + cols.first) * SizeOf(source.dtype);
  if (source.dtype == DType::kF8E4M3) return WidenFp8(start, cols.count, source.scale, target);
  source.dtype == DType::kF32 ? WidenFrom<F32>(start, cols.count, target)
                              : WidenFrom<BF16>(start, cols.count, target);
}

// out[r] += word(r, step) * vectors[step], in order of step, for the lanes from `lane` on.
template <InputType kType, int kRows, int kVectors, class WordAt, class OnLine>
HWY_INLINE void AddProducts(const WordAt& word, const Lanes* vectors, int steps, int lane, Lanes* out,
                            const OnLine& on_line) {
  Words sums[kRows][kVectors];
  MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] =
      LoadWords(out[i / kVectors].of + lane + i % kVectors * kLanes);
  for (std::int64_t first = 0; first < steps; first += 16) {
    on_line(first);
    const std::int64_t end = std::min<std::int64_t>(first + 16, steps);
    MOIETY_KEEP_LOOP for (std::int64_t step = first; step < end; ++step) {
      Words operands[kVectors];
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) operands[v] =
          LoadWords(vectors[step].of + lane + v * kLanes);
      MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
        MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
            AddDotWithWord<kType>(operands[v], word(r, step), sums[r][v]);
      }
    }
  }
  MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
    hn::StoreU(FinishDot<kType>(sums[i / kVectors][i % kVectors]), kF32,
               out[i / kVectors].of + lane + i % kVectors * kLanes);
  }
}

template <InputType kType, int kRows, class WordAt, class OnLine>
HWY_INLINE void AddToLanes(const WordAt& word, const Lanes* vectors, int steps, int lanes, Lanes* out,
                           const OnLine& on_line) {
  int lane = 0;
  if constexpr (kTileVectors == 2) {
    for (; lane + kLanes < lanes; lane += 2 * kLanes)
      AddProducts<kType, kRows, 2>(word, vectors, steps, lane, out, on_line);
  }
  if (lane < lanes) AddProducts<kType, kRows, 1>(word, vectors, steps, lane, out, on_line);
}

// Computes the scores with dot products of kType. A register tile that runs past the last key repeats that
// key, and the extra scores are dropped.
template <InputType kType>
void ScoreAs(const Lanes* queries, int lanes, const KeyRows& keys, int row_bytes, Lanes* scores) {
  constexpr int kScoredKeys = ScoredKeys(kType);
  const int count = Count(keys.rows);
  const bool in_place = kType == InputType::kBF16 || keys.dtype == DType::kF32;
  const int words = keys.cols.count * ValueBytes(kType) / 4;
  // Rows are prefetched in the order of their addresses, which is faster than the order of their use.
  const int lines_a_turn = CeilDiv(kScoredKeys * CeilDiv(row_bytes, 64), CeilDiv(words, 16));
  int fetched_rows = 0;
  int fetched_bytes = 0;
  const auto fetch = [&](int lines) {
    for (; lines > 0 && fetched_rows < count; --lines) {
      __builtin_prefetch(keys.rows[fetched_rows] + fetched_bytes, 0, /*into L2*/ 2);
      fetched_bytes += 64;
      if (fetched_bytes < row_bytes) continue;
      fetched_bytes = 0;
      ++fetched_rows;
    }
  };
  fetch(2 * kScoredKeys * CeilDiv(row_bytes, 64));
  for (int key = 0; key < count; key += kScoredKeys) {
    Lanes sums[kScoredKeys] = {};
    for (int first = 0; first < words; first += kKeyPieceCols) {
      const int steps = std::min(kKeyPieceCols, words - first);
      HWY_ALIGN float widened[kScoredKeys][kKeyPieceCols + 16];
      const std::byte* rows[kScoredKeys];
      for (int r = 0; r < kScoredKeys; ++r) {
        const int row = std::min(key + r, count - 1);
        if (!in_place) WidenCols(keys, row, {first, steps}, widened[r]);
        rows[r] = in_place ? keys.rows[row] + keys.cols.first * SizeOf(keys.dtype) + 4 * first
                           : reinterpret_cast<const std::byte*>(widened[r]);
      }
      AddToLanes<kType, kScoredKeys>([&](int r, std::int64_t step) { return rows[r] + 4 * step; },
                                     queries + first, steps, lanes, sums,
                                     [&](std::int64_t) { fetch(lines_a_turn); });
    }
    std::copy_n(sums, std::min(kScoredKeys, count - key), scores + key);
  }
}

// Computes the weighted sums of values with dot products of kType. fill(step, columns, words) must write one
// word of values for each of the columns.
template <InputType kType, class Fill>
HWY_INLINE void WeighAs(const Lanes* weights, int steps, int lanes, int cols, Lanes* sums, const Fill& fill) {
  HWY_ALIGN float piece[kValuePieceRows][kValuePieceCols];
  for (int col = 0; col < cols; col += kValuePieceCols) {
    const int width = std::min(kValuePieceCols, cols - col);
    Lanes totals[kValuePieceCols] = {};
    for (int first = 0; first < steps; first += kValuePieceRows) {
      const int rows = std::min(kValuePieceRows, steps - first);
      for (int i = 0; i < rows; ++i) {
        if (width < kValuePieceCols) std::fill_n(piece[i], kValuePieceCols, 0.0F);
        fill(first + i, Range{col, width}, piece[i]);
      }
      for (int c = 0; c < width; c += kWeighedCols) {
        AddToLanes<kType, kWeighedCols>([&](int r, std::int64_t step) { return &piece[step][c + r]; },
                                        weights + first, rows, lanes, totals + c, [](std::int64_t) {});
      }
    }
    std::copy_n(totals, width, sums + col);
  }
}

#if HWY_TARGET == HWY_AVX3
// Computes the weighted sums of values with BF16 dot products, over pairs of neighbouring keys. An odd key
// out is paired with itself, at a weight of 0.
void WeighInPairs(Lanes* weights, int lanes, const KeyRows& values, Lanes* sums) {
  const int count = Count(values.rows);
  const auto pair_up = [](auto low, auto high) HWY_ATTR {
    return hn::PromoteTo(kWords, low) | hn::ShiftLeft<16>(hn::PromoteTo(kWords, high));
  };
  for (int key = 0; key < count; key += 2) {
    const Floats second = key + 1 < count ? LoadFloats(weights[key + 1].of) : hn::Zero(kF32);
    hn::Store(AsFloats(pair_up(RoundToBF16(LoadFloats(weights[key].of)), RoundToBF16(second))), kF32,
              weights[key / 2].of);
  }
  // Permutation indices that interleave the 64 values of two rows into two vectors of 16 pairs.
  const hn::Repartition<std::uint16_t, FloatTag> halves;
  const auto low =
      hn::BitCast(halves, hn::Iota(kWords, 0) * hn::Set(kWords, 0x00010001) + hn::Set(kWords, 32 << 16));
  const auto high = low + hn::Set(halves, 16);
  const auto fill = [&](int pair, Range cols, float* words) HWY_ATTR {
    const auto load = [&](int key) HWY_ATTR {
      const auto* row = reinterpret_cast<const std::uint16_t*>(values.rows[std::min(key, count - 1)]);
      return hn::MaskedLoad(hn::FirstN(halves, cols.count), halves, row + values.cols.first + cols.first).raw;
    };
    const __m512i first = load(2 * pair);
    const __m512i second = load(2 * pair + 1);
    _mm512_store_si512(words, _mm512_permutex2var_epi16(first, low.raw, second));
    _mm512_store_si512(words + kLanes, _mm512_permutex2var_epi16(first, high.raw, second));
  };
  WeighAs<InputType::kBF16>(weights, CeilDiv(count, 2), lanes, values.cols.count, sums, fill);
}
#endif

void Score(const Lanes* queries, int lanes, const KeyRows& keys, int row_bytes, Lanes* scores) {
#if HWY_TARGET == HWY_AVX3
  if (keys.in_pairs) return ScoreAs<InputType::kBF16>(queries, lanes, keys, row_bytes, scores);
#endif
  ScoreAs<InputType::kF32>(queries, lanes, keys, row_bytes, scores);
}

void Weigh(Lanes* weights, int lanes, const KeyRows& values, Lanes* sums) {
#if HWY_TARGET == HWY_AVX3
  if (values.in_pairs) return WeighInPairs(weights, lanes, values, sums);
#endif
  const bool is_bf16 = values.dtype == DType::kBF16;
  const auto fill = [&](int key, Range cols, float* words) HWY_ATTR {
    if (!is_bf16 || cols.count < kValuePieceCols) return WidenCols(values, key, cols, words);
    // The usual case, with no call and no loop.
    const auto* row =
        reinterpret_cast<const std::uint16_t*>(values.rows[key]) + values.cols.first + cols.first;
    MOIETY_UNROLL for (int i = 0; i < kValuePieceCols; i += kLanes)
        hn::Store(LoadFloats(row + i), kF32, words + i);
  };
  WeighAs<InputType::kF32>(weights, Count(values.rows), lanes, values.cols.count, sums, fill);
}

// A masked key gets a weight of exactly 0, so it changes no bit of any sum.
void Softmax(Lanes* scores, int count, int first_position, const Visibility& visible, float scale,
             Lanes* state) {
  for (int lane = 0; lane < kTileQueries; lane += kLanes) {
    const Ints first = hn::LoadU(kAs<std::int32_t>, visible.first + lane);
    const Ints last = hn::LoadU(kAs<std::int32_t>, visible.last + lane);
    Floats largest = hn::Set(kF32, kNoScore);
    for (int key = 0; key < count; ++key) {
      const Ints position = hn::Set(kAs<std::int32_t>, first_position + key);
      const auto hidden = hn::RebindMask(kF32, hn::Or(hn::Lt(position, first), hn::Gt(position, last)));
      const Floats scaled = LoadFloats(scores[key].of + lane) * hn::Set(kF32, scale);
      const Floats score = hn::IfThenElse(hidden, hn::Set(kF32, 2 * kNoScore), scaled);
      hn::StoreU(score, kF32, scores[key].of + lane);
      largest = hn::Max(largest, score);
    }
    Floats sum = hn::Zero(kF32);
    for (int key = 0; key < count; ++key) {
      const Floats weight = ExpNonPositive(LoadFloats(scores[key].of + lane) - largest);
      hn::StoreU(weight, kF32, scores[key].of + lane);
      sum += weight;
    }
    hn::StoreU(largest, kF32, state[kStateMax].of + lane);
    hn::StoreU(sum, kF32, state[kStateSum].of + lane);
  }
}

void Merge(const Lanes* later, int cols, Lanes* state) {
  for (int lane = 0; lane < kTileQueries; lane += kLanes) {
    const Floats own_max = LoadFloats(state[kStateMax].of + lane);
    const Floats later_max = LoadFloats(later[kStateMax].of + lane);
    const Floats largest = hn::Max(own_max, later_max);
    const Floats own_scale = ExpNonPositive(own_max - largest);
    const Floats later_scale = ExpNonPositive(later_max - largest);
    hn::StoreU(largest, kF32, state[kStateMax].of + lane);
    for (int i = kStateSum; i < kStateValues + cols; ++i) {
      const Floats own = LoadFloats(state[i].of + lane) * own_scale;
      hn::StoreU(hn::MulAdd(LoadFloats(later[i].of + lane), later_scale, own), kF32, state[i].of + lane);
    }
  }
}

AttentionKernels Table() { return {Score, Softmax, Weigh, Merge}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
AttentionKernels GetAttentionKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
