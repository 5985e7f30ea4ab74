#include "checkpoint/model_files.h"

#include "base/error.h"

namespace moiety {

std::unique_ptr<ModelFiles> ModelFiles::Open(const std::filesystem::path& path) {
  std::error_code ignored;
  if (is_directory(path, ignored)) return OpenSafetensorsFolder(path);
  // A GGUF file is known by its contents, since some stores name their files by a hash.
  if (is_regular_file(path, ignored) || path.extension() == ".gguf") return OpenGgufModel(path);
  Fail<CheckpointError>("{} is not a folder or a GGUF file", path.string());
}

}  // namespace moiety
