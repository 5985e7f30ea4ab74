#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "moiety/request.h"
#include "ops/device.h"

// The description of a decoder layer: its token mixer, its feed-forward block and its RoPE.

namespace moiety {

// The settings of sparse attention's indexer: a query attends only to its `top_k` best-ranked entries.
struct IndexerConfig {
  // How the index keys are made, which also tells the tensors' names.
  enum class Keys {
    kPerToken,    // A LayerNorm and RoPE of each position's key.
    kGatedMean,   // A softmax-weighted mean of a group's normalised keys.
    kMean,        // A norm and RoPE of the plain mean of a group's keys. The heads have no weights.
    kCompressed,  // A compressor like that of compressed attention.
    kShared,      // None: the layer takes the choice of the last indexer before it.
  };

  Keys keys = Keys::kPerToken;
  int heads = 0;
  int head_cols = 0;
  int top_k = 0;
  int ratio = 1;  // The positions that one key stands for.
  RopeStyle rope_style = RopeStyle::kHalves;

  // Returns the positions that attention reads for each chosen key.
  int group() const { return keys == Keys::kCompressed ? 1 : ratio; }
};

// An RMSNorm of the queries and of the keys, before they are rotated.
enum class QueryKeyNorm { kNone, kPerHead, kOverAllHeads };

// The settings of grouped-query attention.
struct GqaConfig {
  int heads = 0;
  int kv_heads = 0;
  int head_cols = 0;
  int window = 0;  // 0: no sliding window.
  bool has_input_bias = false;
  bool has_output_bias = false;
  bool has_sinks = false;
  bool has_output_gate = false;  // Each head's query is followed by a gate on its output.
  QueryKeyNorm norm = QueryKeyNorm::kNone;
  bool normalizes_values = false;  // By head, with no weights.
  bool values_are_keys = false;    // The values start from the keys' projection.
  std::optional<float> limit;      // Queries, keys and values are clamped to this magnitude.
  float scale = 1;
  std::optional<IndexerConfig> indexer;
};

// The settings of multi-head latent attention (MLA).
struct MlaConfig {
  int heads = 0;
  int query_latent_cols = 0;  // 0: queries are not compressed.
  int latent_cols = 0;
  int nope_cols = 0;  // The part of a key that is expanded from the latent.
  int rope_cols = 0;  // The rotary part of a key, which all heads share.
  int value_cols = 0;
  bool has_bias = false;
  float latent_epsilon = 1e-6F;  // Of the latents' norms, which in most models ignore rms_norm_eps.
  float scale = 1;
  std::optional<IndexerConfig> indexer;
};

// The settings of linear attention by the gated delta rule.
struct DeltaConfig {
  // The form of the input projections.
  enum class Form {
    kSplit,    // Gated DeltaNet, with one matrix for queries, keys and values, and one for each gate.
    kByHead,   // Gated DeltaNet, with two matrices whose rows are grouped by key head.
    kMixed,    // Gated DeltaNet, with the betas and decays as in kByHead, and the rest as in kSplit.
    kLowRank,  // Kimi Delta Attention (KDA): a decay for each key column, and gates of low rank.
  };

  Form form = Form::kSplit;
  int key_heads = 0;
  int value_heads = 0;
  int key_cols = 0;
  int value_cols = 0;
  int taps = 0;  // Of the short convolution.
  Pointwise::Function output_gate = Pointwise::Function::kSilu;
  std::optional<float> decay_lower_bound;
  bool negates_rates = false;  // A_log holds -exp(A_log).
  // The stored value heads take the key heads in turn, and not each key head several times in a row.
  bool cycles_key_heads = false;
};

// The settings of compressed attention: one softmax over a sliding window and over entries that each stand
// for `ratio` earlier positions. All heads share one vector, which is both key and value.
struct CompressedConfig {
  int heads = 0;
  int head_cols = 0;
  int query_latent_cols = 0;
  int output_groups = 0;  // The heads' outputs are projected in groups, each to `output_rank` values.
  int output_rank = 0;
  int window = 0;
  int ratio = 0;  // 0: the window alone.
  // With an indexer, an entry also covers the group before its own.
  std::optional<IndexerConfig> indexer;
};

using MixerConfig = std::variant<GqaConfig, MlaConfig, DeltaConfig, CompressedConfig>;

// The settings of an embedding of hashed n-grams, which is added to the residual streams before a layer.
struct NgramConfig {
  static constexpr std::int64_t kMostRows = std::int64_t{1} << 40;

  int longest = 0;  // The n-grams have from 2 to this many tokens.
  int heads_per_length = 0;
  int head_cols = 0;
  int rows_per_head = 0;  // Roughly. The checkpoint has the exact counts.
  int taps = 0;
  TokenId separator = 0;  // No n-gram reaches back past this token.
  // The hash's constants, where they are settings. Otherwise these are empty, and tensors hold them.
  std::vector<std::int64_t> multipliers;
  std::vector<std::int64_t> head_rows;
  std::vector<std::int64_t> head_offsets;

  int heads() const { return (longest - 1) * heads_per_length; }
};

// A decoder layer.
struct LayerSpec {
  // Returns the mixer's indexer, or null.
  const IndexerConfig* indexer() const {
    return std::visit(
        [](const auto& kind) -> const IndexerConfig* {
          if constexpr (requires { kind.indexer; }) return kind.indexer ? &*kind.indexer : nullptr;
          return nullptr;
        },
        mixer);
  }

  MixerConfig mixer;
  int rope = 0;  // An index into ModelConfig::ropes.
  // The feed-forward block is routed experts, a dense FFN, or both side by side, each with a norm after it.
  int experts = 0;
  int dense_width = 0;
  std::optional<NgramConfig> ngrams;
};

}  // namespace moiety
