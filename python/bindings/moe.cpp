// Bindings of moiety/moe.h: the MoE layer on numpy arrays and CUDA tensors. An array of int16 holds the bits
// of BF16, which numpy lacks.

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <any>

#include "common.h"
#include "moiety/moe.h"

namespace moiety::moe {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

Array FloatsOf(const AnyInput& array) {
  if (!array.is_valid()) return {};
  const bool is_bits = array.dtype() == nb::dtype<std::int16_t>();
  const Type type = is_bits ? Type::kBF16 : array.itemsize() == 2 ? Type::kF16 : Type::kF32;
  return {array.data(), type, {array.shape_ptr(), array.shape_ptr() + array.ndim()}};
}

// A weight tensor and the name of its type, which numpy may lack.
using NamedInput = std::pair<AnyInput, std::string>;

Array WeightsOf(const NamedInput& input) {
  static const std::map<std::string, Type> kTypes = {{"float32", Type::kF32},
                                                     {"float16", Type::kF16},
                                                     {"bfloat16", Type::kBF16},
                                                     {"float8_e4m3fn", Type::kF8E4M3},
                                                     {"float8_e8m0fnu", Type::kF8E8M0},
                                                     {"int8", Type::kI8},
                                                     {"uint8", Type::kU8},
                                                     {"int32", Type::kI32}};
  const AnyInput& array = input.first;
  return {array.data(), kTypes.at(input.second), {array.shape_ptr(), array.shape_ptr() + array.ndim()}};
}

Array GpuFloatsOf(nb::handle tensor) {
  if (tensor.is_none()) return {};
  const auto type = nb::cast<std::string>(tensor.attr("dtype").attr("__str__")());
  return {OnGpu<std::byte>(tensor).data(),
          type == "torch.float32"   ? Type::kF32
          : type == "torch.float16" ? Type::kF16
                                    : Type::kBF16,
          nb::cast<std::vector<std::int64_t>>(tensor.attr("shape"))};
}

// Router options that keep alive the arrays which RouterOptions only points to.
struct HeldRouter : RouterOptions {
  AnyInput held_bias;
  ArrayOf<const std::int32_t> held_table;

  RouterOptions View() const {
    RouterOptions options = *this;  // NOLINT: the slice is what is wanted
    options.bias = FloatsOf(held_bias);
    options.hash_table = Items(held_table);
    return options;
  }
};

// A batch that keeps alive the arrays which Batch only points to.
struct HeldBatch {
  Batch view;
  std::any arrays;
};

// A shared Runtime, as an object that Python can subclass and refer to weakly.
struct HeldRuntime {
  std::shared_ptr<Runtime> runtime;
};

void BindOptions(nb::module_& module) {
  nb::class_<HeldRouter>(module, "RouterOptions")
      .def(nb::init())
      .def_rw("top_k", &HeldRouter::top_k)
      .def_rw("scoring", &HeldRouter::scoring)
      .def_rw("renormalize", &HeldRouter::renormalize)
      .def_rw("num_groups", &HeldRouter::num_groups)
      .def_rw("top_groups", &HeldRouter::top_groups)
      .def_rw("scale", &HeldRouter::scale)
      .def_rw("bias", &HeldRouter::held_bias)
      .def_rw("hash_table", &HeldRouter::held_table);

  nb::class_<Activation>(module, "Activation")
      .def(nb::init())
      .def_rw("activation", &Activation::function)
      .def_rw("alpha", &Activation::alpha)
      .def_rw("limit", &Activation::limit)
      .def_rw("up_offset", &Activation::up_offset);

  nb::class_<Quantization>(module, "Quantization")
      .def(nb::init())
      .def_rw("quantization", &Quantization::weights)
      .def_rw("activation_dtype", &Quantization::activation_dtype);

  nb::class_<TensorFormat>(module, "TensorFormat")
      .def(nb::init())
      .def_rw("quantization_config", &TensorFormat::quantization_config)
      .def_rw("block_shape", &TensorFormat::block_shape);

  nb::class_<SimulatedRouting>(module, "SimulatedRouting")
      .def(nb::init())
      .def_rw("kind", &SimulatedRouting::kind)
      .def_rw("seed", &SimulatedRouting::seed)
      .def_rw("first_token", &SimulatedRouting::first_token);

  nb::class_<RuntimeOptions>(module, "RuntimeOptions")
      .def(nb::init())
      .def_rw("gpu", &RuntimeOptions::gpu)
      .def_rw("threads", &RuntimeOptions::threads)
      .def_rw("dtype", &RuntimeOptions::dtype)
      .def_rw("max_tokens", &RuntimeOptions::max_tokens)
      .def_rw("group", &RuntimeOptions::group)
      .def_rw("expert_parallel_size", &RuntimeOptions::expert_parallel_size)
      .def_rw("mode", &RuntimeOptions::mode)
      .def_rw("dispatch_dtype", &RuntimeOptions::dispatch_dtype);

  nb::class_<HeldRuntime>(module, "Runtime", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](HeldRuntime* self, RuntimeOptions options, std::optional<std::int64_t> timeout_ms) {
            options.timeout =
                timeout_ms ? std::optional(std::chrono::milliseconds(*timeout_ms)) : std::nullopt;
            options.on_idle = CheckSignals;
            new (self) HeldRuntime{MakeRuntime(options)};
          },
          "options"_a, "timeout_ms"_a.none());
}

}  // namespace

void Bind(nb::module_& module) {
  using Ids = ArrayOf<const std::int32_t>;
  BindOptions(module);

  module.def(
      "route",
      [](const AnyInput& logits, const HeldRouter& router, const Ids& token_ids) {
        const Routes routes = Route(FloatsOf(logits), router.View(), Items(token_ids));
        return std::pair(Copied<float>(routes.weights), Copied<std::int32_t>(routes.ids));
      },
      "logits"_a, "router"_a, "token_ids"_a.none());

  module.def(
      "route_on_gpu",
      [](int gpu, std::uintptr_t stream, nb::handle logits, const HeldRouter& router, nb::handle bias,
         nb::handle hash_table, nb::handle token_ids, nb::handle weights, nb::handle ids) {
        RouterOptions options = router.View();
        options.bias = GpuFloatsOf(bias);
        options.hash_table = OnGpu<std::int32_t>(hash_table);
        RouteOnGpu(gpu, PointerOf(stream), GpuFloatsOf(logits), options, OnGpu<std::int32_t>(token_ids),
                   OnGpu<float>(weights).data(), OnGpu<std::int32_t>(ids).data());
      },
      "gpu"_a, "stream"_a, "logits"_a, "router"_a, "bias"_a.none(), "hash_table"_a.none(),
      "token_ids"_a.none(), "weights"_a, "ids"_a);

  nb::class_<HeldBatch>(module, "Batch")
      .def(
          "__init__",
          [](HeldBatch* self, const AnyInput& hidden, const Ids& token_ids, const AnyInput& residual,
             const ArrayOf<const float>& weights, const Ids& ids, bool reduce) {
            new (self) HeldBatch{
                {FloatsOf(hidden), Items(token_ids), FloatsOf(residual), Items(weights), Items(ids), reduce},
                std::tuple(hidden, token_ids, residual, weights, ids)};
          },
          "hidden"_a, "token_ids"_a.none(), "residual"_a.none(), "weights"_a.none(), "ids"_a.none(),
          "reduce"_a)
      .def_static(
          "on_gpu",
          [](nb::handle hidden, nb::handle token_ids, nb::handle residual, nb::handle weights, nb::handle ids,
             bool reduce, std::uintptr_t stream) {
            return HeldBatch{{GpuFloatsOf(hidden), OnGpu<std::int32_t>(token_ids), GpuFloatsOf(residual),
                              OnGpu<float>(weights), OnGpu<std::int32_t>(ids), reduce, PointerOf(stream)},
                             nb::make_tuple(hidden, token_ids, residual, weights, ids)};
          },
          "hidden"_a, "token_ids"_a.none(), "residual"_a.none(), "weights"_a.none(), "ids"_a.none(),
          "reduce"_a, "stream"_a)
      .def(
          "simulate",
          [](HeldBatch& batch, const SimulatedRouting& routing) { batch.view.simulated = routing; },
          "routing"_a);

  nb::class_<Pending>(module, "Pending")
      .def(
          "finish",
          [](Pending& pending, std::uintptr_t out, std::uintptr_t stream) {
            pending.Finish(PointerOf(out), PointerOf(stream));
          },
          "out"_a, "stream"_a, WithoutGil());

  nb::class_<Layer>(module, "Layer")
      .def(
          "__init__",
          [](Layer* self, const HeldRuntime& held, const std::map<std::string, NamedInput>& arrays,
             const HeldRouter& router, const Activation& activation, const Quantization& quantization,
             const TensorFormat& format) {
            Tensors tensors;
            for (const auto& [name, array] : arrays) tensors[name] = WeightsOf(array);
            const ReleasedGil released;
            new (self) Layer(held.runtime, tensors, router.View(), activation, quantization, format);
          },
          "runtime"_a, "tensors"_a, "router"_a, "activation"_a, "quantization"_a, "format"_a)
      .def_static(
          "from_checkpoint",
          [](const HeldRuntime& held, const std::filesystem::path& folder, int layer,
             const Quantization& quantization) {
            return Layer::FromCheckpoint(held.runtime, folder, layer, quantization);
          },
          "runtime"_a, "folder"_a, "layer"_a, "quantization"_a, WithoutGil())
      .def(
          "forward",
          [](const Layer& layer, const HeldBatch& batch, std::uintptr_t out) {
            layer.Forward(batch.view, PointerOf(out));
          },
          "batch"_a, "out"_a, WithoutGil())
      .def(
          "route",
          [](const Layer& layer, const HeldBatch& batch, std::uintptr_t weights, std::uintptr_t ids) {
            layer.Route(batch.view, static_cast<float*>(PointerOf(weights)),
                        static_cast<std::int32_t*>(PointerOf(ids)));
          },
          "batch"_a, "weights"_a, "ids"_a, WithoutGil())
      .def(
          "begin", [](const Layer& layer, const HeldBatch& batch) { return layer.Begin(batch.view); },
          "batch"_a, WithoutGil())
      .def_prop_ro("hidden_size", &Layer::hidden_size)
      .def_prop_ro("experts", &Layer::experts)
      .def_prop_ro("top_k", &Layer::top_k)
      .def_prop_ro("weight_bytes", &Layer::weight_bytes);
}

}  // namespace moiety::moe
