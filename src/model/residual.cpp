#include "model/residual.h"

namespace moiety {
namespace {

// The sublayer whose link is being loaded.
struct LinkSite {
  const ModelConfig& model;
  int layer;
  Sublayer sublayer;
  WeightLoader& loader;

  // Returns the full name of whichever of the three is this sublayer's.
  std::string Name(const char* of_mixer, const char* of_ffn, const char* of_head) const {
    if (sublayer == Sublayer::kHead)
      return (model.IsMtpBlock(layer) ? model.moe.Prefix(layer) + "shared_head." : "model.") + of_head;
    return model.moe.Prefix(layer) + (sublayer == Sublayer::kMixer ? of_mixer : of_ffn);
  }

  NormWeights LoadNorm(const std::string& module, int size, float factor = 1) const {
    return loader.LoadNorm(module + ".weight", size, model.norm_epsilon, model.norm_offset, factor);
  }

  NormWeights LoadInputNorm(const char* of_ffn = "post_attention_layernorm") const {
    // Folding the logit divisor into the last norm's gain spares a pass over the logits.
    return LoadNorm(Name("input_layernorm", of_ffn, "norm"), model.hidden,
                    sublayer == Sublayer::kHead ? 1 / model.logit_divisor : 1);
  }
};

// One stream: x += scale * sublayer(norm(x)).
class PreNormLink : public ResidualLink {
 public:
  explicit PreNormLink(const NormWeights& norm) : norm_(norm) {}

  void Read(Device& device, Residual& residual, Arena, Tensor out) const override {
    const std::optional<Tensor> pending = std::exchange(residual.pending, std::nullopt);
    if (!pending) return device.Normalize(residual.streams, norm_, out);
    device.AddAndNormalize(residual.streams, *pending, residual.pending_scale, norm_, out);
  }

  void Write(Device&, Tensor output, Residual& residual) const override { residual.pending = output; }

 private:
  NormWeights norm_;
};

// One stream: x += norm(sublayer(norm(x))). A layer ends by scaling the stream.
class SandwichLink final : public PreNormLink {
 public:
  explicit SandwichLink(const LinkSite& site)
      : PreNormLink(site.LoadInputNorm("pre_feedforward_layernorm")),
        output_norm_(site.LoadNorm(site.Name("post_attention_layernorm", "post_feedforward_layernorm", ""),
                                   site.model.hidden)) {
    if (site.sublayer == Sublayer::kFfn)
      scale_ = site.loader.ReadFloats(site.Name("", "layer_scalar", ""), {1}).front();
  }

  void Write(Device& device, Tensor output, Residual& residual) const override {
    device.Normalize(output, output_norm_, output);
    residual.pending = output;
    if (scale_ == 1) return;
    residual.Settle(device);
    device.Apply({.out_scale = scale_}, residual.streams);
  }

 private:
  NormWeights output_norm_;
  float scale_ = 1;
};

// A manifold-constrained hyper-connection (mHC). The streams decide by what weights the sublayer reads them
// and writes to them, and how they are mixed on the way.
class HyperLink final : public ResidualLink {
 public:
  explicit HyperLink(const LinkSite& site)
      : streams_(site.model.residual.streams), norm_(site.LoadInputNorm()) {
    const ResidualConfig& config = site.model.residual;
    const bool only_reads = site.sublayer == Sublayer::kHead;
    const int logits = only_reads ? streams_ : WeightCols(config);
    const std::string prefix = site.Name("hc_attn_", "hc_ffn_", "hc_head_");
    to_logits_ = site.loader.LoadExact(WeightSlice::All(prefix + "fn", logits, site.model.residual_cols()));
    weights_ = {site.loader.LoadVector(prefix + "base", logits),
                site.loader.LoadVector(prefix + "scale", only_reads ? 1 : 3), site.model.norm_epsilon,
                config.epsilon, config.sinkhorn_iterations};
  }

  void Read(Device& device, Residual& residual, Arena, Tensor out) const override {
    const Tensor streams = residual.streams.SplitHeads(streams_);
    const Tensor weights = residual.weights.FirstRows(streams.rows()).Cols(0, to_logits_.rows);
    device.Linear(residual.streams, to_logits_, weights);
    device.WeighStreams(streams, weights_, weights);
    device.MergeStreams(streams, weights.Cols(0, streams_).SplitHeads(streams_), out);
    device.Normalize(out, norm_, out);
  }

  void Write(Device& device, Tensor output, Residual& residual) const override {
    const Tensor weights = residual.weights.FirstRows(output.rows());
    device.WriteStreams(output, weights.Cols(streams_, streams_),
                        weights.Cols(2 * streams_, streams_ * streams_),
                        residual.streams.SplitHeads(streams_));
  }

 private:
  int streams_;
  NormWeights norm_;
  Matrix to_logits_;
  HyperWeights weights_;
};

// The LM head's link to the mean of the streams.
class MeanLink final : public ResidualLink {
 public:
  explicit MeanLink(const LinkSite& site) : norm_(site.LoadInputNorm()) {
    // The norm of the mean is that of the sum, with a larger epsilon.
    norm_.epsilon *= static_cast<float>(site.model.residual.streams * site.model.residual.streams);
  }

  void Read(Device& device, Residual& residual, Arena, Tensor out) const override {
    device.Copy(residual.streams.Cols(0, out.cols()), out);
    for (int first = out.cols(); first < residual.streams.cols(); first += out.cols())
      device.Add(residual.streams.Cols(first, out.cols()), 1, out);
    device.Normalize(out, norm_, out);
  }

  void Write(Device&, Tensor, Residual&) const override {
    Fail("the LM head does not write to the residual");
  }

 private:
  NormWeights norm_;
};

// A gated residual. The sublayer reads the mean of the normalised streams, with a gate on each column, and
// its output is added to each stream with a weight.
class GatedLink final : public ResidualLink {
 public:
  explicit GatedLink(const LinkSite& site) : streams_(site.model.residual.streams) {
    const std::string prefix =
        site.Name("attn_hyper_connection.", "mlp_hyper_connection.", "hyper_connection_mixer.");
    const int cols = site.model.residual_cols();
    const int rank = site.model.residual.gate_rank;
    norm_ = site.LoadNorm(prefix + "hc_norm", cols);
    down_ = site.loader.Load(WeightSlice::All(prefix + "input_mix_weight_down.weight", rank, cols));
    up_ = site.loader.Load(WeightSlice::All(prefix + "input_mix_weight_up.weight", cols, rank));
    if (site.sublayer != Sublayer::kHead)
      to_weights_ =
          site.loader.LoadExact(WeightSlice::All(prefix + "block_inject_weight.weight", streams_, cols));
  }

  std::int64_t ScratchBytes(int rows) const override {
    return Arena::Measure([&](Arena& arena) { TakeBuffers(rows, arena); });
  }

  void Read(Device& device, Residual& residual, Arena scratch, Tensor out) const override {
    const auto [normed, low_rank, gates] = TakeBuffers(out.rows(), scratch);
    const float share = 1 / static_cast<float>(streams_);
    NormalizeStreams(device, residual.streams, norm_, streams_, normed);
    device.Linear(normed, down_, low_rank);
    device.Apply({Pointwise::Function::kSilu, share}, low_rank);
    device.Linear(low_rank, up_, gates);
    device.Apply({Pointwise::Function::kSigmoid, 1, share}, gates);
    device.MergeStreams(normed.SplitHeads(streams_), gates.SplitHeads(streams_), out);
    if (to_weights_.rows == 0) return;
    const Tensor weights = residual.weights.FirstRows(out.rows()).Cols(0, streams_);
    device.Linear(normed, to_weights_, weights);
    device.Apply({Pointwise::Function::kSigmoid, share, 2}, weights);
  }

  void Write(Device& device, Tensor output, Residual& residual) const override {
    device.WriteStreams(output, residual.weights.FirstRows(output.rows()).Cols(0, streams_), /*mix=*/{},
                        residual.streams.SplitHeads(streams_));
  }

 private:
  struct Buffers {
    Tensor normed;
    Tensor low_rank;
    Tensor gates;
  };

  Buffers TakeBuffers(int rows, Arena& arena) const {
    return {arena.TakeFloats(rows, up_.rows), arena.TakeFloats(rows, down_.rows),
            arena.TakeFloats(rows, up_.rows)};
  }

  int streams_;
  NormWeights norm_;
  Matrix down_;
  Matrix up_;
  Matrix to_weights_;
};

}  // namespace

void NormalizeStreams(Device& device, Tensor x, const NormWeights& norm, int streams, Tensor out) {
  const int cols = x.cols() / streams;
  for (int first = 0; first < x.cols(); first += cols)
    device.Normalize(x.Cols(first, cols), {norm.gain.Cols(first, cols), norm.epsilon}, out.Cols(first, cols));
}

std::unique_ptr<ResidualLink> ResidualLink::Load(const ModelConfig& model, int layer, Sublayer sublayer,
                                                 WeightLoader& loader) {
  using Kind = ResidualConfig::Kind;
  const LinkSite site{model, layer, sublayer, loader};
  const ResidualConfig residual = model.ResidualOf(layer);
  const Kind kind = residual.kind;
  const bool is_head = sublayer == Sublayer::kHead;
  if (is_head && residual.head_takes_mean) return std::make_unique<MeanLink>(site);
  if (kind == Kind::kHyper) return std::make_unique<HyperLink>(site);
  if (kind == Kind::kGated) return std::make_unique<GatedLink>(site);
  if (kind == Kind::kSandwich && !is_head) return std::make_unique<SandwichLink>(site);
  return std::make_unique<PreNormLink>(site.LoadInputNorm());
}

}  // namespace moiety
