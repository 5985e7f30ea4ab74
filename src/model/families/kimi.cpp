// The text model of Kimi K2.5, which is K2's. The vision tower is never read.

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadKimiK25(const ConfigReader& config) {
  const std::optional<ConfigReader> text = config.Object("text_config");
  if (!text) config.Reject("text_config", "it must describe the text model");
  text->Choice("model_type", {"kimi_k2", "deepseek_v3"}, "kimi_k2");
  ModelConfig model = ReadDeepSeekV3(*text);
  // The three prefixes are those that transformers saves, that are published, and that it keeps in memory.
  model.storage.renamings = {{"language_model.model.blocks.", "model.layers."},
                             {"language_model.", ""},
                             {"model.language_model.", "model."}};
  return model;
}

}  // namespace moiety
