#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/split.h"
#include "model/cache_layout.h"
#include "model/model_config.h"
#include "moiety/request.h"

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
  int prompt_len = 0;  // Later positions are computed as generated ones.
  ChunkCache cache;
  int outputs = 0;  // How many of the last positions need logits.
  // Embeddings that replace the leading `tokens`, which are then kNoToken. Only the first stage gets them.
  FloatBlock embeddings;
  std::vector<TokenId> earlier_tokens;  // The last ModelConfig::lookback() before the chunk, or all if fewer.
  int drafts = 0;                       // How many of the last tokens are a draft.
  TokenId next_token = kNoToken;        // For an MTP head: the token after the chunk, unless it is sampled.

  int end_position() const { return first_position + Count(tokens); }
};

// A step's chunks as flat arrays in host memory, one row per token: first all prompt positions, then all
// generated ones. It keeps its memory from step to step.
struct Batch {
  // Fills the arrays with one micro-batch: the part `split` of all the chunks' tokens, taken in order.
  void Assemble(std::span<const Chunk> chunks, Split split, const ModelConfig& config);

  // Consecutive rows of one chunk, all in one form.
  struct Segment {
    int chunk;
    Range rows;
    int first_position;
  };

  // A row whose input is an embedding instead of a token.
  struct EmbeddingRow {
    int row;
    const float* embedding;  // Points into the row's chunk.
  };

  std::vector<TokenId> tokens;
  std::vector<std::int32_t> positions;
  // For each row, the ModelConfig::lookback() tokens before it, the nearest first. kNoToken before the start.
  std::vector<TokenId> earlier_tokens;
  std::vector<Segment> segments;
  // The rows that need logits. Ascending, so a chunk's are in order of position.
  std::vector<std::int32_t> output_rows;
  std::vector<int> output_chunks;  // The chunk of each output row.
  std::vector<EmbeddingRow> embedding_rows;
  int prompt_segments = 0;
  int prompt_rows = 0;
};

}  // namespace moiety
