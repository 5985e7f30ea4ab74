#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/split.h"
#include "model/model_config.h"
#include "moiety/request.h"
#include "ops/attention.h"

namespace moiety {

inline constexpr TokenId kNoToken = -1;

// Many floats, which travel as plain bytes.
struct FloatBlock {
  std::vector<float> values;
};

// Consecutive positions of one sequence, to be computed in one step.
struct Chunk {
  std::vector<TokenId> tokens;
  int first_position = 0;
  int prompt_len = 0;               // Later positions are computed as generated ones.
  std::vector<std::int32_t> pages;  // The sequence's page table, through the chunk's last position.
  int outputs = 0;                  // How many of the last positions need logits.
  // Rows that stand for the first of `tokens`, which are then kNoToken. Only the first stage gets them.
  FloatBlock embeddings;
};

// A step's chunks as flat arrays in host memory, one row per token: first all prompt positions, then all
// generated ones. It keeps its memory from step to step.
struct Batch {
  // Takes a part of the chunks' tokens, counted from the first chunk's first.
  void Assemble(std::span<const Chunk> chunks, Split split, const ModelConfig& config);

  struct GivenRow {
    int row;
    const float* embedding;  // In its chunk.
  };

  std::vector<TokenId> tokens;
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> slots;
  std::vector<AttentionSegment> segments;
  std::vector<std::int32_t> pages;
  std::vector<std::int32_t> output_rows;  // Ascending, so a chunk's are in order of position.
  std::vector<int> output_chunks;
  std::vector<GivenRow> given_rows;
  int prompt_segments = 0;
  int prompt_rows = 0;
};

}  // namespace moiety
