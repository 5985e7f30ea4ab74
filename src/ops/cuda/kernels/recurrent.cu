// The kernels that advance a state: the short convolution, the delta rule with its decays, and pooling.

#include "ops/cuda/kernels/functions.cuh"
#include "ops/cuda/kernels/recurrent.h"

namespace moiety::cuda {
namespace {

MOIETY_DEVICE int OwnPiece(const StateArgs& state) { return Block() % state.shape.pieces; }
MOIETY_DEVICE int OwnSegmentIndex(const StateArgs& state) { return Block() / state.shape.pieces; }
MOIETY_DEVICE StateSegment OwnSegment(const StateArgs& state) {
  return state.segments.address()[OwnSegmentIndex(state)];
}
MOIETY_DEVICE int Slab() { return static_cast<int>(blockIdx.y); }
MOIETY_DEVICE int Slabs() { return static_cast<int>(gridDim.y); }

// Returns the block's piece of the state in a slot.
MOIETY_DEVICE float* PieceIn(const StateArgs& state, int slot) {
  const auto per_block = static_cast<int>(state.block_bytes / state.shape.piece_bytes());
  const int index = state.first_piece + OwnPiece(state);
  const std::int32_t block = state.blocks.address()[slot + index / per_block];
  return As(state.pool.address() + block * state.block_bytes + index % per_block * state.shape.piece_bytes());
}

// Returns the block's piece of the state before a segment, or null if that is zeros.
MOIETY_DEVICE const float* SourceOf(const StateArgs& state, const StateSegment& segment) {
  return segment.first_position == 0 ? nullptr : PieceIn(state, segment.source);
}

// Calls body(segment) for each segment, in order, of the chain that this block leads, if it leads one.
template <class Body>
MOIETY_DEVICE void ForEachInChain(const StateArgs& state, const Body& body) {
  const StateSegment* segments = state.segments.address();
  int index = OwnSegmentIndex(state);
  if (Slab() != 0 || segments[index].continues != 0) return;
  do {
    const StateSegment segment = segments[index];
    body(segment);
  } while (++index < state.segments.size() && segments[index].continues != 0);
}

// Writes one channel of a segment's row, from input(row) of the same segment.
template <class Input>
MOIETY_DEVICE void ConvolveRow(const ConvolveArgs& args, const StateSegment& segment, int row, int channel,
                               const Input& input) {
  float sum = 0;
  for (int tap = 0; tap < args.taps.rows; ++tap) {
    const float weight = LoadConstant<float>(As(args.taps.At(tap)) + channel);
    sum = fmaf(input(row - (args.taps.rows - 1 - tap) * args.dilation), weight, sum);
  }
  As(args.out.At(segment.first_row + row))[channel] = sum * Sigmoid(sum);
}

// Four floats, which one instruction reads from shared memory.
struct alignas(16) Quad {
  float of[4];
};

// One thread's part of a strip of the delta rule's state, in registers: one value column, and 32 key columns.
// The threads of a value column are in one warp, so a position needs no barrier.
template <int kThreads>
class DeltaStrip {
 public:
  MOIETY_DEVICE explicit DeltaStrip(const DeltaArgs& args)
      : args_(args),
        head_(OwnPiece(args.state) / CeilDiv(args.values.cols, kCols)),
        first_col_(OwnPiece(args.state) % CeilDiv(args.values.cols, kCols) * kCols) {}

  MOIETY_DEVICE void Read(const float* source) {
    MOIETY_UNROLL
    for (int i = 0; i < kOwnKeys; ++i)
      state_[i] = source != nullptr && KeyCol(i) < args_.keys.cols ? source[KeyCol(i) * kCols + Col()] : 0.0F;
  }

  MOIETY_DEVICE void Write(float* target) const {
    MOIETY_UNROLL
    for (int i = 0; i < kOwnKeys; ++i) {
      if (KeyCol(i) < args_.keys.cols) target[KeyCol(i) * kCols + Col()] = state_[i];
    }
  }

  // Takes the state through consecutive rows. A tile's inputs are loaded while the one before is computed.
  MOIETY_DEVICE void Advance(int first_row, int end_row) {
    auto& tile = Shared<Tile>();
    Fetched next = Fetch(first_row, end_row);
    for (int first = first_row; first < end_row; first += kTileRows) {
      __syncthreads();
      Stage(next, tile);
      __syncthreads();
      next = Fetch(first + kTileRows, end_row);
      MOIETY_NO_UNROLL
      for (int row = first; row < min(first + kTileRows, end_row); ++row) {
        const float output = Step(tile.rows[row - first]);
        if (Part() == 0 && first_col_ + Col() < args_.values.cols)
          As(args_.out.At(row, head_))[first_col_ + Col()] = output;
      }
    }
  }

 private:
  static constexpr int kCols = DeltaInputs::kStripCols;
  static constexpr int kParts = kThreads / kCols;  // The threads that share a value column.
  static constexpr int kOwnKeys = kThreads / kParts;
  static constexpr int kWarpCols = kWarp / kParts;
  static constexpr int kTileRows = kThreads > 128 ? 2 : 8;  // What the registers have room for.

  // One position's inputs, padded with zeros.
  struct Row {
    Quad queries[kThreads / 4];
    Quad keys[kThreads / 4];
    Quad decays[kThreads / 4];
    float values[kCols + 1];  // The last is beta.
  };
  struct Tile {
    Row rows[kTileRows];
  };
  // The column of a tile that has the thread's own index.
  struct Fetched {
    float queries[kTileRows];
    float keys[kTileRows];
    float decays[kTileRows];
    float values[kTileRows];
  };

  static MOIETY_DEVICE int Col() { return Warp() * kWarpCols + Lane() % kWarpCols; }
  static MOIETY_DEVICE int Part() { return Lane() / kWarpCols; }
  // The parts take turns by quads, so that they read different banks of shared memory.
  static MOIETY_DEVICE int QuadOf(int i) { return i / 4 * kParts + Part(); }
  static MOIETY_DEVICE int KeyCol(int i) { return QuadOf(i) * 4 + i % 4; }

  static MOIETY_DEVICE float Total(const Quad& sums) {
    return AcrossLanes<kWarpCols, kWarp>((sums.of[0] + sums.of[1]) + (sums.of[2] + sums.of[3]), Plus());
  }

  MOIETY_DEVICE Fetched Fetch(int first_row, int end_row) const {
    const int key_head = head_ / (args_.values.heads / args_.keys.heads);
    const bool has_key = Thread() < args_.keys.cols;
    const bool has_beta = Thread() == kCols;
    const bool has_value = Thread() < min(kCols, args_.values.cols - first_col_);
    Fetched fetched{};
    MOIETY_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      const int row = first_row + i;
      if (row >= end_row) break;
      if (has_key) {
        fetched.queries[i] = As(args_.queries.At(row, key_head))[Thread()];
        fetched.keys[i] = As(args_.keys.At(row, key_head))[Thread()];
        fetched.decays[i] = As(args_.decays.At(row, head_))[args_.decays.cols > 1 ? Thread() : 0];
      }
      // One load serves both, since a second one into the same register would wait for the first.
      const float* value = has_beta ? As(args_.betas.At(row)) + head_
                                    : As(args_.values.At(row, head_)) + first_col_ + Thread();
      if (has_value || has_beta) fetched.values[i] = *value;
    }
    return fetched;
  }

  static MOIETY_DEVICE void Stage(const Fetched& fetched, Tile& tile) {
    MOIETY_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      Row& row = tile.rows[i];
      row.queries[Thread() / 4].of[Thread() % 4] = fetched.queries[i];
      row.keys[Thread() / 4].of[Thread() % 4] = fetched.keys[i];
      row.decays[Thread() / 4].of[Thread() % 4] = fetched.decays[i];
      if (Thread() <= kCols) row.values[Thread()] = fetched.values[i];
    }
  }

  // Advances by one position, and returns the column's output. Four sums at a time hide the FMA's latency.
  MOIETY_DEVICE float Step(const Row& row) {
    Quad recalled{};
    MOIETY_UNROLL
    for (int i = 0; i < kOwnKeys; i += 4) {
      const Quad decays = row.decays[QuadOf(i)];
      const Quad keys = row.keys[QuadOf(i)];
      MOIETY_UNROLL
      for (int j = 0; j < 4; ++j) {
        state_[i + j] *= decays.of[j];
        recalled.of[j] = fmaf(keys.of[j], state_[i + j], recalled.of[j]);
      }
    }
    const float delta = (row.values[Col()] - Total(recalled)) * row.values[kCols];
    Quad output{};
    MOIETY_UNROLL
    for (int i = 0; i < kOwnKeys; i += 4) {
      const Quad keys = row.keys[QuadOf(i)];
      const Quad queries = row.queries[QuadOf(i)];
      MOIETY_UNROLL
      for (int j = 0; j < 4; ++j) {
        state_[i + j] = fmaf(keys.of[j], delta, state_[i + j]);
        output.of[j] = fmaf(queries.of[j], state_[i + j], output.of[j]);
      }
    }
    return Total(output);
  }

  const DeltaArgs& args_;
  int head_;
  int first_col_;
  float state_[kOwnKeys];
};

template <class Args>
MOIETY_DEVICE void AdvanceStrip(const Args& args) {
  DeltaStrip<Args::kKernel.threads> strip(args);
  ForEachInChain(args.state, [&](const StateSegment& segment) {
    if (segment.continues == 0) strip.Read(SourceOf(args.state, segment));
    strip.Advance(segment.first_row, segment.first_row + segment.rows);
    strip.Write(PieceIn(args.state, segment.target));
  });
}

// One column of a group's online softmax.
struct OnlineSoftmax {
  MOIETY_DEVICE void Add(float logit, float value) {
    const float before = sum == 0 ? logit : largest;
    largest = fmaxf(before, logit);
    const float kept = expf(before - largest);
    const float weight = expf(logit - largest);
    sum = fmaf(sum, kept, weight);
    weighted = fmaf(value, weight, weighted * kept);
  }

  float largest = 0;
  float sum = 0;
  float weighted = 0;
};

// Returns the distance between the rows of a stored softmax. A state has three for each open group.
MOIETY_DEVICE int SoftmaxStride(const StorePooledArgs& args) { return RoundUp(args.cols, 16); }

// Returns one column of a group's softmax at the end of a segment. Only a group that is open at the segment's
// start reads `source`.
MOIETY_DEVICE OnlineSoftmax Pool(const StorePooledArgs& args, const StateSegment& segment,
                                 const float* source, int group, int col) {
  OnlineSoftmax softmax;
  if (const int open = group - segment.first_position / args.ratio;
      source != nullptr && open < args.open_groups) {
    const int stride = SoftmaxStride(args);
    const float* stored = source + 3 * open * stride + col;
    softmax = {stored[0], stored[stride], stored[2 * stride]};
  }
  // With overlap, the group before gives the first halves of its rows, and the group itself the second.
  for (int half = 0; half < args.open_groups; ++half) {
    const int start = (group + half + 1 - args.open_groups) * args.ratio;
    const int end = min(start + args.ratio, segment.first_position + segment.rows);
    const int at = half * args.cols + col;
    for (int position = max(start, segment.first_position); position < end; ++position) {
      const int row = segment.first_row + position - segment.first_position;
      const float logit =
          args.logits.cols == 0 ? 0.0F : As(args.logits.At(row))[at] + As(args.bias.At(position - start))[at];
      softmax.Add(logit, As(args.values.At(row))[at]);
    }
  }
  return softmax;
}

struct PooledEntry {
  float of[StorePooledArgs::kMaxCols];
};

// Writes the entry of a group that ends in the segment. All threads of the block must call it.
MOIETY_DEVICE void StoreEntry(const StorePooledArgs& args, const StateSegment& segment, const float* source,
                              int group) {
  float* entry = Shared<PooledEntry>().of;
  float squares = 0;
  for (int col = Thread(); col < args.cols; col += Threads()) {
    const OnlineSoftmax softmax = Pool(args, segment, source, group, col);
    entry[col] = softmax.weighted / softmax.sum;
    squares = fmaf(entry[col], entry[col], squares);
  }
  if (args.gain != nullptr) {
    const float scale = InverseRms(AcrossBlock(squares, Plus()), args.cols, args.epsilon);
    for (int col = Thread(); col < args.cols; col += Threads())
      entry[col] = entry[col] * scale * args.gain[col];
  }
  __syncthreads();
  for (int j = Thread(); j < args.frequencies.cols; j += Threads()) {
    const float angle = static_cast<float>(group * args.ratio) * As(args.frequencies.data)[j];
    RotatePair(entry + args.first_rotated_col, args.style, args.frequencies.cols, j,
               args.amplitude * cosf(angle), args.amplitude * sinf(angle));
  }
  __syncthreads();
  const int last = (group + 1) * args.ratio - 1;
  std::byte* row = args.cache.At(last % kPageTokens / args.ratio) +
                   args.pages[segment.first_page + last / kPageTokens] * args.page_bytes;
  for (int col = Thread(); col < args.cols; col += Threads())
    Store(entry[col] * args.inverse_scale, row, args.cache.dtype, col);
}

// Returns the first group that is not complete after a segment.
MOIETY_DEVICE int EndGroup(const StorePooledArgs& args, const StateSegment& segment) {
  return (segment.first_position + segment.rows) / args.ratio;
}

}  // namespace

// A thread has one channel. Only a segment's first `history` rows reach back into the state.
MOIETY_KERNEL(Convolve) {
  const int history = (args.taps.rows - 1) * args.dilation;
  const int stride = args.piece_channels;
  const int channel = OwnPiece(args.state) * stride + Thread();
  if (channel >= args.x.cols) return;
  const auto x = [&](int row) { return LoadConstant<float>(As(args.x.At(row)) + channel); };

  ForEachInChain(args.state, [&](const StateSegment& segment) {
    const float* source = SourceOf(args.state, segment);
    const auto input = [&](int row) {
      if (row >= 0) return x(segment.first_row + row);
      return source != nullptr ? source[(history + row) * stride + Thread()] : 0.0F;
    };
    for (int row = 0; row < min(history, segment.rows); ++row)
      ConvolveRow(args, segment, row, channel, input);
    float* target = PieceIn(args.state, segment.target);
    for (int i = 0; i < history; ++i) target[i * stride + Thread()] = input(segment.rows - history + i);
  });

  constexpr int kTileRows = ConvolveArgs::kTileRows;
  const StateSegment own = OwnSegment(args.state);
  for (int first = history + Slab() * kTileRows; first < own.rows; first += Slabs() * kTileRows) {
    for (int row = first; row < min(first + kTileRows, own.rows); ++row)
      ConvolveRow(args, own, row, channel, [&](int earlier) { return x(own.first_row + earlier); });
  }
}

MOIETY_KERNEL(Decays) {
  ForEachValue(args.logits.rows, 1, args.logits.cols, [&](int row, int, int col) {
    float& logit = As(args.logits.At(row))[col];
    const float x = logit + args.bias[col];
    const float rate = args.rates[col];
    logit = expf(args.is_bounded ? args.lower_bound * Sigmoid(rate * x) : -rate * Softplus(x));
  });
}

MOIETY_KERNEL(DeltaRule) { AdvanceStrip(args); }
MOIETY_KERNEL(WideDeltaRule) { AdvanceStrip(args); }

// A thread has every 256th column. Only the groups that are open at a segment's start depend on the state.
MOIETY_KERNEL(StorePooled) {
  ForEachInChain(args.state, [&](const StateSegment& segment) {
    const float* source = SourceOf(args.state, segment);
    const int first = segment.first_position / args.ratio;
    const int end = EndGroup(args, segment);
    for (int group = first; group < min(first + args.open_groups, end) && segment.replays == 0; ++group)
      StoreEntry(args, segment, source, group);
    // A group's place in the state only ever falls, so in this order none is overwritten before it is read.
    const int stride = SoftmaxStride(args);
    float* target = PieceIn(args.state, segment.target);
    for (int open = 0; open < args.open_groups; ++open, target += 3 * stride) {
      for (int col = Thread(); col < args.cols; col += Threads()) {
        const OnlineSoftmax softmax = Pool(args, segment, source, end + open, col);
        target[col] = softmax.largest;
        target[stride + col] = softmax.sum;
        target[2 * stride + col] = softmax.weighted;
      }
    }
  });

  const StateSegment own = OwnSegment(args.state);
  if (own.replays != 0) return;
  for (int group = own.first_position / args.ratio + args.open_groups + Slab(); group < EndGroup(args, own);
       group += Slabs())
    StoreEntry(args, own, nullptr, group);
}

}  // namespace moiety::cuda
