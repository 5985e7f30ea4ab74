#include "model/ngram_embedding.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace moiety {

NgramEmbedding::NgramEmbedding(const NgramConfig& config, const LayerSite& site)
    : config_(config), streams_(site.model.residual.streams), slice_(site.split.part) {
  WeightLoader& loader = site.loader;
  const std::string prefix = site.Prefix("ple.");
  const std::string hashing = prefix + "ple_embedding.";
  const int heads = config.heads();
  // What dummy weights have.
  const std::vector<std::int64_t> usual_rows(heads, config.rows_per_head);
  std::vector<std::int64_t> usual_offsets(heads);
  std::exclusive_scan(usual_rows.begin(), usual_rows.end(), usual_offsets.begin(), std::int64_t{0});
  std::vector<std::int64_t> usual_multipliers(config.longest);
  std::iota(usual_multipliers.begin(), usual_multipliers.end(), 1'000'003);

  const auto constants = [&](const std::vector<std::int64_t>& set, const char* tensor,
                             const std::vector<std::int64_t>& usual) {
    return set.empty() ? loader.ReadIntegers(hashing + tensor, Count(usual)).value_or(usual) : set;
  };
  multipliers_ = constants(config.multipliers, "layer_multipliers", usual_multipliers);
  head_rows_ = constants(config.head_rows, "ngram_heads_vocab_sizes", usual_rows);
  head_offsets_ = constants(config.head_offsets, "ngram_heads_offsets", usual_offsets);
  std::int64_t rows = 0;
  for (int head = 0; head < heads; ++head) {
    const std::int64_t count = head_rows_[head];
    const std::int64_t offset = head_offsets_[head];
    if (count < 1 || count > NgramConfig::kMostRows || offset < 0 || offset > NgramConfig::kMostRows)
      Fail<CheckpointError>("{}ngram_heads_vocab_sizes and _offsets give a head {} rows from row {}", hashing,
                            count, offset);
    rows = std::max(rows, offset + count);
  }
  table_ = loader.MapTable(hashing + "ngram_embedding", rows, config.head_cols);

  const int cols = site.model.residual_cols();
  key_ = loader.Load(WeightSlice::All(prefix + "key_proj.weight", cols, heads * config.head_cols));
  value_ = loader.Load(
      WeightSlice::All(prefix + "value_proj.weight", site.model.hidden, heads * config.head_cols));
  key_norm_ = site.LoadNorm(prefix + "norm_key", cols);
  query_norm_ = site.LoadNorm(prefix + "norm_query", cols);
  convolution_norm_ = site.LoadNorm(prefix + "norm_conv", cols);
  convolution_ =
      ShortConvolution({{prefix + "conv1d", cols}}, config.taps, /*dilation=*/config.longest, site);
  draft_inputs_ = DraftInputs(cols, site);
}

NgramEmbedding::Buffers NgramEmbedding::TakeBuffers(int tokens, Arena& arena) const {
  const auto take = [&](int cols) { return arena.TakeFloats(tokens, cols); };
  return {take(config_.heads() * config_.head_cols), take(value_.rows), take(key_.rows), take(key_.rows)};
}

std::int64_t NgramEmbedding::ScratchBytes(int tokens) const {
  return draft_inputs_.ScratchBytes(tokens) + Arena::Measure([&](Arena& arena) {
           TakeBuffers(tokens, arena);
           arena.TakeFloats(tokens, convolution_.channels());
         });
}

void NgramEmbedding::LookUp(Device& device, const Batch& batch, Tensor embeddings) {
  const auto term = [&](TokenId token, int distance) {
    return static_cast<std::uint64_t>(token) * static_cast<std::uint64_t>(multipliers_[distance]);
  };
  wanted_.clear();
  const TokenId* earlier = batch.earlier_tokens.data();
  for (const TokenId token : batch.tokens) {
    std::uint64_t hash = term(token, 0);
    bool is_cut_off = false;
    for (int distance = 1, head = 0; distance < config_.longest; ++distance, ++earlier) {
      is_cut_off |= *earlier == kNoToken || *earlier == config_.separator;
      hash ^= term(is_cut_off ? config_.separator : *earlier, distance);
      for (int i = 0; i < config_.heads_per_length; ++i, ++head) {
        const std::int64_t rest = static_cast<std::int64_t>(hash) % head_rows_[head];
        wanted_.push_back(head_offsets_[head] + (rest < 0 ? rest + head_rows_[head] : rest));
      }
    }
  }
  found_.resize(wanted_.size() * config_.head_cols);
  table_.Read(wanted_, found_.data());
  device.Upload(found_.data(), embeddings);
}

void NgramEmbedding::Forward(Device& device, const Batch& batch, const BatchCache& cache, AllReduce& tensor,
                             const OwnedRows& rows, Arena scratch, Residual& residual) {
  const auto [embeddings, values, gated, all_queries] = TakeBuffers(rows.count(), scratch);
  const Range owned = rows.by_rank[slice_];
  const auto own = [&](Tensor all) { return all.Rows(owned.first, owned.count); };
  LookUp(device, batch, embeddings);

  // The keys are done with before their buffer is needed.
  const Tensor keys = own(gated);
  const Tensor queries = own(all_queries);
  device.Linear(own(embeddings), key_, keys);
  NormalizeStreams(device, keys, key_norm_, streams_, keys);
  NormalizeStreams(device, residual.streams, query_norm_, streams_, queries);
  device.ScoreStreams(keys.SplitHeads(streams_), queries.SplitHeads(streams_), tensor.BeginAllGather(rows));
  const Tensor gates = tensor.FinishAllGather(rows);

  device.Linear(embeddings, value_, values);
  for (int stream = 0; stream < streams_; ++stream) {
    const Tensor part = gated.Cols(stream * values.cols(), values.cols());
    device.Copy(values, part);
    device.GateRows(gates.Cols(stream, 1), part);
  }
  device.Add(own(gated), 1, residual.streams);
  NormalizeStreams(device, gated, convolution_norm_, streams_, gated);
  const Tensor inputs = draft_inputs_.WithReplayed(device, cache, gated, scratch);
  const Tensor convolved = scratch.TakeFloats(inputs.rows(), inputs.cols());
  convolution_.Forward(device, cache, inputs, convolved);
  device.Add(own(convolved), 1, residual.streams);
}

}  // namespace moiety
