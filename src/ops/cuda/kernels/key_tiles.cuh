#pragma once

#include "ops/cuda/kernels/fragments.cuh"
#include "ops/cuda/kernels/spans.cuh"

// The pipeline that brings tiles of cached rows into shared memory, as BF16.

namespace moiety::cuda {

// A block's stream of tiles, each in one part or two. While the block works on one part, the next is on its
// way. All threads must make each call. locate(key) returns the address of a key's row.
template <class Shape, class Locate>
class KeyTiles {
 public:
  using Memory = TileMemory<Shape>;
  using Order = TileOrder<Shape::kKeys>;

  // `order` must have a tile.
  MOIETY_DEVICE KeyTiles(const RowParts& parts, DType dtype, const Order& order, const Locate& locate)
      : parts_(parts), dtype_(dtype), order_(order), locate_(locate), tile_(order.First()) {
    ListRows();
    __syncthreads();
    StartCopy();
  }

  // Returns the planes that the cache's type needs.
  MOIETY_DEVICE int planes() const { return dtype_ == DType::kF32 ? Shape::kKeyPlanes : 1; }

  // Returns the next part, which is valid until the next call. It is padded with zeros to whole steps.
  MOIETY_DEVICE const std::byte* Next() {
    WaitForCopies<0>();
    __syncthreads();
    const std::byte* part = memory().tiles;
    if (dtype_ == DType::kBF16) {
      part += target_;
      target_ ^= Memory::kSecondTile;
    } else {
      Convert();
      __syncthreads();
    }
    if (tile_ != kNoTile) StartCopy();
    return part;
  }

 private:
  // Eight threads take 128 consecutive bytes of a row: a cache line, and all the banks.
  static constexpr int kPieceBytes = 16;
  static constexpr int kRowCopiers = 8;
  static constexpr int kPassBytes = kRowCopiers * kPieceBytes;
  static constexpr int kRowsAtOnce = Shape::kWarps * kWarp / kRowCopiers;

  static MOIETY_DEVICE Memory& memory() { return LargeShared<Memory>(); }
  static MOIETY_DEVICE int OwnByte() { return Thread() % kRowCopiers * kPieceBytes; }

  // Keys outside the order's range repeat its nearest. Their own memory may hold any bits, and a weight of 0
  // does not cancel a NaN.
  MOIETY_DEVICE void ListRows() {
    if (Thread() >= Shape::kKeys) return;
    memory().rows[list_][Thread()] =
        locate_(min(max(tile_ + Thread(), order_.keys.first), order_.keys.end() - 1));
  }

  MOIETY_DEVICE void StartCopy() {
    const Range cols = is_second_ ? parts_.second : parts_.first;
    const int size = dtype_ == DType::kF32 ? 4 : dtype_ == DType::kBF16 ? 2 : 1;
    const int stride = dtype_ == DType::kBF16 ? Memory::kRowBytes : Memory::kCachedRowBytes;
    padded_bytes_ = RoundUp(cols.count, kKeyStepCols) * size;
    if (parts_.is_aligned) {
      CopyPieces(cols.first * size, stride);
    } else {
      CopyBytes({cols.first * size, cols.count * size}, stride);
    }
    is_second_ = !is_second_ && parts_.second.count > 0;
    if (is_second_) return;
    tile_ = order_.After(tile_);
    list_ ^= 1;
    if (tile_ != kNoTile) ListRows();
  }

  MOIETY_DEVICE void CopyPieces(int first_byte, int stride) const {
    constexpr int kLines = Memory::kCachedRowBytes / kPassBytes;
    // A thread reads several addresses before it starts their copies. More would take too many registers.
    constexpr int kBatch = std::min(CeilDiv(Shape::kKeys, kRowsAtOnce), 4);
    MOIETY_NO_UNROLL
    for (int row = Thread() / kRowCopiers; row < Shape::kKeys; row += kBatch * kRowsAtOnce) {
      const std::byte* sources[kBatch];
      MOIETY_UNROLL
      for (int i = 0; i < kBatch; ++i) sources[i] = memory().rows[list_][row + i * kRowsAtOnce];
      MOIETY_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const std::byte* source = sources[i] + static_cast<unsigned>(first_byte + OwnByte());
        std::byte* target = memory().tiles + target_ + (row + i * kRowsAtOnce) * stride + OwnByte();
        MOIETY_UNROLL
        for (int at = 0; at < kLines * kPassBytes; at += kPassBytes) {
          if (at < padded_bytes_ - OwnByte()) CopyAsync(target + at, source + at);
        }
      }
    }
    CommitCopies();
  }

  // The copy for rows of odd sizes, which only toy models have.
  MOIETY_DEVICE void CopyBytes(Range bytes, int stride) const {
    MOIETY_NO_UNROLL
    for (int row = Warp(); row < Shape::kKeys; row += Shape::kWarps) {
      const std::byte* source = memory().rows[list_][row] + bytes.first;
      MOIETY_NO_UNROLL
      for (int i = Lane(); i < padded_bytes_; i += kWarp)
        memory().tiles[target_ + row * stride + i] = i < bytes.count ? source[i] : std::byte{0};
    }
  }

  // Converts the FP8 or fp32 rows of the second tile to planes in the first.
  MOIETY_DEVICE void Convert() const {
    MOIETY_NO_UNROLL
    for (int row = Thread() / kRowCopiers; row < Shape::kKeys; row += kRowsAtOnce) {
      const std::byte* source = memory().tiles + Memory::kSecondTile + row * Memory::kCachedRowBytes;
      std::byte* target = memory().tiles + row * Memory::kRowBytes;
      if (Shape::kKeyPlanes > 1 && dtype_ == DType::kF32) {
        MOIETY_NO_UNROLL
        for (int at = OwnByte(); at < padded_bytes_; at += kPassBytes)
          SplitFloats(*As<uint4>(source + at), target + at / 2);
      } else {
        MOIETY_NO_UNROLL
        for (int at = OwnByte(); at < padded_bytes_; at += kPassBytes) {
          const uint4 codes = *As<uint4>(source + at);
          As<uint4>(target + 2 * at)[0] = WidenCodes(codes.x, codes.y);
          As<uint4>(target + 2 * at)[1] = WidenCodes(codes.z, codes.w);
        }
      }
    }
  }

  static MOIETY_DEVICE void SplitFloats(uint4 bits, std::byte* target) {
    float of[] = {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
                  __uint_as_float(bits.w)};
    MOIETY_UNROLL
    for (int plane = 0; plane < Shape::kKeyPlanes; ++plane)
      *As<uint2>(target + plane * Memory::kPlaneBytes) = {TakePlane(of[0], of[1]), TakePlane(of[2], of[3])};
  }

  // Widens eight E4M3 codes exactly: puts their fields into BF16's, and multiplies by 2^120 to mend the
  // exponent's bias.
  static MOIETY_DEVICE uint4 WidenCodes(std::uint32_t low, std::uint32_t high) {
    const auto pair = [](std::uint32_t codes, std::uint32_t selectors) {
      const std::uint32_t spread = __byte_perm(codes, 0, selectors);
      return FmaPairs((spread & 0x80008000) | (spread >> 4 & 0x07F007F0), 0x7B807B80, 0x80008000);
    };
    return {pair(low, 0x1404), pair(low, 0x3424), pair(high, 0x1404), pair(high, 0x3424)};
  }

  const RowParts& parts_;
  DType dtype_;
  const Order& order_;
  const Locate& locate_;
  // The part to copy next.
  int tile_;
  bool is_second_ = false;
  int list_ = 0;
  // The part on its way: its offset in shared memory, and the length of its rows.
  int target_ = Memory::kSecondTile;
  int padded_bytes_ = 0;
};

}  // namespace moiety::cuda
