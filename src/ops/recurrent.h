#pragma once

#include <cstdint>
#include <optional>

#include "base/arithmetic.h"
#include "base/tensor.h"
#include "ops/attention.h"

// The arguments of the operations that carry a state from one position to the next. A state is fp32 and
// advances one position at a time, so its bits do not depend on how a sequence is cut into segments.

namespace moiety {

// Consecutive positions of one sequence, which take its state from one slot to another.
struct StateSegment {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
  std::int32_t first_position = 0;  // At position 0 the state is zeros, and the source is not read.
  std::int32_t first_page = 0;      // As in AttentionSegment, for StorePooled.
  // Where the two slots' lists of blocks start in `StateArgs::blocks`. They may be the same slot.
  std::int32_t source = 0;
  std::int32_t target = 0;
  std::int32_t continues = 0;  // Whether the source is the target of the segment before.
  // Whether the positions are committed already, so that only the state is written.
  std::int32_t replays = 0;
};

// The size of one operation's state. Its pieces advance independently, and each is contiguous in memory.
struct StateShape {
  int pieces = 0;
  int piece_floats = 0;  // A multiple of 16.

  constexpr std::int64_t piece_bytes() const { return std::int64_t{piece_floats} * sizeof(float); }
};

// One operation's states for the sequences of a batch. A slot is a list of blocks, and each block has room
// for a whole number of pieces. The operation's pieces are those from `first_piece` on.
struct StateArgs {
  DeviceSpan<StateSegment> segments;
  DeviceInts blocks;
  DeviceBytes pool;
  std::int64_t block_bytes = 0;
  StateShape shape;
  int first_piece = 0;
};

// A causal convolution of each channel by itself. Its state is the latest inputs.
struct Convolution {
  static constexpr int kMaxTaps = 16;
  static constexpr int kPieceChannels = 256;

  Tensor taps;  // [taps, channels]. The last one multiplies the present input.
  int dilation = 1;

  int history() const { return (taps.rows() - 1) * dilation; }
  int piece_channels() const {
    return taps.cols() < kPieceChannels ? RoundUp(taps.cols(), 16) : kPieceChannels;
  }
  StateShape state() const { return {CeilDiv(taps.cols(), kPieceChannels), history() * piece_channels()}; }
};

// The parameters that turn logits into the delta rule's decays. With x = logit + bias, a decay is
// exp(-rate * softplus(x)), or with a lower bound, exp(lower_bound * sigmoid(rate * x)).
struct DecayWeights {
  Tensor bias;  // One for each column, as are the rates.
  Tensor rates;
  std::optional<float> lower_bound;
};

// The inputs of the gated delta rule. Each value head has a state S of [key columns, value columns]:
//
//   S = decay * S;   S += key * (beta * (value - S^T key))^T;   output = S^T query
//
// Consecutive value heads share a query and a key.
struct DeltaInputs {
  // The columns of S do not mix, so a piece is a strip of this many. It stays in L1 through a whole prompt.
  static constexpr int kStripCols = 32;

  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor decays;  // For each value head, one (Gated DeltaNet) or one for each key column (KDA).
  Tensor betas;   // [rows, value heads]

  static constexpr StateShape State(int value_heads, int key_cols, int value_cols) {
    return {value_heads * CeilDiv(value_cols, kStripCols), key_cols * kStripCols};
  }
};

// How a compressed cache's entry is made from its group of positions: a mean of their values, in which each
// column has its own softmax of logit + bias for weights. A norm and RoPE at the group's first position
// follow. The state is the online softmax of the unfinished group.
struct Pooling {
  int cols = 0;
  // Whether values and logits are twice as wide. Their second halves are for the position's own group, and
  // their first halves for the next.
  bool overlaps = false;
  Tensor bias;  // [position in the group, columns]. Empty if there are no logits: the mean is a plain one.
  Tensor gain;  // The RMSNorm's. Empty if there is none.
  float epsilon = 0;
  Tensor frequencies;  // Empty if there is no RoPE.
  float amplitude = 1;
  RopeStyle style = RopeStyle::kHalves;
  int first_rotated_col = 0;

  // The online softmax has three rows: the largest logit, the sum of weights, and the weighted sum.
  int softmax_floats() const { return 3 * RoundUp(cols, 16); }
  StateShape state() const { return {1, (overlaps ? 2 : 1) * softmax_floats()}; }
};

}  // namespace moiety
