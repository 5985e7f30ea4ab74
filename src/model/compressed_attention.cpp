// Compressed attention. A query sees its latest positions as they are, and the whole past through entries
// that each stand for a group of positions. Prompt and generated positions take the same path.

#include <cmath>

#include "model/indexer.h"
#include "model/projection.h"

namespace moiety {
namespace {

// One tensor-parallel slice of the block: the heads of some output groups. Every rank has all of the caches.
class CompressedAttention final : public Mixer {
 public:
  CompressedAttention(const CompressedConfig& config, const LayerSite& site)
      : config_(config),
        groups_(site.split.Of(config.output_groups)),
        heads_(groups_ * (config.heads / config.output_groups)),
        rotated_cols_(site.rope().cols()),
        window_(site.caches.Add(CacheSpec::Pages(
            {.key_cols = config.head_cols, .value_cols = config.head_cols}, config.window))) {
    WeightLoader& loader = site.loader;
    const std::string prefix = site.Prefix();
    const int cols = config.head_cols;
    const int latent_cols = config.query_latent_cols;
    input_ = Projection({{prefix + "wq_a", latent_cols}, {prefix + "wkv", cols}}, site.model.hidden, loader);
    latent_norm_ = site.LoadNorm(prefix + "q_norm", latent_cols);
    query_up_ =
        Projection({{prefix + "wq_b", config.heads * cols, false, heads_ * cols}}, latent_cols, loader);
    query_norm_ = loader.PlainNorm(cols, site.model.norm_epsilon);
    key_norm_ = site.LoadNorm(prefix + "kv_norm", cols);
    sinks_ = loader.LoadVector(prefix + "attn_sink", config.heads, heads_);

    const int ranks = config.output_groups * config.output_rank;
    const WeightSlice all =
        WeightSlice::All(prefix + "wo_a.weight", ranks, config.heads / config.output_groups * cols);
    std::vector<Matrix> by_group;
    for (int group = groups_.first; group < groups_.end(); ++group)
      by_group.push_back(loader.Load(all.Rows(Range{group, 1} * config.output_rank)));
    output_down_ = loader.Store(by_group);
    output_ = Projection({{prefix + "wo_b", site.model.hidden}}, ranks, groups_ * config.output_rank, loader);

    if (config.ratio == 0) return;
    compressor_.emplace(
        Compressor::RecipeAt(prefix + "compressor.", cols, config.ratio, config.indexer.has_value(), site),
        site);
    if (config.indexer) indexer_.emplace(*config.indexer, latent_cols, site);
  }

  std::int64_t ScratchBytes(int tokens) const override {
    return Arena::Measure([&](Arena& arena) { TakeBuffers(tokens, arena); }) +
           std::max(compressor_ ? compressor_->ScratchBytes(tokens) : 0,
                    indexer_ ? indexer_->ScratchBytes(tokens) : 0);
  }

  void Forward(Device& device, const MixerBatch& batch, Tensor x, Arena scratch, Tensor out) const override {
    const Buffers buffers = TakeBuffers(x.rows(), scratch);
    const auto rotate = [&](Tensor angles, Tensor heads) {
      device.Rope(angles, batch.rope_style, heads.Cols(config_.head_cols - rotated_cols_, rotated_cols_));
    };
    input_.Forward(device, x, buffers.projected);
    const Tensor latents = buffers.projected.Cols(0, config_.query_latent_cols);
    const Tensor keys = buffers.projected.Cols(latents.cols(), config_.head_cols);
    const Tensor queries = buffers.queries.SplitHeads(heads_.count);
    const Tensor attended = buffers.attended.SplitHeads(heads_.count);
    device.Normalize(latents, latent_norm_, latents);
    query_up_.Forward(device, latents, buffers.queries);
    device.Normalize(queries, query_norm_, queries);
    rotate(batch.angles, queries);
    device.Normalize(keys, key_norm_, keys);
    rotate(batch.angles, keys);

    AttentionArgs window = batch.cache.Pages(window_);
    window.scale = static_cast<float>(1 / std::sqrt(config_.head_cols));
    window.sinks = sinks_;
    window.log_sums = buffers.log_sums;
    device.StoreInCache(keys, batch.cache.Slots(window_), window.cache, 0);
    device.PagedAttention(queries, window, attended);
    if (compressor_) {
      {
        const auto timed = batch.timeline.Time(Activity::kCompressor);
        compressor_->Store(device, batch, x, scratch);
      }
      AttentionArgs past = batch.cache.Pages(compressor_->cache());
      past.scale = window.scale;
      past.log_sums = buffers.log_sums;
      past.resumes = true;
      if (indexer_) past.selection = indexer_->Select(device, batch, x, latents, scratch);
      device.PagedAttention(queries, past, attended);
    }

    // The values are the rotated keys, so the output is rotated back by the query's position.
    device.Copy(batch.angles, buffers.inverse_angles);
    device.Apply({.out_scale = -1}, buffers.inverse_angles.Cols(rotated_cols_ / 2, rotated_cols_ / 2));
    rotate(buffers.inverse_angles, attended);
    device.LinearPerHead(buffers.attended.SplitHeads(groups_.count), output_down_,
                         buffers.low_rank.SplitHeads(groups_.count));
    output_.Forward(device, buffers.low_rank, out);
  }

 private:
  struct Buffers {
    Tensor projected;  // The queries' latent, then the key.
    Tensor queries;
    Tensor attended;
    Tensor log_sums;
    Tensor inverse_angles;
    Tensor low_rank;
  };

  Buffers TakeBuffers(int tokens, Arena& arena) const {
    const auto take = [&](int cols) { return arena.TakeFloats(tokens, cols); };
    return {take(input_.outputs()), take(query_up_.outputs()), take(query_up_.outputs()),
            take(heads_.count),     take(rotated_cols_),       take(groups_.count * config_.output_rank)};
  }

  CompressedConfig config_;
  Range groups_;
  Range heads_;
  int rotated_cols_;  // The last ones of a head.
  CacheId window_;
  Projection input_;
  NormWeights latent_norm_;
  Projection query_up_;
  NormWeights query_norm_;
  NormWeights key_norm_;
  Tensor sinks_;
  DeviceSpan<Matrix> output_down_;  // By group.
  Projection output_;
  std::optional<Compressor> compressor_;
  std::optional<Indexer> indexer_;
};

}  // namespace

std::unique_ptr<Mixer> LoadMixer(const CompressedConfig& config, const LayerSite& site) {
  return std::make_unique<CompressedAttention>(config, site);
}

}  // namespace moiety
