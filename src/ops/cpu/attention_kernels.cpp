// The attention kernels for some queries and one span of keys.
//
// Scores and weighted values are both small GEMMs. The cache's rows are packed into L1 as the operand whose
// lanes are outputs: keys for the scores, and columns for the values. So a vector is full even with one
// query.

#include <limits>

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/attention_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/convert-inl.h"
#include "ops/cpu/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// A register tile is two vectors wide. Few rows take four, for enough sums to hide the dot product's latency.
constexpr int kFewRows = kRegisters / 8;
constexpr int kTallRows = kLanes == 1 ? 2 : kRegisters == 32 ? 8 : 6;
constexpr int kPackedVectors = (16 << 10) / (4 * kLanes);
// The time that packing a vector takes, in dot products.
constexpr int kPackWork = 6;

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
    for (due_ += work; due_ >= work_per_row_ && next_ != end_; due_ -= work_per_row_, ++next_) {
      for (int byte = 0; byte < row_bytes_; byte += kLineBytes)
        __builtin_prefetch(*next_ + byte, 0, /*into L2*/ 2);
    }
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

// Copies the ends of some rows, which are too short for a whole load, and pads them with zeros.
template <int kRows, int kBytes>
struct PaddedRows {
  PaddedRows(const std::byte* const* rows, int offset, int bytes) {
    for (int i = 0; i < kRows; ++i) {
      if (bytes > 0) std::memcpy(data[i], rows[i] + offset, std::min(bytes, kBytes));
      at[i] = data[i];
    }
  }

  alignas(4) std::byte data[kRows][kBytes] = {};
  const std::byte* at[kRows];
};

// The keys as an operand: a lane is a key, and a step is a word of its columns.
struct Keys {
  int lanes() const { return rows.count; }
  int steps() const { return CeilDiv(bytes, 4); }

  template <int kVectors>
  HWY_INLINE void Pack(int first_lane, Range some, Words* packed, Prefetcher& prefetcher) const {
    for (int v = 0; v < kVectors; ++v) {
      const std::byte* const* keys = rows.at + first_lane + v * kLanes;
      for (int step = 0; step < some.count; step += 4) {
        prefetcher.Advance(4 * kPackWork);
        const int offset = 4 * (some.first + step);
        Words* target = packed + step * kVectors + v;
        if (HWY_LIKELY(offset + 16 <= bytes)) {
          Transpose(keys, offset, target, kVectors);
        } else {
          Transpose(PaddedRows<kLanes, 16>(keys, offset, bytes - offset).at, 0, target, kVectors);
        }
      }
    }
  }

  // Writes four vectors, of which the j-th has word j of each row.
  static HWY_INLINE void Transpose(const std::byte* const* rows, int offset, Words* target, int stride) {
#if HWY_TARGET == HWY_SCALAR
    for (int j = 0; j < 4; ++j) target[j * stride] = BroadcastWord(rows[0] + offset + 4 * j);
#else
    const hn::Repartition<std::uint64_t, FloatTag> pairs;
    Words blocks[4];
    MOIETY_UNROLL for (int i = 0; i < 4; ++i) blocks[i] = LoadBlocks(kWords, rows + i, offset);
    const auto store = [&](Words first, Words second, Words* out) MOIETY_INLINE_LAMBDA {
      out[0] = AsWords(hn::InterleaveLower(pairs, hn::BitCast(pairs, first), hn::BitCast(pairs, second)));
      out[stride] =
          AsWords(hn::InterleaveUpper(pairs, hn::BitCast(pairs, first), hn::BitCast(pairs, second)));
    };
    store(hn::InterleaveLower(kWords, blocks[0], blocks[1]),
          hn::InterleaveLower(kWords, blocks[2], blocks[3]), target);
    store(hn::InterleaveUpper(kWords, blocks[0], blocks[1]),
          hn::InterleaveUpper(kWords, blocks[2], blocks[3]), target + 2 * stride);
#endif
  }

#if HWY_TARGET != HWY_SCALAR
  // Loads 16 bytes from every fourth row.
  template <class Tag>
  static HWY_INLINE hn::Vec<Tag> LoadBlocks(Tag tag, const std::byte* const* rows, int offset) {
    constexpr int kHalf = hn::MaxLanes(Tag()) / 2;
    if constexpr (kHalf == 2) {
      return hn::LoadU(tag, reinterpret_cast<const std::uint32_t*>(rows[0] + offset));
    } else {
      const hn::Half<Tag> half;
      return hn::Combine(tag, LoadBlocks(half, rows + kHalf, offset), LoadBlocks(half, rows, offset));
    }
  }
#endif

  const SpanRows& rows;
  int bytes;
};

// The values as an operand: a lane is a column, and a step is a word of kKeys keys.
template <int kKeys>
struct Values {
  using Stored = hwy::UnsignedFromSize<4 / kKeys>;
  static constexpr int kVectorBytes = kLanes * sizeof(Stored);

  int lanes() const { return cols.count; }
  int steps() const { return CeilDiv(rows.count, kKeys); }

  template <int kVectors>
  HWY_INLINE void Pack(int first_lane, Range some, Words* packed, Prefetcher& prefetcher) const {
    const int offset = (cols.first + first_lane) * sizeof(Stored);
    const int bytes = (cols.count - first_lane) * sizeof(Stored);
    for (int step = some.first; step < some.end(); ++step, packed += kVectors) {
      prefetcher.Advance(kVectors * kPackWork);
      const std::byte* const* keys = rows.at + step * kKeys;
      if (HWY_LIKELY(bytes >= kVectors * kVectorBytes)) {
        Interleave<kVectors>(keys, offset, packed);
      } else {
        Interleave<kVectors>(PaddedRows<kKeys, kVectors * kVectorBytes>(keys, offset, bytes).at, 0, packed);
      }
    }
  }

  template <int kVectors>
  static HWY_INLINE void Interleave(const std::byte* const* rows, int offset, Words* target) {
    Words words[kVectors];
    MOIETY_UNROLL for (int i = 0; i < kKeys * kVectors; ++i) {
      const int key = i / kVectors;
      const int v = i % kVectors;
      const auto stored =
          hn::LoadU(kAs<Stored>, reinterpret_cast<const Stored*>(rows[key] + offset) + v * kLanes);
      if constexpr (kKeys == 1) {
        words[v] = stored;
      } else {
        const Words wide = hn::PromoteTo(kWords, stored);
        words[v] = key == 0 ? wide : words[v] | hn::ShiftLeftSame(wide, 32 / kKeys * key);
      }
    }
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) target[v] = words[v];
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
  for (int key = 0; key < padded; key += kLanes) {
    Floats score = LoadFloats(scores + key) * hn::Set(kF32, scale);
    if (HWY_UNLIKELY(key < visible.first || key + kLanes > visible.end())) {
      const auto is_before = [&](int end) MOIETY_INLINE_LAMBDA {
        return hn::FirstN(kF32, std::clamp(end - key, 0, kLanes));
      };
      score = hn::IfThenElse(hn::AndNot(is_before(visible.first), is_before(visible.end())), score,
                             hn::Set(kF32, 2 * kNoScore));
    }
    hn::StoreU(score, kF32, scores + key);
    largest = hn::Max(largest, score);
  }
  largest = hn::MaxOfLanes(kF32, largest);
  Floats sum = hn::Zero(kF32);
  for (int key = 0; key < padded; key += kLanes) {
    const Floats weight = ExpNonPositive(LoadFloats(scores + key) - largest);
    sum += weight;
    if constexpr (kType == InputType::kBF16) {
      hn::StoreU(RoundToBF16(weight), kAs<std::uint16_t>, reinterpret_cast<std::uint16_t*>(scores) + key);
    } else {
      hn::StoreU(weight, kF32, scores + key);
    }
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
