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

// An array of floats that is serialised as plain bytes.
struct FloatBlock {
  std::vector<float> values;
};

// A run of consecutive positions of one sequence, to be computed in one step.
struct Chunk {
  std::vector<TokenId> tokens;
  int first_position = 0;
  int prompt_len = 0;               // Later positions are computed as generated ones.
  std::vector<std::int32_t> pages;  // The sequence's page table, through the chunk's last position.
  int outputs = 0;                  // How many of the last positions need logits.
  // Embeddings that replace the leading `tokens`, which are then kNoToken. Only the first stage gets them.
  FloatBlock embeddings;
};

// A step's chunks as flat arrays in host memory, one row per token: first all prompt positions, then all
// generated ones. It keeps its memory from step to step.
struct Batch {
  // Fills the arrays with one micro-batch: the part `split` of all the chunks' tokens, taken in order.
  void Assemble(std::span<const Chunk> chunks, Split split, const ModelConfig& config);

  // A row whose input is an embedding instead of a token.
  struct EmbeddingRow {
    int row;
    const float* embedding;  // Points into the row's chunk.
  };

  std::vector<TokenId> tokens;
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> slots;
  std::vector<AttentionSegment> segments;
  std::vector<std::int32_t> pages;
  // The rows that need logits. Ascending, so a chunk's are in order of position.
  std::vector<std::int32_t> output_rows;
  std::vector<int> output_chunks;  // The chunk of each output row.
  std::vector<EmbeddingRow> embedding_rows;
  int prompt_segments = 0;
  int prompt_rows = 0;
};

}  // namespace moiety
