#pragma once

#include <filesystem>
#include <string_view>

#include "checkpoint/config_reader.h"

namespace moiety {

// Returns a reader of a config.json whose members are replaced by those of the JSON object `overrides`. As in
// vLLM, an object replaces an object whole, but `text_config` is entered. Since only the text model runs,
// that also gets a key unless the top level alone has it.
ConfigReader OverriddenConfig(const std::filesystem::path& path, std::string_view overrides);

}  // namespace moiety
