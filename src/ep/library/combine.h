#pragma once

#include <cstdint>
#include <vector>

#include "ep/library/dispatch.h"

namespace moiety::ep {

// The head of a combine's message: what all ranks must agree on.
struct CombineHead {
  std::uint64_t dispatch = 0;  // As the sender numbers its dispatches.
  Element element = Element::kBF16;
  std::int32_t hidden = 0;
  std::int32_t weight_cols = 0;
  Reduction reduction = Reduction::kByRank;

  bool operator==(const CombineHead&) const = default;
};

// The state of one combine: which rows make up each token's sum, and where the sums go. A rank's results for
// one owner come in blocks: one per local expert for kByExpert, and otherwise a single one.
struct CombineState {
  // One row of a token's sum: row `index` of block `block` from `rank`.
  struct Term {
    std::int32_t rank;
    std::int32_t block;
    std::int32_t index;
    float weight;
  };

  CombineHead head;
  std::uint64_t connection = 0;
  std::uint64_t number = 0;
  int blocks = 0;
  std::vector<std::optional<std::uint64_t>> dispatches;  // DispatchState::numbers.
  std::vector<Term> terms;
  std::vector<std::int64_t> term_ends;      // By token.
  std::vector<std::int32_t> expected_rows;  // [ranks][blocks]
  std::vector<const std::byte*> borrowed;   // This rank's own blocks, if they were not copied.
  Bytes out;
  std::span<float> out_weights;
  std::vector<ConstBytes> biases;
};

// Returns the part of the channel's outbox that peers can read results from in place.
Bytes ResultsInPlace(const DispatchState& dispatch, Element element, int hidden, const Channel& channel);

// Checks the caller's arguments, and works out each token's sum.
void PrepareCombine(const DispatchState& dispatch, const Results& results, CombineState& state);
void SendCombine(const DispatchState& dispatch, const Results& results,
                 const std::shared_ptr<CombineState>& state, Channel& channel, const Peers& peers);
void ReceiveCombine(const CombineState& state, Channel& channel, const Peers& peers);

}  // namespace moiety::ep
