#include "engine/worker/mtp_drafting.h"

#include <algorithm>
#include <utility>

namespace moiety {
namespace {

// Returns a number for each chunk, on every slice. Only the chunk's AnsweringSlice knows it beforehand.
std::vector<std::int32_t> FromAnsweringSlices(int chunks, AllReduce& tensor,
                                              FunctionRef<std::int32_t(int)> number) {
  std::vector<std::int32_t> numbers(chunks, kNoToken);
  for (int i = 0; i < chunks; ++i) {
    if (AnsweringSlice(i, tensor.comm().size()) == tensor.comm().index()) numbers[i] = number(i);
  }
  tensor.TakeLargest(numbers);
  return numbers;
}

// Returns the head's chunk for the model's: its positions but the rejected ones, each with the token after
// it.
Chunk Shifted(Chunk chunk, int accepted, TokenId next) {
  chunk.tokens.resize(chunk.tokens.size() - chunk.drafts + accepted);
  chunk.tokens.erase(chunk.tokens.begin());
  chunk.tokens.push_back(next);
  chunk.drafts = accepted;
  chunk.embeddings = {};
  return chunk;
}

// Makes a chunk of the head's into the one for the position after it.
void AdvanceChunk(Chunk& chunk, TokenId token) {
  const int position = chunk.end_position();
  chunk.first_position = position;
  chunk.tokens = {token};
  chunk.drafts = 0;
  std::vector<StateSlot>& states = chunk.cache.states;
  if (states.empty()) return;
  // The last pass ended in the first slot that is not before its end. The last slot is the head's to
  // overwrite.
  const auto written = std::ranges::lower_bound(states, position, {}, &StateSlot::position);
  states = {{position, written->blocks}, {position + 1, states.back().blocks}};
}

// Makes a request into that for the draw after `tokens`. The head draws as the model will, with the same
// random number, so the two agree as far as their distributions do.
void AdvanceRequest(SampleRequest& request, std::span<const TokenId> tokens) {
  request.position += Count(tokens);
  if (HasPenalties(request.params))
    request.history.insert(request.history.end(), tokens.begin(), tokens.end());
  request.params.logprobs = 0;
  request.allowed.clear();
  request.scored.clear();
  request.draft.clear();
}

// Adds the head's logits to the results that ask for them.
void ReportLogits(Model& model, OutputSampler& sampler,
                  std::span<const std::optional<SampleRequest>> requests, AllReduce& tensor,
                  std::span<ChunkResult> results) {
  const auto is_wanted = [](const std::optional<SampleRequest>& request) {
    return request && request->draft_logits;
  };
  if (std::ranges::none_of(requests, is_wanted)) return;
  const std::vector<ChunkResult> rows =
      sampler.Sample(model, std::vector<std::optional<SampleRequest>>(requests.size()), tensor);
  for (int i = 0; i < Count(rows); ++i) {
    if (is_wanted(requests[i]))
      std::ranges::copy(rows[i].logits.values, back_inserter(results[i].logits.values));
  }
}

}  // namespace

void DraftWithMtp(const StepPlan& plan, Model& model, OutputSampler& sampler, Connections& links,
                  std::span<ChunkResult> results) {
  AllReduce& tensor = *links.tensor;
  const int count = Count(plan.chunks);
  std::vector<std::optional<SampleRequest>> requests = plan.sample_requests;
  const std::vector<std::int32_t> accepted = FromAnsweringSlices(count, tensor, [&](int i) {
    return Accepted(std::span(plan.chunks[i].tokens).last(plan.chunks[i].drafts), results[i].draws);
  });
  if (!links.status().ok()) return;
  std::vector<TokenId> next = FromAnsweringSlices(count, tensor, [&](int i) {
    return results[i].draws.empty() ? plan.chunks[i].next_token
                                    : results[i].draws[accepted[i]].token.value_or(kNoToken);
  });

  std::vector<Chunk> chunks(count);
  for (int pass = 0; pass < plan.mtp_passes && links.status().ok(); ++pass) {
    for (int i = 0; i < count; ++i) {
      Chunk& chunk = chunks[i];
      std::optional<SampleRequest>& request = requests[i];
      const bool drafts = request && pass < request->mtp_drafts && next[i] != kNoToken;
      if (pass == 0) {
        chunk = Shifted(plan.chunks[i], accepted[i], next[i]);
      } else if (drafts) {
        AdvanceChunk(chunk, next[i]);
      } else {
        chunk.tokens.clear();
      }
      chunk.outputs = drafts ? 1 : 0;
      if (drafts) AdvanceRequest(*request, std::span(chunk.tokens).last(chunk.drafts + 1));
    }
    model.Draft(chunks, links);
    ReportLogits(model, sampler, requests, tensor, results);
    const std::vector<ChunkResult> drafted = sampler.Sample(model, requests, tensor);
    next = FromAnsweringSlices(count, tensor, [&](int i) {
      if (drafted[i].draws.empty() || drafted[i].draws.front().logprobs.empty()) return kNoToken;
      return results[i].mtp_draft.emplace_back(drafted[i].draws.front().logprobs.front()).token;
    });
  }
}

}  // namespace moiety
