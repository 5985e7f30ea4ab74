// The attention kernels for some queries and one span of keys.
//
// Scores and weighted values are both small GEMMs. The cache's rows are packed into L1 as the operand whose
// lanes are outputs: keys for the scores, and columns for the values. So a vector is full even with one
// query.

#include <limits>
#include <utility>

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/attention_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/decode-inl.h"
#include "ops/cpu/shuffle-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// A register tile is two vectors wide. Few rows take four, for enough sums to hide the dot product's latency.
constexpr int kFewRows = kRegisters / 8;
constexpr int kTallRows = kLanes == 1 ? 2 : kRegisters == 32 ? 8 : 6;
constexpr int kPackedVectors = (8 << 10) / (4 * kLanes);
// The time that packing a vector takes, in dot products.
constexpr int kPackWork = 4;

// The columns of a key, or the keys of a value column, that share a 32-bit word.
template <class Codes>
constexpr int kPerWord = 32 / BitsOf(Codes::kEncoding);

// Prefetches the next span's rows evenly over the work on this one, so that memory never idles.
class Prefetcher {
 public:
  Prefetcher(const SpanInputs& in, int work_per_row)
      : row_bytes_(in.format.row_bytes()), work_per_row_(work_per_row) {
    if (in.next_rows == nullptr) return;
    next_ = in.next_rows->at;
    end_ = next_ + in.next_rows->count;
  }

  HWY_INLINE void Advance(int work) {
    for (due_ += work; due_ >= work_per_row_ && next_ != end_; due_ -= work_per_row_, ++next_)
      PrefetchBytes(*next_, row_bytes_);
  }

 private:
  int row_bytes_;
  int work_per_row_;
  std::int64_t due_ = 0;
  const std::byte* const* next_ = nullptr;
  const std::byte* const* end_ = nullptr;
};

// Returns a Prefetcher for a kernel that multiplies this many columns of each row.
template <class Codes>
Prefetcher PrefetcherFor(const SpanInputs& in, int cols) {
  return {in, CeilDiv(cols * (in.query_count * Codes::kParts + kPackWork), kPerWord<Codes> * kLanes)};
}

// Some steps of a packed operand, and the register tile that they are added to.
struct TileOperands {
  const Words* packed;
  Range steps;
  FloatRows x;
  FloatRows out;
};

template <class Codes, int kRows, int kVectors, int kPart = 0>
HWY_INLINE void AddStep(const Words* packed, FloatRows x, Words (&sums)[kRows][kVectors]) {
  Words operands[kVectors];
  MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) operands[v] = Codes::template Part<kPart>(packed[v]);
  MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
    const Words word = BroadcastWord(x[r] + kPart);
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
        AddDot<Codes::kInput>(operands[v], word, sums[r][v]);
  }
  if constexpr (kPart + 1 < Codes::kParts) AddStep<Codes, kRows, kVectors, kPart + 1>(packed, x, sums);
}

// out[r] += x[r][step] * packed[step], in order of step. Step 0 starts from zero.
template <class Codes, int kVectors, int kRows>
HWY_NOINLINE void AddProducts(const TileOperands& tile, Prefetcher& prefetcher) {
  constexpr int kStepsAtOnce = 8;
  Words sums[kRows][kVectors];
  MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] =
      tile.steps.first == 0 ? hn::Zero(kWords) : LoadWords(tile.out[i / kVectors] + i % kVectors * kLanes);
  FloatRows x{tile.x.data + tile.steps.first * Codes::kParts, tile.x.stride};
  const Words* packed = tile.packed;
  for (int left = tile.steps.count; left > 0; left -= kStepsAtOnce) {
    prefetcher.Advance(kStepsAtOnce * kRows * kVectors * Codes::kParts);
    const Words* const end = packed + std::min(left, kStepsAtOnce) * kVectors;
    MOIETY_KEEP_LOOP for (; packed != end; packed += kVectors, x.data += Codes::kParts)
        AddStep<Codes>(packed, x, sums);
  }
  MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) hn::StoreU(
      AsFloats(sums[i / kVectors][i % kVectors]), kF32, tile.out[i / kVectors] + i % kVectors * kLanes);
}

template <class Codes, int kVectors, int kRows>
HWY_INLINE void AddProductsOf(int rows, const TileOperands& tile, Prefetcher& prefetcher) {
  if (rows == kRows) return AddProducts<Codes, kVectors, kRows>(tile, prefetcher);
  if constexpr (kRows > 1) AddProductsOf<Codes, kVectors, kRows - 1>(rows, tile, prefetcher);
}

// out = x * the operand, which is packed a block at a time.
template <class Codes, int kVectors, int kTileRows, class Operand>
void MultiplyInTiles(FloatRows x, int rows, const Operand& operand, FloatRows out, Prefetcher& prefetcher) {
  Words packed[kPackedVectors];
  for (int lane = 0; lane < operand.lanes(); lane += kVectors * kLanes) {
    for (int first = 0; first < operand.steps(); first += kPackedVectors / kVectors) {
      const Range steps{first, std::min(kPackedVectors / kVectors, operand.steps() - first)};
      operand.template Pack<kVectors>(lane, steps, packed, prefetcher);
      for (int row = 0; row < rows;) {
        // The last two tiles share their rows evenly, since a tile of 1 would waste the multipliers.
        const int left = rows - row;
        const int height = left <= kTileRows ? left : std::min(kTileRows, left / 2);
        AddProductsOf<Codes, kVectors, kTileRows>(
            height, {packed, steps, {x[row], x.stride}, {out[row] + lane, out.stride}}, prefetcher);
        row += height;
      }
    }
  }
}

template <class Codes, class Operand>
void Multiply(FloatRows x, int rows, const Operand& operand, FloatRows out, Prefetcher& prefetcher) {
  if (rows <= kFewRows) return MultiplyInTiles<Codes, 4, kFewRows>(x, rows, operand, out, prefetcher);
  MultiplyInTiles<Codes, 2, kTallRows>(x, rows, operand, out, prefetcher);
}

// Copies of the ends of some rows, which are too short for a vector, padded with zeros.
struct PaddedRows {
  HWY_NOINLINE const std::byte* const* Copy(const std::byte* const* rows, int count, int offset, int bytes) {
    for (int i = 0; i < count; ++i) {
      std::ranges::fill(data[i], std::byte{0});
      if (bytes > 0) std::memcpy(data[i], rows[i] + offset, bytes);
      at[i] = data[i];
    }
    return at;
  }

  alignas(4) std::byte data[16][4 * kLanes];
  const std::byte* at[16];
};

// Loads a vector from each row. If the rows have fewer `bytes` left, the rest is zeros.
template <int kRows>
HWY_INLINE void LoadRows(const std::byte* const* rows, int offset, int bytes, Words (&vectors)[kRows]) {
  PaddedRows padded;
  if (HWY_UNLIKELY(bytes < 4 * kLanes)) rows = padded.Copy(rows, kRows, std::exchange(offset, 0), bytes);
  MOIETY_UNROLL for (int i = 0; i < kRows; ++i) vectors[i] = LoadWords(rows[i] + offset);
}

// The keys as an operand: a lane is a key, and a step is a word of its columns.
struct Keys {
  int lanes() const { return rows.count; }
  int steps() const { return CeilDiv(bytes, 4); }

  template <int kVectors>
  HWY_INLINE void Pack(int first_lane, Range some, Words* packed, Prefetcher& prefetcher) const {
    for (int v = 0; v < kVectors; ++v) {
      for (int step = 0; step < some.count; step += kLanes) {
        prefetcher.Advance(kLanes * kPackWork);
        const int offset = 4 * (some.first + step);
        // Two spans of rows as wide as MLA's may not both have stayed in L2.
        if (const int ahead = first_lane + (kVectors + v) * kLanes; bytes > 512 && ahead < rows.count) {
          MOIETY_UNROLL for (int i = 0; i < kLanes; ++i)
              __builtin_prefetch(rows.at[ahead + i] + offset, 0, /*into L2*/ 2);
        }
        Words square[kLanes];
        LoadRows(rows.at + first_lane + v * kLanes, offset, bytes - offset, square);
        Transpose(square);
        MOIETY_UNROLL for (int i = 0; i < kLanes; ++i) packed[(step + i) * kVectors + v] = square[i];
      }
    }
  }

  const SpanRows& rows;
  int bytes;
};

// The values as an operand: a lane is a column, and a step is a word of kKeys keys.
template <int kKeys>
struct Values {
  static constexpr int kValueBytes = 4 / kKeys;

  int lanes() const { return cols.count; }
  int steps() const { return CeilDiv(rows.count, kKeys); }

  template <int kVectors>
  HWY_INLINE void Pack(int first_lane, Range some, Words* packed, Prefetcher& prefetcher) const {
    constexpr int kStepsAtOnce = 4;
    constexpr int kKept = std::min(kKeys, kVectors);
    // One vector from each of kKeys rows gives as many of the operand.
    for (int v = 0; v < kVectors; v += kKeys) {
      const int offset = (cols.first + first_lane + v * kLanes) * kValueBytes;
      const int bytes = cols.end() * kValueBytes - offset;
      for (int step = 0; step < some.count; step += kStepsAtOnce) {
        prefetcher.Advance(kStepsAtOnce * kKept * kPackWork);
        Words loaded[kStepsAtOnce * kKeys];
        LoadRows(rows.at + (some.first + step) * kKeys, offset, bytes, loaded);
        MOIETY_UNROLL for (int i = 0; i < kStepsAtOnce; ++i) {
          Interleave<kKeys>(loaded + i * kKeys);
          MOIETY_UNROLL for (int j = 0; j < kKept; ++j) packed[(step + i) * kVectors + v + j] =
              loaded[i * kKeys + j];
        }
      }
    }
  }

  const SpanRows& rows;
  Range cols;
};

// Turns one query's scores into weights of kType, in place, and sets its state's max and sum. A hidden key
// gets a weight of exactly 0, so it changes no bit of any sum.
template <InputType kType>
HWY_INLINE void Softmax(float* scores, int keys, Range visible, float scale, float* state) {
  const int padded = RoundUp(keys, kKeyAlignment);
  Floats largest = hn::Set(kF32, kNoScore);
  const auto scale_all = [&](const auto& masked) MOIETY_INLINE_LAMBDA {
    for (int key = 0; key < padded; key += kLanes) {
      const Floats score = masked(key, LoadFloats(scores + key) * hn::Set(kF32, scale));
      hn::StoreU(score, kF32, scores + key);
      largest = hn::Max(largest, score);
    }
  };
  if (visible.first <= 0 && visible.end() >= padded) {
    scale_all([](int, Floats score) MOIETY_INLINE_LAMBDA { return score; });
  } else {
    scale_all([&](int key, Floats score) MOIETY_INLINE_LAMBDA {
      constexpr auto kInts = kAs<std::int32_t>;
      const Ints keys_of_lanes = hn::Iota(kInts, 0) + hn::Set(kInts, key);
      const auto is_visible = hn::AndNot(hn::Lt(keys_of_lanes, hn::Set(kInts, visible.first)),
                                         hn::Lt(keys_of_lanes, hn::Set(kInts, visible.end())));
      return hn::IfThenElse(hn::RebindMask(kF32, is_visible), score, hn::Set(kF32, 2 * kNoScore));
    });
  }
  largest = hn::MaxOfLanes(kF32, largest);
  Floats sum = hn::Zero(kF32);
  for (int key = 0; key < padded; key += kLanes) {
    const Floats weight = ExpNonPositive(LoadFloats(scores + key) - largest);
    sum += weight;
#if HWY_TARGET == HWY_AVX3
    if constexpr (kType == InputType::kBF16)
      StoreAsBF16(weight, reinterpret_cast<std::uint16_t*>(scores) + key);
#endif
    if constexpr (kType == InputType::kF32) hn::StoreU(weight, kF32, scores + key);
  }
  state[kStateMax] = hn::GetLane(largest);
  state[kStateSum] = hn::GetLane(hn::SumOfLanes(kF32, sum));
}

template <class Codes>
void Score(const SpanInputs& in, Prefetcher& prefetcher) {
  Multiply<Codes>(in.queries, in.query_count, Keys{in.rows, in.format.key_cols * 4 / kPerWord<Codes>},
                  {in.scores, kScoreCols}, prefetcher);
}

template <class Codes>
void AttendAs(const SpanInputs& in, const Range* visible, FloatRows states) {
  const RowFormat& format = in.format;
  Prefetcher prefetcher = PrefetcherFor<Codes>(in, format.key_cols + format.value_cols.count);
  Score<Codes>(in, prefetcher);
  const FloatRows weights{in.scores, kScoreCols};
  for (int q = 0; q < in.query_count; ++q)
    Softmax<Codes::kInput>(weights[q], in.rows.count, visible[q], format.score_scale * Codes::kGain,
                           states[q]);
  const FloatRows sums{states.data + kStateValues, states.stride};
  Multiply<Codes>(weights, in.query_count, Values<kPerWord<Codes>>{in.rows, format.value_cols}, sums,
                  prefetcher);
  const float gain = format.value_scale * Codes::kGain;
  for (int q = 0; q < in.query_count && gain != 1; ++q) {
    for (int col = 0; col < format.value_cols.count; col += kLanes)
      hn::StoreU(LoadFloats(sums[q] + col) * hn::Set(kF32, gain), kF32, sums[q] + col);
  }
}

template <class Codes>
void IndexAs(const SpanInputs& in, const float* weights, float* out) {
  Prefetcher prefetcher = PrefetcherFor<Codes>(in, in.format.key_cols);
  Score<Codes>(in, prefetcher);
  for (int key = 0; key < in.rows.count; key += kLanes) {
    Floats sum = hn::Zero(kF32);
    for (int q = 0; q < in.query_count; ++q) {
      const Floats dot = LoadFloats(in.scores + q * kScoreCols + key);
      sum = hn::MulAdd(hn::IfThenZeroElse(hn::Lt(dot, hn::Zero(kF32)), dot),
                       hn::Set(kF32, weights[q] * Codes::kGain), sum);
    }
    // Top-k needs a total order.
    StoreSome(hn::IfThenElse(hn::Eq(sum, sum), sum, hn::Set(kF32, -std::numeric_limits<float>::infinity())),
              out + key, in.rows.count - key);
  }
}

// Calls body(the decoder of a format).
template <class Body>
void WithDecoder(const RowFormat& format, const Body& body) {
#if HWY_TARGET == HWY_AVX3
  if (format.in_pairs) return body(BF16ToBF16());
#endif
  if (format.dtype == DType::kF32) return body(F32ToFloat());
  format.dtype == DType::kBF16 ? body(BF16ToFloat()) : body(Fp8ToFloat());
}

void Attend(const SpanInputs& in, const Range* visible, FloatRows states) {
  WithDecoder(in.format, [&](auto codes) HWY_ATTR { AttendAs<decltype(codes)>(in, visible, states); });
}

void Index(const SpanInputs& in, const float* weights, float* out) {
  WithDecoder(in.format, [&](auto codes) HWY_ATTR { IndexAs<decltype(codes)>(in, weights, out); });
}

void Merge(FloatRows later, int rows, int value_cols, FloatRows states) {
  for (int r = 0; r < rows; ++r) {
    float* own = states[r];
    const float largest = std::max(own[kStateMax], later[r][kStateMax]);
    const Floats own_scale = ExpNonPositive(hn::Set(kF32, own[kStateMax] - largest));
    const Floats later_scale = ExpNonPositive(hn::Set(kF32, later[r][kStateMax] - largest));
    const auto merged = [&](Floats first, Floats second) MOIETY_INLINE_LAMBDA {
      return hn::MulAdd(second, later_scale, first * own_scale);
    };
    own[kStateMax] = largest;
    own[kStateSum] = hn::GetLane(merged(hn::Set(kF32, own[kStateSum]), hn::Set(kF32, later[r][kStateSum])));
    for (int i = kStateValues; i < kStateValues + value_cols; i += kLanes)
      hn::StoreU(merged(LoadFloats(own + i), LoadFloats(later[r] + i)), kF32, own + i);
  }
}

AttentionKernels Table() { return {Attend, Merge, Index}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
AttentionKernels GetAttentionKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
