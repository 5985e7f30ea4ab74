#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/file.h"
#include "checkpoint/stored_tensor.h"

namespace moiety {

// One .safetensors file. The constructor checks that every tensor lies within it.
class SafetensorsFile {
 public:
  // One tensor's entry in the header.
  struct Entry {
    std::string dtype;  // As spelled in the file: a tensor that is never read may have any type.
    Shape shape;
    std::int64_t offset = 0;  // From the start of the file.
    std::int64_t bytes = 0;
  };

  explicit SafetensorsFile(const std::filesystem::path& path);

  const File& file() const { return file_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }

 private:
  File file_;
  std::map<std::string, Entry> entries_;
};

}  // namespace moiety
