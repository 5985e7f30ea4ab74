#include "checkpoint/config_overrides.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/json.h"

namespace moiety {
namespace {

constexpr const char* kTextConfig = "text_config";

// Replaces members of one model's settings. The rotary embedding has an old spelling and a new one, and the
// one that is overridden must not lose to the other.
void ReplaceMembers(nlohmann::json& config, const nlohmann::json& overrides) {
  const nlohmann::json parameters = config.value("rope_parameters", nlohmann::json());
  const bool is_by_layer =
      std::any_of(parameters.begin(), parameters.end(), std::mem_fn(&nlohmann::json::is_object));
  for (const char* key : {"rope_scaling", "rope_theta", "partial_rotary_factor"}) {
    if (is_by_layer && overrides.contains(key)) {
      Fail<InvalidArgumentError>(
          "hf_overrides has {}, but this model has rope_parameters for each type of layer; override those",
          key);
    }
  }
  for (const char* rope : {"rope_parameters", "rope_scaling"}) {
    if (!config.contains(rope) || !config[rope].is_object()) continue;
    for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
      if (config[rope].contains(key)) config[key] = config[rope][key];  // So that it outlives the object.
      if (overrides.contains(key)) config[rope].erase(key);
    }
  }
  if (overrides.contains("rope_parameters")) config.erase("rope_scaling");
  if (overrides.contains("rope_scaling")) config.erase("rope_parameters");
  config.update(overrides);
}

}  // namespace

ConfigReader OverriddenConfig(const std::filesystem::path& path, std::string_view overrides) {
  nlohmann::json config = ReadJsonObject(path);
  nlohmann::json outer = ParseJsonObject(overrides, "hf_overrides");
  if (config.contains(kTextConfig) && config[kTextConfig].is_object()) {
    nlohmann::json inner = nlohmann::json::object();
    for (const auto& [key, value] : outer.items()) {
      const bool names_the_model = key == "model_type" || key == "architectures";
      if (!config.contains(key) || (config[kTextConfig].contains(key) && !names_the_model))
        inner[key] = value;
    }
    if (outer.contains(kTextConfig) && outer[kTextConfig].is_object()) {
      inner.update(outer[kTextConfig]);
      outer.erase(kTextConfig);
    }
    ReplaceMembers(config[kTextConfig], inner);
  }
  ReplaceMembers(config, outer);
  return {std::make_shared<const nlohmann::json>(std::move(config)), path.string() + " with hf_overrides"};
}

}  // namespace moiety
