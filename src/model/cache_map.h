#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/cache_layout.h"
#include "ops/recurrent.h"

// What a rank's layers keep between steps, and where in the cache's blocks it lies.

namespace moiety {

// One thing that a layer keeps: pages of entries, a state, or the inputs that advance a state.
struct CacheSpec {
  // `shape` lacks its memory. A `window` of 0 keeps every position.
  static CacheSpec Pages(const KvCache& shape, int window = 0) {
    return {window > 0 ? CacheKind::kWindow : CacheKind::kFull, window, shape};
  }
  static CacheSpec State(StateShape shape) { return {.kind = CacheKind::kState, .state = shape}; }
  static CacheSpec DraftInputs(int cols) { return {CacheKind::kDraftInputs, 0, {.key_cols = cols}}; }

  int cols() const { return std::max(pages.key_cols, pages.value_offset + pages.value_cols); }

  CacheKind kind = CacheKind::kFull;
  int window = 0;
  KvCache pages;
  StateShape state;
};

// The index of a spec among a rank's.
using CacheId = int;

// The specs that a rank's layers declare as they load.
class CacheSpecs {
 public:
  CacheId Add(const CacheSpec& spec) {
    specs_.push_back(spec);
    return Count(specs_) - 1;
  }
  std::span<const CacheSpec> all() const { return specs_; }

 private:
  std::vector<CacheSpec> specs_;
};

// Returns the layout, with no blocks yet, for the specs of all of a model's layers. A block is sized to hold
// one page of the first group, which is the one that grows with the context.
CacheLayout GroupCaches(const CacheSpecs& specs, DType dtype);

// The places of one rank's specs in the blocks of their groups. Every rank has the same number of blocks, and
// makes them as small as its own layers allow.
struct CacheMap {
  CacheMap(const CacheSpecs& specs, DType dtype, const CacheLayout& layout);

  struct Place {
    int group = 0;
    // For pages: which of a page's blocks, and where in it.
    int block = 0;
    std::int64_t offset = 0;
    int first_piece = 0;  // For a state, as in StateArgs.
  };

  std::int64_t block_bytes = 0;
  std::vector<Place> places;  // By CacheId.
};

}  // namespace moiety
