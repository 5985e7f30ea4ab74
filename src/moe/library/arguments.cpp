#include "moe/library/arguments.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/mix.h"
#include "base/require.h"

namespace moiety::moe {
namespace {

constexpr int kMaxLibraryTokens = 1 << 24;
// Token numbers stay clear of 2^64, where balanced routing would skip experts.
constexpr int kTokenNumberBits = 62;

void CheckFloats(std::string_view name, const Array& array) {
  Require(std::ranges::count(kFloatTypes, TypeOf(array)) > 0, name, Name(TypeOf(array)), "F32, F16 or BF16");
}

}  // namespace

void RefuseShape(std::string_view name, const Array& array, std::string_view wanted) {
  Fail<InvalidArgumentError>("{} has shape [{}], but it must have [{}]", name, fmt::join(array.shape, ", "),
                             wanted);
}

DType TypeOf(const Array& array) {
  // In the order of Type.
  constexpr std::array kTypes{DType::kF32,    DType::kF16, DType::kBF16, DType::kF8E4M3,
                              DType::kF8E8M0, DType::kI8,  DType::kU8,   DType::kI32};
  return kTypes.at(static_cast<std::size_t>(array.type));
}

Tensor ViewOf(const Array& array, Range rows) {
  const auto cols = static_cast<int>(array.shape.back());
  return Tensor(const_cast<void*>(array.data), TypeOf(array), rows.end(), cols).Rows(rows.first, rows.count);
}

int CheckRows(std::string_view name, const Array& array, std::optional<int> rows, std::optional<int> cols) {
  CheckFloats(name, array);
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
  if (router.has_bias) CheckFloats("bias", options.bias);
  if (router.has_bias && options.bias.shape != Shape{experts})
    RefuseShape("bias", options.bias, std::to_string(experts));
  Require(options.hash_table.size() % router.top_k == 0, "the size of hash_table", options.hash_table.size(),
          "a multiple of top_k");
  return router;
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

Simulation ConfigOf(const SimulatedRouting& routing) {
  RequireRange("first_token", routing.first_token, 0, std::int64_t{1} << kTokenNumberBits);
  // Each seed starts far from the others, so that its routing is not theirs shifted by a few tokens.
  return {ParseChoice<ForcedRouting>(
              "routing", routing.kind,
              {{"balanced", ForcedRouting::kBalanced}, {"random", ForcedRouting::kRandom}}),
          (Mix(routing.seed) >> (64 - kTokenNumberBits)) + routing.first_token};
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

}  // namespace moiety::moe
