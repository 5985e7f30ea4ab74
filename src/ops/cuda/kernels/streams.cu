// The kernels for a residual of several streams.

#include "ops/cuda/kernels/functions.cuh"
#include "ops/cuda/kernels/streams.h"

namespace moiety::cuda {
namespace {

// A warp's square matrix of up to kMaxStreams rows. Lane 4 r + c has columns c and c + 4 of row r, and what
// lies outside the matrix is zero.
class MixMatrix {
 public:
  // Takes the softmax of each row of logit(index), and adds epsilon.
  template <class Logit>
  MOIETY_DEVICE MixMatrix(int size, float epsilon, const Logit& logit) : size_(size) {
    MOIETY_UNROLL
    for (int i = 0; i < 2; ++i) of_[i] = Has(i) ? logit(Index(i)) : -Infinity();
    const float largest = AcrossLanes<1, kRowLanes>(fmaxf(of_[0], of_[1]), Larger());
    MOIETY_UNROLL
    for (int i = 0; i < 2; ++i) of_[i] = Has(i) ? expf(of_[i] - largest) : 0.0F;
    NormalizeRows(0);
    MOIETY_UNROLL
    for (int i = 0; i < 2; ++i) of_[i] += Has(i) ? epsilon : 0.0F;
  }

  MOIETY_DEVICE void NormalizeRows(float epsilon) {
    const float sum = AcrossLanes<1, kRowLanes>(of_[0] + of_[1], Plus());
    MOIETY_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (Has(i)) of_[i] /= sum + epsilon;
    }
  }

  MOIETY_DEVICE void NormalizeCols(float epsilon) {
    MOIETY_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (i * kRowLanes >= size_) break;
      const float sum = AcrossLanes<kRowLanes, kWarp>(of_[i], Plus());
      if (Has(i)) of_[i] /= sum + epsilon;
    }
  }

  MOIETY_DEVICE void Write(float* matrix) const {
    MOIETY_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (Has(i)) matrix[Index(i)] = of_[i];
    }
  }

 private:
  static constexpr int kRowLanes = kWarp / kMaxStreams;
  static_assert(2 * kRowLanes == kMaxStreams);

  static MOIETY_DEVICE int Row() { return Lane() / kRowLanes; }
  static MOIETY_DEVICE int Col(int i) { return i * kRowLanes + Lane() % kRowLanes; }
  MOIETY_DEVICE bool Has(int i) const { return Row() < size_ && Col(i) < size_; }
  MOIETY_DEVICE int Index(int i) const { return Row() * size_ + Col(i); }

  int size_;
  float of_[2];
};

// Returns `sum` plus the thread's share of a dot product.
MOIETY_DEVICE float AddProducts(const float* a, const float* b, int count, float sum) {
  for (int col = Thread(); col < count; col += Threads()) sum = fmaf(a[col], b[col], sum);
  return sum;
}

}  // namespace

MOIETY_KERNEL(WeighStreams) {
  const int count = args.streams.heads;
  float squares = 0;
  for (int i = 0; i < count; ++i) {
    const float* stream = As(args.streams.At(Block(), i));
    squares = AddProducts(stream, stream, args.streams.cols, squares);
  }
  const float norm = InverseRms(AcrossBlock(squares, Plus()), count * args.streams.cols, args.norm_epsilon);
  if (Warp() != 0) return;

  float* row = As(args.logits.At(Block()));
  const auto logit = [&](int i) { return row[i] * norm * args.scales[min(i / count, 2)] + args.bias[i]; };
  if (Lane() < min(2 * count, args.logits.cols)) {
    const float gate = Sigmoid(logit(Lane()));
    row[Lane()] = Lane() < count ? gate + args.epsilon : 2 * gate;
  }
  if (args.logits.cols == count) return;
  MixMatrix mix(count, args.epsilon, [&](int i) { return logit(2 * count + i); });
  for (int i = 0; i < args.sinkhorn_iterations; ++i) {
    if (i > 0) mix.NormalizeRows(args.epsilon);
    mix.NormalizeCols(args.epsilon);
  }
  mix.Write(row + 2 * count);
}

MOIETY_KERNEL(MergeStreams) {
  ForEachValue(args.streams.rows, 1, args.streams.cols, [&](int row, int, int col) {
    float sum = 0;
    for (int i = 0; i < args.streams.heads; ++i) {
      const float weight = As(args.weights.At(row, i))[args.weights.cols == 1 ? 0 : col];
      sum = fmaf(As(args.streams.At(row, i))[col], weight, sum);
    }
    As(args.out.At(row))[col] = sum;
  });
}

// A thread reads a column of every stream before it writes any.
MOIETY_KERNEL(WriteStreams) {
  const int count = args.streams.heads;
  ForEachValue(args.x.rows, 1, args.x.cols, [&](int row, int, int col) {
    const bool mixes = args.mix.cols > 0;
    const float x = As(args.x.At(row))[col];
    float before[kMaxStreams];
    MOIETY_UNROLL
    for (int i = 0; i < kMaxStreams; ++i)
      before[i] = mixes && i < count ? As(args.streams.At(row, i))[col] : 0.0F;
    MOIETY_NO_UNROLL
    for (int j = 0; j < count; ++j) {
      float& stream = As(args.streams.At(row, j))[col];
      float sum = mixes ? 0.0F : stream;
      MOIETY_UNROLL
      for (int i = 0; i < kMaxStreams; ++i) {
        if (mixes && i < count) sum = fmaf(before[i], As(args.mix.At(row))[i * count + j], sum);
      }
      stream = fmaf(x, As(args.weights.At(row))[j], sum);
    }
  });
}

MOIETY_KERNEL(ScoreStreams) {
  const int row = Block() / args.streams.heads;
  const int stream = Block() % args.streams.heads;
  const int cols = args.keys.cols;
  const float part = AddProducts(As(args.keys.At(row, stream)), As(args.streams.At(row, stream)), cols, 0);
  const float score = AcrossBlock(part, Plus()) / sqrtf(static_cast<float>(cols));
  const float magnitude = fabsf(score) < 1e-6F ? 1e-6F : fabsf(score);
  if (Thread() == 0) As(args.out.At(row))[stream] = score == 0 ? 0.0F : copysignf(sqrtf(magnitude), score);
}

}  // namespace moiety::cuda
