#include "engine/worker/output_sampler.h"

#include <algorithm>

#include "ops/accelerator.h"

namespace moiety {

OutputSampler::OutputSampler(int vocab_size, int max_rows, Device& device, ThreadPool& pool)
    : vocab_size_(vocab_size),
      max_rows_(max_rows),
      device_(device),
      pool_(pool),
      samplers_(pool.threads()),
      logits_(Mapping::Sparse(SizeOf(DType::kF32) * max_rows * vocab_size)) {}

std::vector<ChunkResult> OutputSampler::Sample(Model& model,
                                               std::span<const std::optional<SampleRequest>> requests,
                                               AllReduce& tensor) {
  std::vector<ChunkResult> results(requests.size());
  std::vector<int> seen(requests.size());
  rows_.clear();
  for (const int chunk : model.output_chunks()) {
    const std::optional<SampleRequest>& request = requests[chunk];
    const Row& row = rows_.emplace_back(Row{request ? &*request : nullptr, &results[chunk],
                                            AnsweringSlice(chunk, tensor.comm().size()), seen[chunk]++});
    if (!request) continue;
    if (row.draw() < 0) {
      row.result->scores.emplace_back();
    } else {
      row.result->draws.emplace_back();
    }
  }
  for (int first = 0; first < Count(rows_) && tensor.comm().status().ok(); first += max_rows_) {
    const int count = std::min(max_rows_, Count(rows_) - first);
    SampleRows(std::span(rows_).subspan(first, count), model.Logits(first, count, tensor), tensor);
  }
  // Logprobs can be as long as the vocabulary, so those of rejected positions are not sent.
  for (const Row& row : rows_) {
    if (row.request != nullptr && row.draw() > Accepted(row.request->draft, row.result->draws))
      row.result->draws[row.draw()].logprobs.clear();
  }
  return results;
}

void OutputSampler::SampleOnGpu(std::span<const Row> rows, Tensor logits, Accelerator& gpu) {
  std::vector<SamplerArgs> args(rows.size());
  for (int i = 0; i < Count(rows); ++i) {
    const SampleRequest* request = rows[i].request;
    if (request == nullptr || rows[i].draw() < 0 || ChangesLogits(*request)) continue;
    args[i] = SamplerArgsOf(*request, rows[i].draw());
    gpu_tokens_[i] = kNoToken;
    if (!request->params.logprobs) collectors_[i] = -1;
  }
  std::vector<TokenId> tokens(rows.size());
  gpu.SampleTokens(logits, args, tokens.data());
  for (int i = 0; i < Count(rows); ++i) {
    if (gpu_tokens_[i]) gpu_tokens_[i] = tokens[i];
  }
}

void OutputSampler::SampleRows(std::span<const Row> rows, Tensor own_logits, AllReduce& tensor) {
  const int slice = tensor.comm().index();
  collectors_.clear();
  for (const Row& row : rows) collectors_.push_back(row.slice);
  gpu_tokens_.assign(rows.size(), std::nullopt);
  // Under tensor parallelism, no GPU has a whole row of logits.
  if (Accelerator* gpu = device_.accelerator(); gpu != nullptr && tensor.comm().size() == 1)
    SampleOnGpu(rows, own_logits, *gpu);
  auto* host = reinterpret_cast<float*>(logits_.data());
  const auto logits = [&](std::int64_t i) { return std::span(host + i * vocab_size_, vocab_size_); };
  tensor.FinishGather(collectors_, host);

  for (int i = 0; i < Count(rows); ++i) {
    if (rows[i].request != nullptr || rows[i].slice != slice) continue;
    std::vector<float>& values = rows[i].result->logits.values;
    values.insert(values.end(), logits(i).begin(), logits(i).end());
  }
  pool_.ParallelFor(Count(rows), [&](int i, int thread) {
    const Row& row = rows[i];
    if (row.request == nullptr || row.slice != slice) return;
    const SamplingParams& params = row.request->params;
    Sampler& sampler = samplers_[thread];
    if (row.draw() < 0) {
      row.result->scores[row.place] =
          sampler.Score(logits(i), row.request->scored[row.place], params.prompt_logprobs.value_or(0));
      return;
    }
    Draw& draw = row.result->draws[row.draw()];
    if (const std::optional<TokenId> token = gpu_tokens_[i]; !token) {
      draw = sampler.Sample(logits(i), *row.request, row.draw());
    } else if (*token != kNoToken) {
      draw.token = token;
      if (params.logprobs) draw.logprobs = sampler.Score(logits(i), *token, *params.logprobs);
    }
  });
}

}  // namespace moiety
