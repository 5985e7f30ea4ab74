// Multi-head latent attention. The cache holds one latent and one rotary key per token, for all heads.
//
// Prompt positions expand the latents to per-head keys and values, which is cheaper for many queries.
// Generated positions absorb the expansion into the query and attend to the latents directly. The two round
// differently, so the form follows from the position alone, never from the shape of the batch.
// With an indexer, a position that cannot see all earlier ones takes the absorbed form too.

#include "model/indexer.h"
#include "model/projection.h"

namespace moiety {
namespace {

// One tensor-parallel slice of an MLA block.
class LatentAttention final : public Mixer {
 public:
  LatentAttention(const MlaConfig& whole, const LayerSite& site, Range heads)
      : config_(whole),
        query_cols_(heads.count * (whole.nope_cols + whole.rope_cols)),
        cache_cols_(whole.latent_cols + whole.rope_cols),
        cache_(site.caches.Add(CacheSpec::Pages({.key_cols = cache_cols_,
                                                 .value_cols = whole.latent_cols,
                                                 .key_scale = site.CacheScale("k", whole.heads)}))) {
    WeightLoader& loader = site.loader;
    const std::string prefix = site.Prefix();
    const int hidden = site.model.hidden;
    config_.heads = heads.count;
    const int head_cols = whole.nope_cols + whole.rope_cols;
    const Projection::Part query =
        compresses_queries()
            ? Projection::Part{prefix + "q_a_proj", whole.query_latent_cols, whole.has_bias}
            : Projection::Part{prefix + "q_proj", whole.heads * head_cols, false, heads * head_cols};
    input_ =
        Projection({query, {prefix + "kv_a_proj_with_mqa", cache_cols_, whole.has_bias}}, hidden, loader);
    if (compresses_queries()) {
      query_norm_ =
          loader.LoadNorm(prefix + "q_a_layernorm.weight", whole.query_latent_cols, whole.latent_epsilon);
      const WeightSlice all =
          WeightSlice::All(prefix + "q_b_proj.weight", whole.heads * head_cols, whole.query_latent_cols);
      query_up_ = loader.Load(all.Rows(heads * head_cols));
    }
    latent_norm_ = loader.LoadNorm(prefix + "kv_a_layernorm.weight", whole.latent_cols, whole.latent_epsilon);
    LoadExpansion(prefix, whole.heads, heads, loader);
    output_ = Projection({{prefix + "o_proj", hidden, whole.has_bias}}, whole.heads * whole.value_cols,
                         heads * whole.value_cols, loader);
    if (whole.indexer) indexer_.emplace(*whole.indexer, whole.query_latent_cols, site);
  }

  std::int64_t ScratchBytes(int tokens) const override {
    return Arena::Measure([&](Arena& arena) { TakeBuffers(tokens, arena); }) +
           (indexer_ ? indexer_->ScratchBytes(tokens) : 0);
  }

  void Forward(Device& device, const MixerBatch& batch, Tensor x, Arena scratch, Tensor out) const override {
    const Buffers buffers = TakeBuffers(x.rows(), scratch);
    input_.Forward(device, x, buffers.projected);
    const int query_part = input_.outputs() - cache_cols_;
    const Tensor queries =
        FinishQueries(device, batch, buffers.projected.Cols(0, query_part), buffers.queries);

    const Tensor entry = buffers.projected.Cols(query_part, cache_cols_);
    const Tensor latent = entry.Cols(0, config_.latent_cols);
    device.Normalize(latent, latent_norm_, latent);
    device.Rope(batch.angles, batch.rope_style, entry.Cols(config_.latent_cols, config_.rope_cols));
    AttentionArgs args = batch.cache.Pages(cache_);
    args.scale = config_.scale;
    device.StoreInCache(entry, batch.cache.Slots(cache_), args.cache, 0);

    const Tensor attended = buffers.attended.SplitHeads(config_.heads);
    const DeviceSpan<AttentionSegment> segments = args.segments;
    args.segments = segments.First(batch.prompt_segments);
    device.ExpandedAttention(queries, args, expansion_, attended);
    args.segments = segments.Slice(batch.prompt_segments, segments.size() - batch.prompt_segments);
    if (indexer_) {
      args.selection = indexer_->Select(device, batch, x, buffers.projected.Cols(0, query_part), scratch,
                                        batch.prompt_segments, batch.prompt_rows);
    }
    AttendAbsorbed(device, args, batch.prompt_rows, queries, buffers, attended);
    output_.Forward(device, buffers.attended, out);
  }

 private:
  struct Buffers {
    Tensor projected;
    Tensor queries;
    Tensor attended;
    Tensor absorbed_queries;
    Tensor attended_latents;
  };

  bool compresses_queries() const { return config_.query_latent_cols > 0; }

  Buffers TakeBuffers(int tokens, Arena& arena) const {
    const auto take = [&](int cols) { return arena.TakeTensor(DType::kF32, tokens, cols); };
    const int heads = config_.heads;
    return {take(input_.outputs()), take(compresses_queries() ? query_cols_ : 0),
            take(heads * config_.value_cols), take(heads * cache_cols_).SplitHeads(heads),
            take(heads * config_.latent_cols).SplitHeads(heads)};
  }

  // Loads kv_b_proj, which holds each head's key rows, then its value rows. Some files have the two apart,
  // with each head's key matrix transposed.
  void LoadExpansion(const std::string& prefix, int all_heads, Range heads, WeightLoader& loader) {
    const int latent_cols = config_.latent_cols;
    const int nope_cols = config_.nope_cols;
    const int value_cols = config_.value_cols;
    const auto rows_of = [&](const char* module, int head, int rows, int cols) {
      return WeightSlice::All(prefix + module + ".weight", all_heads * rows, cols).Rows({head * rows, rows});
    };
    const auto has = [&](const char* module) { return loader.HasMatrix(prefix + module + ".weight"); };
    const bool apart = !has("kv_b_proj") && (has("k_b_proj") || has("v_b_proj"));
    std::vector<Matrix> keys;
    std::vector<Matrix> values;
    std::vector<Matrix> absorbers;
    for (int head = heads.first; head < heads.end(); ++head) {
      if (apart) {
        const WeightSlice absorber = rows_of("k_b_proj", head, latent_cols, nope_cols);
        keys.push_back(loader.LoadTransposed(absorber));
        absorbers.push_back(loader.Load(absorber));
        values.push_back(loader.Load(rows_of("v_b_proj", head, value_cols, latent_cols)));
      } else {
        const WeightSlice both = rows_of("kv_b_proj", head, nope_cols + value_cols, latent_cols);
        keys.push_back(loader.Load(both.Rows({0, nope_cols})));
        absorbers.push_back(loader.LoadTransposed(both.Rows({0, nope_cols})));
        values.push_back(loader.Load(both.Rows({nope_cols, value_cols})));
      }
    }
    expansion_ = {loader.Store(keys), loader.Store(values)};
    absorbers_ = loader.Store(absorbers);
  }

  Tensor FinishQueries(Device& device, const MixerBatch& batch, Tensor projected, Tensor expanded) const {
    if (compresses_queries()) {
      device.Normalize(projected, query_norm_, projected);
      device.Linear(projected, query_up_, expanded);
    }
    const Tensor queries = (compresses_queries() ? expanded : projected).SplitHeads(config_.heads);
    device.Rope(batch.angles, batch.rope_style, queries.Cols(config_.nope_cols, config_.rope_cols));
    return queries;
  }

  // Attends in the absorbed (decode) form: q . (W latent) = (W^T q) . latent, and the values are expanded
  // after they have been averaged.
  void AttendAbsorbed(Device& device, const AttentionArgs& args, int first_row, Tensor queries,
                      const Buffers& buffers, Tensor out) const {
    const auto generated = [&](Tensor tensor) { return tensor.Rows(first_row, tensor.rows() - first_row); };
    const Tensor absorbed = generated(buffers.absorbed_queries);
    device.LinearPerHead(generated(queries).Cols(0, config_.nope_cols), absorbers_,
                         absorbed.Cols(0, config_.latent_cols));
    device.Copy(generated(queries).Cols(config_.nope_cols, config_.rope_cols),
                absorbed.Cols(config_.latent_cols, config_.rope_cols));
    device.PagedAttention(buffers.absorbed_queries, args, buffers.attended_latents);
    device.LinearPerHead(generated(buffers.attended_latents), expansion_.values, generated(out));
  }

  MlaConfig config_;  // `heads` is this rank's count. Every rank computes and caches the latents.
  int query_cols_;
  int cache_cols_;
  CacheId cache_;
  Projection input_;
  NormWeights query_norm_;
  Matrix query_up_;
  NormWeights latent_norm_;
  LatentExpansion expansion_;
  DeviceSpan<Matrix> absorbers_;  // The transposes of expansion_.keys.
  Projection output_;
  std::optional<Indexer> indexer_;
};

}  // namespace

std::unique_ptr<Mixer> LoadMixer(const MlaConfig& config, const LayerSite& site) {
  return std::make_unique<LatentAttention>(config, site, site.split.Of(config.heads));
}

}  // namespace moiety
