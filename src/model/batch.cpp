#include "model/batch.h"

#include <algorithm>

namespace moiety {
namespace {

// Adds the chunk's tokens [first, end) as one segment.
void AddSegment(const Chunk& chunk, int chunk_index, int first, int end, int first_page, int hidden,
                Batch& batch) {
  if (first >= end) return;
  batch.segments.push_back({Count(batch.tokens), end - first, chunk.first_position + first, first_page});
  for (int i = first; i < end; ++i) {
    if (i >= Count(chunk.tokens) - chunk.outputs) {
      batch.output_rows.push_back(Count(batch.tokens));
      batch.output_chunks.push_back(chunk_index);
    }
    if (const std::int64_t start = std::int64_t{i} * hidden; start < std::ssize(chunk.embeddings.values)) {
      batch.embedding_rows.push_back({Count(batch.tokens), &chunk.embeddings.values[start]});
    }
    const int position = chunk.first_position + i;
    batch.tokens.push_back(chunk.tokens[i]);
    batch.positions.push_back(position);
    batch.slots.push_back(chunk.pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
  }
}

}  // namespace

void Batch::Assemble(std::span<const Chunk> chunks, Split split, const ModelConfig& config) {
  for (auto* array : {&tokens, &positions, &slots, &pages, &output_rows, &output_chunks}) array->clear();
  segments.clear();
  embedding_rows.clear();
  int total = 0;
  for (const Chunk& chunk : chunks) {
    total += Count(chunk.tokens);
    pages.insert(pages.end(), chunk.pages.begin(), chunk.pages.end());
  }
  const Range part = split.Of(total);

  for (const bool prompt : {true, false}) {
    prompt_segments = Count(segments);
    prompt_rows = Count(tokens);
    for (int i = 0, before = 0, first_page = 0; i < Count(chunks); ++i) {
      const Chunk& chunk = chunks[i];
      const int first = std::max(part.first - before, 0);
      const int end = std::min(part.end() - before, Count(chunk.tokens));
      const int generated = std::min(chunk.prompt_len, config.prompt_form_limit()) - chunk.first_position;
      AddSegment(chunk, i, prompt ? first : std::max(first, generated),
                 prompt ? std::min(end, generated) : end, first_page, config.hidden, *this);
      before += Count(chunk.tokens);
      first_page += Count(chunk.pages);
    }
  }
}

}  // namespace moiety
