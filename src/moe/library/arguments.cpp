#include "moe/library/arguments.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/require.h"

namespace moiety::moe {
namespace {

constexpr int kMaxLibraryWidth = 1 << 17;
constexpr int kMaxLibraryTokens = 1 << 24;

[[noreturn]] void RefuseShape(std::string_view name, const Array& array, std::string_view wanted) {
  Fail<InvalidArgumentError>("{} has shape [{}], but it must have [{}]", name, fmt::join(array.shape, ", "),
                             wanted);
}

int SizeAlong(const Tensors& tensors, const std::string& name, int axes, int axis) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) Fail<InvalidArgumentError>("the tensor {} is missing", name);
  const Array& array = found->second;
  if (Count(array.shape) != axes)
    RefuseShape(name, array, axes == 3 ? "experts, hidden, width" : "hidden, width");
  RequireRange(fmt::format("axis {} of {}", axis, name), array.shape[axis], 1, kMaxLibraryWidth);
  return static_cast<int>(array.shape[axis]);
}

moiety::Activation ConfigOf(const Activation& activation) {
  using Function = moiety::Activation::Function;
  const auto function = ParseChoice<Function>(
      "activation", activation.function,
      {{"silu", Function::kSilu}, {"gelu", Function::kGelu}, {"gelu_tanh", Function::kGeluTanh}});
  Require(std::isfinite(activation.alpha), "alpha", activation.alpha, "finite");
  Require(std::isfinite(activation.up_offset), "up_offset", activation.up_offset, "finite");
  const float limit = activation.limit.value_or(moiety::Activation().limit);
  Require(limit > 0, "limit", limit, "positive");
  return {function, activation.alpha, limit, activation.up_offset};
}

}  // namespace

DType TypeOf(const Array& array) {
  return array.type == Type::kF32 ? DType::kF32 : array.type == Type::kF16 ? DType::kF16 : DType::kBF16;
}

Tensor ViewOf(const Array& array, Range rows) {
  const auto cols = static_cast<int>(array.shape.back());
  return Tensor(const_cast<void*>(array.data), TypeOf(array), rows.end(), cols).Rows(rows.first, rows.count);
}

int CheckRows(std::string_view name, const Array& array, std::optional<int> rows, std::optional<int> cols) {
  const auto& shape = array.shape;
  if (shape.size() != 2 || (rows && shape[0] != *rows) || (cols && shape[1] != *cols)) {
    RefuseShape(name, array,
                fmt::format("{}, {}", rows ? std::to_string(*rows) : "tokens",
                            cols ? std::to_string(*cols) : "experts"));
  }
  RequireRange("the number of tokens", shape[0], 0, kMaxLibraryTokens);
  return static_cast<int>(shape[0]);
}

RouterConfig ConfigOf(const RouterOptions& options, std::int64_t experts) {
  RequireRange("the number of experts", experts, 1, kMaxExperts);
  const RouterConfig router{.experts = static_cast<int>(experts),
                            .top_k = options.top_k,
                            .scoring = ParseChoice<Scoring>("scoring", options.scoring,
                                                            {{"softmax", Scoring::kSoftmax},
                                                             {"sigmoid", Scoring::kSigmoid},
                                                             {"sqrtsoftplus", Scoring::kSqrtSoftplus}}),
                            .has_bias = !options.bias.shape.empty(),
                            .groups = options.num_groups,
                            .top_groups = options.top_groups,
                            .renormalize = options.renormalize,
                            .scale = options.scale};
  Require(router.groups > 0 && experts % router.groups == 0, "num_groups", router.groups,
          fmt::format("a divisor of the {} experts", experts));
  const int size = router.experts / router.groups;
  Require(!router.has_bias || router.groups == 1 || size > 1, "num_groups", router.groups,
          "small enough for a group to have two best experts");
  RequireRange("top_groups", router.top_groups, 1, router.groups);
  RequireRange("top_k", router.top_k, 1, std::min(router.top_groups * size, kMaxTopK));
  Require(std::isfinite(router.scale), "scale", router.scale, "finite");
  if (router.has_bias && options.bias.shape != Shape{experts})
    RefuseShape("bias", options.bias, std::to_string(experts));
  Require(options.hash_table.size() % router.top_k == 0, "the size of hash_table", options.hash_table.size(),
          "a multiple of top_k");
  return router;
}

void CheckTokenIds(std::span<const std::int32_t> ids, int tokens, std::optional<int> vocabulary) {
  if (Count(ids) != tokens) {
    Fail<InvalidArgumentError>(
        "a hash table needs token_ids, one for each of the {} tokens, and there are {}", tokens, ids.size());
  }
  if (!vocabulary) return;
  for (const std::int32_t id : ids) RequireRange("a value of token_ids", id, 0, *vocabulary - 1);
}

DeviceInts ViewOf(std::span<const std::int32_t> ints) {
  return {const_cast<std::int32_t*>(ints.data()), std::ssize(ints)};
}

GivenLayer::GivenLayer(const Tensors& tensors, const RouterOptions& router, const Activation& activation) {
  const auto if_given = [&](const std::string& name) { return tensors.contains(name) ? name : ""; };
  const bool fused = tensors.contains("gate_up");
  const bool has_shared =
      std::ranges::any_of(tensors, [](const auto& entry) { return entry.first.starts_with("shared_"); });
  const MoeNames names{
      .router = if_given("router"),
      .experts = fused ? FfnNames{"gate_up", "", "down"} : FfnNames{if_given("gate"), "up", "down"},
      .shared = has_shared ? FfnNames{if_given("shared_gate"), "shared_up", "shared_down"} : FfnNames{},
      .correction_bias = "bias",
      .hash_table = "hash_table",
      .shared_gate = "shared_router"};
  config = {.hidden = SizeAlong(tensors, "down", 3, 1),
            .router = ConfigOf(router, SizeAlong(tensors, "down", 3, 0)),
            .width = SizeAlong(tensors, "down", 3, 2),
            .shared_width = has_shared ? SizeAlong(tensors, "shared_down", 2, 1) : 0,
            .gates_shared = tensors.contains("shared_router"),
            .activation = ConfigOf(activation),
            .layer_prefix = "",
            .namings = {names}};

  std::vector<std::string> known = {"shared_router"};
  for (const std::string& name : {names.router, names.experts.gate, names.experts.up, names.experts.down,
                                  names.shared.gate, names.shared.up, names.shared.down}) {
    if (name.empty()) continue;
    if (!tensors.contains(name)) Fail<InvalidArgumentError>("the tensor {} is missing", name);
    known.insert(known.end(), {name, name + "_bias"});
  }
  const auto add = [&](const std::string& name, DType dtype, const Shape& shape, const void* data) {
    if (data == nullptr) Fail<InvalidArgumentError>("the tensor {} has no data", name);
    stored.push_back(
        {.name = name, .dtype = dtype, .shape = shape, .memory = static_cast<const std::byte*>(data)});
  };
  for (const auto& [name, array] : tensors) {
    if (std::ranges::count(known, name) == 0) {
      Fail<InvalidArgumentError>("the tensor {} has no place in this layer, which can take {}", Quoted(name),
                                 fmt::join(known, ", "));
    }
    add(name, TypeOf(array), array.shape, array.data);
  }
  if (config.router.has_bias) add("bias", TypeOf(router.bias), router.bias.shape, router.bias.data);
  if (router.hash_table.empty()) return;
  config.hashed_layers = {0};
  config.hashed_tokens = Count(router.hash_table) / router.top_k;
  add("hash_table", DType::kI32, {config.hashed_tokens, router.top_k}, router.hash_table.data());
}

}  // namespace moiety::moe
