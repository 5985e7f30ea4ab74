#include "model/batch.h"

#include <algorithm>

namespace moiety {
namespace {

// Adds the chunk's tokens [first, end) as one segment.
void AddSegment(const Chunk& chunk, int chunk_index, int first, int end, int lookback, int hidden,
                Batch& batch) {
  if (first >= end) return;
  batch.segments.push_back({chunk_index, {Count(batch.tokens), end - first}, chunk.first_position + first});
  for (int i = first; i < end; ++i) {
    if (i >= Count(chunk.tokens) - chunk.outputs) {
      batch.output_rows.push_back(Count(batch.tokens));
      batch.output_chunks.push_back(chunk_index);
    }
    if (const std::int64_t start = std::int64_t{i} * hidden; start < std::ssize(chunk.embeddings.values)) {
      batch.embedding_rows.push_back({Count(batch.tokens), &chunk.embeddings.values[start]});
    }
    batch.tokens.push_back(chunk.tokens[i]);
    batch.positions.push_back(chunk.first_position + i);
    for (int j = i - 1; j >= i - lookback; --j) {
      const int earlier = Count(chunk.earlier_tokens) + j;
      batch.earlier_tokens.push_back(j >= 0         ? chunk.tokens[j]
                                     : earlier >= 0 ? chunk.earlier_tokens[earlier]
                                                    : kNoToken);
    }
  }
}

}  // namespace

void Batch::Assemble(std::span<const Chunk> chunks, Split split, const ModelConfig& config) {
  for (auto* array : {&tokens, &positions, &earlier_tokens, &output_rows, &output_chunks}) array->clear();
  segments.clear();
  embedding_rows.clear();
  int total = 0;
  for (const Chunk& chunk : chunks) total += Count(chunk.tokens);
  const int lookback = config.lookback();
  const int prompt_form_limit = config.prompt_form_limit();
  const Range part = split.Of(total);

  for (const bool prompt : {true, false}) {
    prompt_segments = Count(segments);
    prompt_rows = Count(tokens);
    for (int i = 0, before = 0; i < Count(chunks); ++i) {
      const Chunk& chunk = chunks[i];
      const int first = std::max(part.first - before, 0);
      const int end = std::min(part.end() - before, Count(chunk.tokens));
      const int generated = std::min(chunk.prompt_len, prompt_form_limit) - chunk.first_position;
      AddSegment(chunk, i, prompt ? first : std::max(first, generated),
                 prompt ? std::min(end, generated) : end, lookback, config.hidden, *this);
      before += Count(chunk.tokens);
    }
  }
}

}  // namespace moiety
