// What the GEMM kernels share: the addresses of a register tile's weights, and the loop over tiles.
#if defined(MOIETY_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOIETY_TILE_INL_H
#undef MOIETY_TILE_INL_H
#else
#define MOIETY_TILE_INL_H
#endif

#include <bit>

#include "ops/cpu/kernels.h"
#include "ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {

// A packed matrix, with the sizes that the inner loops need computed in advance.
struct Panels {
  Panels(const Matrix& weights, const InputForm& form)
      : data(weights.data.address()),
        bytes(weights.panel_bytes()),
        count(weights.panels()),
        steps(form.steps),
        group_steps(HasScales(weights.encoding) ? weights.group_cols / kStepCols : form.steps),
        header_bytes(weights.header_bytes()),
        scale_type(weights.scale_type) {}

  const std::byte* data;
  std::int64_t bytes;
  int count;
  int steps;
  int group_steps;
  int header_bytes;
  DType scale_type;
};

// A tile's share in prefetching the next strip. Of several tiles that pass over a strip only the first would
// wait for memory, which would then idle during the others. So each fetches a part of what comes next.
struct PrefetchShare {
  std::int64_t distance = 0;  // From the start of a panel to the start of the share. 0 for no share.
  int pace = kLineBytes;      // The bytes to move on for each line that the tile reads.
};

// The shortest tiles take no share. Decode is made of them, and is quicker if the compiler knows the pace.
constexpr bool TakesPrefetchShare(int rows) { return rows > 2; }

// The operands of a register tile: a few staged rows, and some vectors of neighbouring outputs.
struct Tile {
  const std::byte* x;
  int first_output;
  FloatRows out;
  PrefetchShare prefetch;

  PrefetchShare PrefetchFor(int rows) const { return TakesPrefetchShare(rows) ? prefetch : PrefetchShare(); }
};

// The addresses of the weights for each vector of a tile's outputs.
template <int kVectors>
class Columns {
 public:
  HWY_INLINE Columns(const Panels& panels, int first_output, PrefetchShare share)
      : panel_bytes_(panels.bytes),
        share_(share),
        first_row_(kVectors * kLanes < kPanelRows ? first_output % kPanelRows : 0) {
    // Past the matrix's end, the last panel is computed again.
    for (int i = 0; i < kPanels; ++i) {
      panels_[i] = panels.data + std::min(first_output / kPanelRows + i, panels.count - 1) * panels.bytes;
    }
  }

  // Returns the vector's first element within the line, or the header's array, at `offset`.
  template <class T>
  HWY_INLINE const T* At(int vector, std::int64_t offset) const {
    return reinterpret_cast<const T*>(panels_[vector * kLanes / kPanelRows] + offset) + first_row_ +
           vector * kLanes % kPanelRows;
  }

  // Aims the prefetches for the lines from `offset` on. A tile without a share fetches its own weights, and
  // near the end of a panel those of the next tile.
  HWY_INLINE void AimPrefetches(std::int64_t offset) {
    const std::int64_t lead = kAhead + (offset < panel_bytes_ - kAhead ? 0 : (kPanels - 1) * panel_bytes_);
    prefetched_ = share_.distance == 0 ? offset + lead : share_.distance + offset * share_.pace / kLineBytes;
  }

  // Prefetches once for each panel. It goes with the reading of one line.
  HWY_INLINE void Prefetch() {
    MOIETY_UNROLL for (const std::byte* panel : panels_)
        __builtin_prefetch(panel + prefetched_, 0, /*into L2*/ 2);
    prefetched_ += share_.pace;
  }

  HWY_INLINE void LoadScales(std::int64_t offset, DType type, Floats (&scales)[kVectors]) const {
    if (type == DType::kBF16) return Load<std::uint16_t>(offset, scales);
    type == DType::kF16 ? Load<hwy::float16_t>(offset, scales) : Load<float>(offset, scales);
  }

 private:
  static constexpr int kPanels = CeilDiv(kVectors * kLanes, kPanelRows);
  // The prefetch distance is 8 KiB, summed over the panels. The hardware prefetcher stops at page boundaries
  // and starts slowly, which shows on panels of a few pages.
  static constexpr int kAhead = 8192 / kPanels;

  template <class T>
  HWY_INLINE void Load(std::int64_t offset, Floats (&scales)[kVectors]) const {
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = LoadFloats(At<T>(v, offset));
  }

  const std::byte* panels_[kPanels];
  std::int64_t panel_bytes_;
  PrefetchShare share_;
  std::int64_t prefetched_ = 0;  // The offset of the next prefetch.
  int first_row_;
};

// Runs a kernel along a strip, up to `end`. The kernel has kVectors, its width, and Run(panels, tile).
template <class Kernel, class AnyPanels>
HWY_INLINE void RunUpTo(int end, const AnyPanels& panels, Tile& tile) {
  for (; tile.first_output < end; tile.first_output += Kernel::kVectors * kLanes) {
    Kernel::Run(panels, tile);
    tile.out.data += Kernel::kVectors * kLanes;
  }
}

// Runs Kernel<rows> along a strip, and Kernel<rows>::Narrow along any rest that is too narrow for it.
template <template <int> class Kernel, int kTileRows, int kRows = 1, class AnyPanels>
void MultiplyStrip(int rows, const AnyPanels& panels, Tile tile, int outputs) {
  if (rows == kRows) {
    using Narrow = typename Kernel<kRows>::Narrow;
    static_assert(Narrow::kVectors * kLanes <= NarrowestStrip(kRows));
    const int end = tile.first_output + outputs;
    RunUpTo<Kernel<kRows>>(end - (Kernel<kRows>::kVectors - Narrow::kVectors) * kLanes, panels, tile);
    if constexpr (Narrow::kVectors < Kernel<kRows>::kVectors) RunUpTo<Narrow>(end, panels, tile);
  } else if constexpr (kRows < kTileRows) {
    MultiplyStrip<Kernel, kTileRows, (kRows < kShortTileRows ? kRows + 1 : kTileRows)>(rows, panels, tile,
                                                                                       outputs);
  }
}

// A Product::multiply that is made of such kernels, up to kTileRows high.
template <template <int> class Kernel, int kTileRows, class AnyPanels>
void MultiplyTiles(const StagedRows& x, const Matrix& weights, Range outputs, FloatRows out,
                   const std::byte* next_weights) {
  const AnyPanels panels(weights, x.form);
  int shares = 0;
  if (x.rows > kShortTileRows && next_weights != nullptr)
    x.ForEachTile([&](Range rows) { shares += TakesPrefetchShare(rows.count) ? 1 : 0; });
  for (int done = 0; done < outputs.count; done += kStripOutputs) {
    int share = 0;
    x.ForEachTile([&](Range rows) HWY_ATTR {
      Tile tile{x.TileData(rows), outputs.first + done, {out[rows.first] + done, out.stride}};
      if (shares > 1 && TakesPrefetchShare(rows.count)) {
        const std::int64_t distance = std::bit_cast<std::intptr_t>(next_weights) -
                                      std::bit_cast<std::intptr_t>(PanelOf(weights, outputs.first));
        tile.prefetch = {distance + share++ * panels.bytes / shares, CeilDiv(kLineBytes, shares)};
      }
      MultiplyStrip<Kernel, kTileRows>(rows.count, panels, tile,
                                       std::min(kStripOutputs, outputs.count - done));
    });
  }
}

}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
