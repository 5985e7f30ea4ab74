#include "moe/moe_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

namespace moiety {
namespace {

std::string_view TopKKey(const ConfigReader& config) {
  return config.Spelling({"num_experts_per_tok", "num_experts_per_token", "top_k_experts"});
}

}  // namespace

std::string Numbered(std::string pattern, int number) {
  const std::size_t mark = pattern.find("{}");
  return mark == std::string::npos ? pattern : pattern.replace(mark, 2, std::to_string(number));
}

std::string MoeConfig::Prefix(int layer) const { return Numbered(layer_prefix, layer); }

int MoeConfig::LayerOf(std::string_view name) const {
  const std::string_view start = std::string_view(layer_prefix).substr(0, layer_prefix.find("{}"));
  int layer = -1;
  if (name.starts_with(start)) std::from_chars(name.data() + start.size(), name.data() + name.size(), layer);
  return layer;
}

RouterConfig ReadRouter(const ConfigReader& config) {
  RouterConfig router;
  router.experts =
      config.Int(config.Spelling({"n_routed_experts", "num_local_experts", "num_experts"}), {1, kMaxExperts});
  router.top_k = config.Int(TopKKey(config), {1, std::min(router.experts, kMaxTopK)});
  return router;
}

void ReadRouterGroups(const ConfigReader& config, RouterConfig& router) {
  const std::string_view key = config.Spelling({"n_group", "num_expert_group"});
  router.groups = config.Int(key, {1, router.experts}, 1);
  if (router.experts % router.groups != 0) {
    config.Reject(key, fmt::format("it must divide the {} experts", router.experts));
  }
  router.top_groups = config.Int("topk_group", {1, router.groups}, router.groups);
  const int size = router.experts / router.groups;
  if (router.has_bias && router.groups > 1 && size < 2) {
    config.Reject(key, "a group is ranked by its two best experts, and these groups have one");
  }
  if (router.top_k > router.top_groups * size) {
    config.Reject(TopKKey(config), fmt::format("topk_group = {} of n_group = {} leaves only {} experts",
                                               router.top_groups, router.groups, router.top_groups * size));
  }
}

}  // namespace moiety
