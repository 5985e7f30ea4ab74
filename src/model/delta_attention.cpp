// Linear attention by the gated delta rule: Gated DeltaNet and Kimi Delta Attention (KDA). In place of a KV
// cache, a sequence has a state for each head. Prompt and generated positions take the same path.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/convolution.h"
#include "model/draft_inputs.h"
#include "model/projection.h"

namespace moiety {
namespace {

// One tensor-parallel slice of the block: some key heads, with their value heads.
class DeltaAttention final : public Mixer {
 public:
  DeltaAttention(const DeltaConfig& config, const LayerSite& site)
      : config_(config),
        key_heads_(site.split.Of(config.key_heads)),
        value_heads_(key_heads_ * (config.value_heads / config.key_heads)),
        state_(site.caches.Add(
            CacheSpec::State(DeltaInputs::State(value_heads_.count, config.key_cols, config.value_cols)))),
        draft_inputs_(site.model.hidden, site) {
    WeightLoader& loader = site.loader;
    const std::string prefix = site.Prefix(is_low_rank() ? "self_attn." : "linear_attn.");
    is_low_rank() ? LoadLowRank(prefix, site) : LoadGated(prefix, site);
    LoadConvolution(prefix, site);
    LoadDecays(prefix, loader);

    // x / sqrt(|x|^2 + 1e-6) is an RMSNorm with other constants. Queries are also divided by sqrt(columns).
    const auto cols = static_cast<float>(config.key_cols);
    query_norm_ = loader.PlainNorm(config.key_cols, 1e-6F / cols, 1 / cols);
    key_norm_ = loader.PlainNorm(config.key_cols, 1e-6F / cols, 1 / std::sqrt(cols));
    // This norm's weights have no offset, even where all the others do.
    output_norm_ = loader.LoadNorm(prefix + (is_low_rank() ? "o_norm.weight" : "norm.weight"),
                                   config.value_cols, site.model.norm_epsilon);
    const Projection::Part output{prefix + (is_low_rank() ? "o_proj" : "out_proj"), site.model.hidden};
    for (const Range heads : StoredRuns())
      outputs_.emplace_back(std::vector{output}, all_values(), heads * config.value_cols, loader);
  }

  Activity activity() const override { return Activity::kLinearAttention; }

  std::int64_t ScratchBytes(int tokens) const override {
    return draft_inputs_.ScratchBytes(tokens) +
           Arena::Measure([&](Arena& arena) { TakeBuffers(tokens, arena); });
  }

  void Forward(Device& device, const MixerBatch& batch, Tensor x, Arena scratch, Tensor out) const override {
    // The block's input is kept, since the projected one is several times as wide.
    x = draft_inputs_.WithReplayed(device, batch.cache, x, scratch);
    const auto [projected, controls, expanded_decays, convolved, recalled, partial] =
        TakeBuffers(x.rows(), scratch);
    const int heads = value_heads_.count;
    const Tensor gates = projected.Cols(convolved.cols(), recalled.cols());
    const Tensor betas = controls.Cols(0, heads);
    const Tensor decays = is_low_rank() ? expanded_decays : controls.Cols(heads, heads);
    input_.Forward(device, x, projected);
    controls_.Forward(device, x, controls);
    if (is_low_rank()) {
      decay_up_.Forward(device, controls.Cols(heads, config_.key_cols), decays);
      gate_up_.Forward(device, controls.Cols(heads + config_.key_cols, config_.key_cols), gates);
    }
    device.Apply({Pointwise::Function::kSigmoid}, betas);
    device.Decays(decay_weights_, decays);

    convolution_.Forward(device, batch.cache, projected.Cols(0, convolved.cols()), convolved);
    const int key_width = own_keys().count;
    const Tensor queries = convolved.Cols(0, key_width).SplitHeads(key_heads_.count);
    const Tensor keys = convolved.Cols(key_width, key_width).SplitHeads(key_heads_.count);
    const Tensor values = convolved.Cols(2 * key_width, recalled.cols()).SplitHeads(heads);
    device.Normalize(queries, query_norm_, queries);
    device.Normalize(keys, key_norm_, keys);

    const Tensor by_head = recalled.SplitHeads(heads);
    device.DeltaRule({queries, keys, values, decays.SplitHeads(heads), betas}, batch.cache.State(state_),
                     by_head);
    device.Normalize(by_head, output_norm_, by_head);
    device.Gate({config_.output_gate}, gates, recalled);
    const Tensor inputs =
        InStoredOrder(device, recalled, /*room=*/convolved.Cols(0, recalled.cols())).FirstRows(out.rows());
    const Tensor run_output = partial.FirstRows(out.rows());
    const int width = inputs.cols() / Count(outputs_);
    for (int run = 0; run < Count(outputs_); ++run) {
      outputs_[run].Forward(device, inputs.Cols(run * width, width), run == 0 ? out : run_output);
      if (run > 0) device.Add(run_output, 1, out);
    }
  }

 private:
  struct Buffers {
    Tensor projected;  // Queries, keys, values and output gates.
    Tensor controls;   // Betas, then decays. KDA has the low-rank forms of its decays and gates there.
    Tensor expanded_decays;
    Tensor convolved;
    Tensor recalled;
    Tensor partial;  // The output of one run of heads, if there are several.
  };

  bool is_low_rank() const { return config_.form == DeltaConfig::Form::kLowRank; }
  int heads_per_key() const { return config_.value_heads / config_.key_heads; }
  int all_keys() const { return config_.key_heads * config_.key_cols; }
  int all_values() const { return config_.value_heads * config_.value_cols; }
  Range own_keys() const { return key_heads_ * config_.key_cols; }
  Range own_values() const { return value_heads_ * config_.value_cols; }

  Buffers TakeBuffers(int tokens, Arena& arena) const {
    const auto take = [&](int cols) { return arena.TakeFloats(tokens, cols); };
    return {take(convolution_.channels() + own_values().count),
            take(controls_.outputs()),
            take(decay_up_.outputs()),
            take(convolution_.channels()),
            take(own_values().count),
            take(outputs_.size() > 1 ? outputs_.front().outputs() : 0)};
  }

  // Returns where the checkpoint has this rank's value heads, in the order in which they are computed.
  std::vector<Range> StoredHeads() const {
    if (!config_.cycles_key_heads) return {value_heads_};
    std::vector<Range> heads;
    for (int head = value_heads_.first; head < value_heads_.end(); ++head)
      heads.push_back({head % heads_per_key() * config_.key_heads + head / heads_per_key(), 1});
    return heads;
  }

  // Returns the same heads as runs of equal length, in stored order. The output's matrix is taken in these,
  // since reordering its columns would split the blocks that share a scale.
  std::vector<Range> StoredRuns() const {
    if (!config_.cycles_key_heads || key_heads_.count == config_.key_heads) return {value_heads_};
    std::vector<Range> runs;
    for (int first = key_heads_.first; first < config_.value_heads; first += config_.key_heads)
      runs.push_back({first, key_heads_.count});
    return runs;
  }

  // Returns the value heads of `x` in stored order: `x` itself, or a copy in `room`.
  Tensor InStoredOrder(Device& device, Tensor x, Tensor room) const {
    if (!config_.cycles_key_heads) return x;
    const int cols = config_.value_cols;
    const int keys = key_heads_.count;
    for (int i = 0; i < heads_per_key(); ++i)
      device.Copy(x.SplitHeads(keys).Cols(i * cols, cols),
                  room.Cols(i * keys * cols, keys * cols).SplitHeads(keys));
    return room;
  }

  // Returns this rank's rows of a tensor that has all queries, then all keys, then all values.
  std::vector<Range> OwnJoinedRows() const {
    std::vector<Range> rows = {own_keys(), Range{all_keys() + own_keys().first, own_keys().count}};
    for (const Range heads : StoredHeads())
      rows.push_back({2 * all_keys() + heads.first * config_.value_cols, heads.count * config_.value_cols});
    return rows;
  }

  // Sorts the rows of a matrix that has sections of these widths for each key head: by section, then head.
  std::vector<Projection::Part> SortedBySection(const std::string& module,
                                                std::initializer_list<int> widths) const {
    const int stride = std::reduce(widths.begin(), widths.end());
    std::vector<Projection::Part> parts;
    int offset = 0;
    for (const int width : widths) {
      for (int head = key_heads_.first; head < key_heads_.end(); ++head)
        parts.push_back({module, config_.key_heads * stride, false, {head * stride + offset, width}});
      offset += width;
    }
    return parts;
  }

  void LoadGated(const std::string& prefix, const LayerSite& site) {
    std::vector<Projection::Part> inputs;
    if (config_.form == DeltaConfig::Form::kByHead) {
      const int values = heads_per_key() * config_.value_cols;
      inputs = SortedBySection(prefix + "in_proj_qkvz", {config_.key_cols, config_.key_cols, values, values});
    } else {
      for (const Range rows : OwnJoinedRows())
        inputs.push_back({prefix + "in_proj_qkv", 2 * all_keys() + all_values(), false, rows});
      for (const Range heads : StoredHeads())
        inputs.push_back({prefix + "in_proj_z", all_values(), false, heads * config_.value_cols});
    }
    input_ = Projection(inputs, site.model.hidden, site.loader);

    std::vector<Projection::Part> controls;
    if (config_.form != DeltaConfig::Form::kSplit) {
      controls = SortedBySection(prefix + "in_proj_ba", {heads_per_key(), heads_per_key()});
    } else {
      for (const char* module : {"in_proj_b", "in_proj_a"}) {
        for (const Range heads : StoredHeads())
          controls.push_back({prefix + module, config_.value_heads, false, heads});
      }
    }
    // The controls are small, and an error in a decay compounds, so no form quantises them.
    controls_ = Projection(controls, site.model.hidden, site.loader, /*quantized=*/false);
  }

  void LoadLowRank(const std::string& prefix, const LayerSite& site) {
    const int rank = config_.key_cols;
    input_ = Projection({{prefix + "q_proj", all_keys(), false, own_keys()},
                         {prefix + "k_proj", all_keys(), false, own_keys()},
                         {prefix + "v_proj", all_values(), false, own_values()}},
                        site.model.hidden, site.loader);
    controls_ = Projection({{prefix + "b_proj", config_.value_heads, false, value_heads_},
                            {prefix + "f_a_proj", rank},
                            {prefix + "g_a_proj", rank}},
                           site.model.hidden, site.loader, /*quantized=*/false);
    decay_up_ = Projection({{prefix + "f_b_proj", all_keys(), false, own_keys()}}, rank, site.loader,
                           /*quantized=*/false);
    gate_up_ = Projection({{prefix + "g_b_proj", all_values(), false, own_values()}}, rank, site.loader,
                          /*quantized=*/false);
  }

  // KDA is published with three convolutions, which transformers joins.
  void LoadConvolution(const std::string& prefix, const LayerSite& site) {
    std::vector<ShortConvolution::Part> parts;
    if (is_low_rank() && !site.loader.Has(prefix + "conv1d.weight")) {
      parts = {{prefix + "q_conv1d", all_keys(), own_keys()},
               {prefix + "k_conv1d", all_keys(), own_keys()},
               {prefix + "v_conv1d", all_values(), own_values()}};
    } else {
      for (const Range rows : OwnJoinedRows())
        parts.push_back({prefix + "conv1d", 2 * all_keys() + all_values(), rows});
    }
    convolution_ = ShortConvolution(parts, config_.taps, /*dilation=*/1, site);
  }

  void LoadDecays(const std::string& prefix, WeightLoader& loader) {
    const int per_head = is_low_rank() ? config_.key_cols : 1;
    const float dummy = config_.negates_rates ? -std::exp(-2.0F) : -2;
    std::vector<float> rates;
    std::vector<float> biases;
    for (const Range heads : StoredHeads()) {
      for (const float stored : loader.ReadFloats(prefix + "A_log", {config_.value_heads}, heads, dummy))
        rates.insert(rates.end(), per_head, config_.negates_rates ? -stored : std::exp(stored));
      std::ranges::copy(
          loader.ReadFloats(prefix + "dt_bias", {config_.value_heads * per_head}, heads * per_head),
          back_inserter(biases));
    }
    decay_weights_ = {loader.StoreRows(biases, Count(biases)), loader.StoreRows(rates, Count(rates)),
                      config_.decay_lower_bound};
  }

  DeltaConfig config_;
  Range key_heads_;
  Range value_heads_;
  CacheId state_;
  DraftInputs draft_inputs_;
  Projection input_;
  Projection controls_;
  Projection decay_up_;
  Projection gate_up_;
  DecayWeights decay_weights_;
  ShortConvolution convolution_;
  NormWeights query_norm_;
  NormWeights key_norm_;
  NormWeights output_norm_;
  std::vector<Projection> outputs_;  // For each of StoredRuns.
};

}  // namespace

std::unique_ptr<Mixer> LoadMixer(const DeltaConfig& config, const LayerSite& site) {
  return std::make_unique<DeltaAttention>(config, site);
}

}  // namespace moiety
