#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moiety/group.h"

/// The engine's MoE layer, for other programs. Arrays are dense, and in host memory unless a GPU is chosen. A
/// call that throws InvalidArgumentError leaves its objects usable.
///
/// E is the number of experts, H the hidden size, I an expert's width, S that of the shared experts, and T
/// the number of tokens.

namespace moiety::moe {

/// The type of an array's elements. Those after kBF16 are only for the tensors of quantised weights.
enum class Type { kF32, kF16, kBF16, kF8E4M3, kF8E8M0, kI8, kU8, kI32 };

/// A view of a caller's dense array. An Array without a shape is absent.
struct Array {
  const void* data = nullptr;
  Type type = Type::kF32;
  std::vector<std::int64_t> shape;
};

/// The settings of a router: how it scores, chooses and weighs experts.
struct RouterOptions {
  int top_k = 0;
  std::string scoring = "softmax";  ///< Or "sigmoid", or "sqrtsoftplus".
  bool renormalize = false;
  /// Experts are chosen within the `top_groups` best groups. With a bias, a group is scored by its two best
  /// experts, else by its best.
  int num_groups = 1;
  int top_groups = 1;
  Array bias;  ///< [E]. Steers the choice of experts, and not their weights.
  float scale = 1;
  /// [vocabulary][top_k]. If given, a token's id chooses its experts, and the scores only weigh them.
  std::span<const std::int32_t> hash_table;
};

/// The router's choice: weights and expert ids, [T][top_k] each, the best expert first. Ties go to the lower
/// index.
struct Routes {
  std::vector<float> weights;
  std::vector<std::int32_t> ids;
};

/// Returns each token's experts and their weights. `logits` is [T, E].
Routes Route(const Array& logits, const RouterOptions& options, std::span<const std::int32_t> token_ids = {});

/// Routes tokens as Route does, but queued on a GPU's cudaStream_t. All arrays are in that GPU's memory, and
/// the floats are kF32. A token id or a hash table entry that is out of range gives the expert -1.
void RouteOnGpu(int gpu, void* stream, const Array& logits, const RouterOptions& options,
                std::span<const std::int32_t> token_ids, float* weights, std::int32_t* ids);

/// The settings of a Runtime: its device, its precision and its ranks.
struct RuntimeOptions {
  /// With a GPU, a Batch's arrays and the result are in its memory, and an expert out of range counts as -1.
  /// The weights still come from the host. One rank's calls do not wait for the GPU, and once a call of the
  /// same size has been made they can be captured in a CUDA graph.
  std::optional<int> gpu;
  std::optional<int> threads;  ///< Unset: the physical cores.
  std::string dtype = "auto";  ///< Or "float32", which rounds nothing below fp32.
  /// The most tokens of one rank in one exchange. Memory for them is taken only as it is used.
  int max_tokens = 2048;

  ep::Group group;
  /// Experts are spread over this many sets of ranks, and each is sliced over its set. Unset is the group's
  /// size, which is expert parallelism; 1 is tensor parallelism.
  std::optional<int> expert_parallel_size;
  /// "all_to_all": each rank brings its own tokens. "all_reduce": all bring the same ones, each computes its
  /// own experts, and the sums are added. Only in "all_reduce" may the bits depend on where the experts are.
  std::string mode = "all_to_all";
  std::string dispatch_dtype = "auto";  ///< "fp8" or "int8" halves the rows that go to the experts.
  /// How long a rank may be silent. A longer silence gives a RankError, now and in all later calls of the
  /// layers made so far. Unset waits for ever.
  std::optional<std::chrono::milliseconds> timeout = std::chrono::seconds(100);
  /// Called about every 50 ms of waiting. An exception from it ends the call, and leaves the layers as a
  /// timeout does.
  std::function<void()> on_idle;
};

/// The threads, the working memory and the connections that a model's layers share. Its layers may be called
/// from any thread, one call at a time. All ranks make the same layers and the same calls, in the same order.
class Runtime;
std::shared_ptr<Runtime> MakeRuntime(const RuntimeOptions& options = {});

/// The quantisation of a layer's expert weights and of their inputs.
struct Quantization {
  std::optional<std::string> weights;  ///< "int3", "int4", "int5", "int8" or "fp8" quantises while loading.
  std::string activation_dtype = "auto";  ///< "fp8" rounds the inputs of FP8 weights to FP8.
};

/// An expert's activation function f. An expert is
/// down(f(min(gate x, limit)) * (clamp(up x, -limit, limit) + up_offset)), or without a gate, down(f(up x)).
struct Activation {
  std::string function = "silu";  ///< Or "gelu", or "gelu_tanh".
  float alpha = 1;                ///< SiLU is x * sigmoid(alpha * x).
  std::optional<float> limit;
  float up_offset = 0;
};

/// A layer's weights, by name. A rank copies its share, so the arrays need not outlive the layer. Only `down`
/// and one of `up` and `gate_up` are needed.
///
///     router                   [E, H]
///     gate, up                 [E, I, H]
///     gate_up                  [E, 2 I, H], the gate's rows first
///     down                     [E, H, I]
///     shared_gate, shared_up   [S, H]
///     shared_down              [H, S]
///     shared_router            [1, H]: the sigmoid of its product multiplies the shared experts' output
///     NAME_bias                for any of these but the last: its shape without the last axis
///
/// A quantised matrix is the tensors that a checkpoint has for it, stacked over the experts. A module's
/// `weight` is NAME, and its `weight_PART` or `PART` is NAME_PART: `up_scale`, `up_packed`, `up_qweight`, ...
using Tensors = std::map<std::string, Array>;

/// The format of the quantised matrices among a layer's Tensors. With neither member, they are kF8E4M3 or
/// kI8, and NAME_scale has a scale for each row or for each matrix.
struct TensorFormat {
  /// A checkpoint's `quantization_config`, as JSON. Packed codes need it.
  std::string quantization_config;
  /// The rows and the columns that share a scale, for kF8E4M3 or kI8 weights without a quantization_config.
  std::optional<std::array<int, 2>> block_shape;
};

/// A choice of experts in place of the router's, for benchmarks. A token's experts are distinct, and depend
/// only on the seed and the token's number. The weights stay the router's, or without one are 1 / top_k.
struct SimulatedRouting {
  /// "balanced" gives all experts the same number of any run of tokens, to within one. "random" is uniform.
  std::string kind = "balanced";
  std::uint64_t seed = 0;
  std::int64_t first_token = 0;  ///< The number of the batch's first token.
};

/// The input of one call of a layer.
struct Batch {
  Array hidden;                             ///< [T, H]
  std::span<const std::int32_t> token_ids;  ///< [T], for a layer with a hash table.
  Array residual;                           ///< [T, H], to be added to the result.
  /// Weights and expert ids, [T][top_k] each, in place of the router's choice. An id of -1 is no expert.
  std::span<const float> weights;
  std::span<const std::int32_t> ids;
  /// False gives this rank's partial sum, in "all_reduce" mode. Rank 0's partial sum includes the residual.
  bool reduce = true;
  void* stream = nullptr;                     ///< On a GPU: the cudaStream_t on which the work is queued.
  std::optional<SimulatedRouting> simulated;  ///< Not together with `weights` and `ids`.
};

/// A handle to a batch in flight. If the handle is dropped, the batch is finished and discarded when its
/// buffers are needed.
class Pending {
 public:
  /// Completes the batch. `out` gets [T, H] of the input's type.
  void Finish(void* out, void* stream = nullptr);

 private:
  friend class Layer;
  struct State;
  std::shared_ptr<State> state_;
};

/// An MoE layer: a router, the routed experts and any shared experts. Each rank holds its share of the
/// weights.
class Layer {
 public:
  Layer(std::shared_ptr<Runtime> runtime, const Tensors& tensors, const RouterOptions& router,
        const Activation& activation = {}, const Quantization& quantization = {},
        const TensorFormat& format = {});
  /// Loads a layer of a checkpoint, in any family and format that the engine supports. `folder` may also be a
  /// GGUF file.
  static Layer FromCheckpoint(std::shared_ptr<Runtime> runtime, const std::filesystem::path& folder,
                              int layer, const Quantization& quantization = {});

  /// Runs the layer. `out` gets [T, H] of the input's type. It may be the array `hidden`, or a `residual` of
  /// that type, but must overlap no input in any other way. T is limited only where several ranks are in
  /// "all_to_all" mode.
  void Forward(const Batch& batch, void* out) const;
  /// Writes the weights and the expert ids that Forward would use, [T][top_k] each. No other rank takes part,
  /// and batches may be in flight.
  void Route(const Batch& batch, float* weights, std::int32_t* ids) const;
  /// Starts the batch, and keeps none of its arrays. Two batches can be in flight among a runtime's layers of
  /// one shape.
  Pending Begin(const Batch& batch) const;

  int hidden_size() const;
  int experts() const;
  int top_k() const;
  std::int64_t weight_bytes() const;  ///< On this rank.

  struct Impl;

 private:
  explicit Layer(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<const Impl> impl_;
};

}  // namespace moiety::moe
