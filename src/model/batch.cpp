#include "model/batch.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace moiety {
namespace {

int PromptRows(const Chunk& chunk) {
  return std::clamp(chunk.prompt_len - chunk.first_position, 0, Count(chunk.tokens));
}

// Adds the chunk's tokens [first, end) as one segment.
void AddSegment(const Chunk& chunk, int first, int end, int first_page, Batch& batch) {
  if (first == end) return;
  batch.segments.push_back({Count(batch.tokens), end - first, chunk.first_position + first, first_page});
  for (int i = first; i < end; ++i) {
    const int position = chunk.first_position + i;
    batch.tokens.push_back(chunk.tokens[i]);
    batch.positions.push_back(position);
    batch.slots.push_back(chunk.pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
  }
}

}  // namespace

void Batch::Assemble(std::span<const Chunk> chunks) {
  for (auto* array : {&tokens, &positions, &slots, &pages, &output_rows}) array->clear();
  segments.clear();

  for (const Chunk& chunk : chunks) {
    AddSegment(chunk, 0, PromptRows(chunk), Count(pages), *this);
    pages.insert(pages.end(), chunk.pages.begin(), chunk.pages.end());
  }
  prompt_segments = Count(segments);
  prompt_rows = Count(tokens);

  int first_page = 0;
  int first_prompt_row = 0;
  for (const Chunk& chunk : chunks) {
    const int split = PromptRows(chunk);
    const int end = Count(chunk.tokens);
    for (int i = end - chunk.outputs; i < end; ++i) {
      output_rows.push_back(i < split ? first_prompt_row + i : Count(tokens) + i - split);
    }
    AddSegment(chunk, split, end, first_page, *this);
    first_page += Count(chunk.pages);
    first_prompt_row += split;
  }
}

}  // namespace moiety
