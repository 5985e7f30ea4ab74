// A libFuzzer target for what reads a checkpoint: config.json, the quantisation settings, a safetensors
// header, a GGUF file, and the formats of a matrix. Any outcome but a result or a moiety::Error is a fault.
//
// An input is a GGUF file, or else a config, then a line of "---", then a safetensors file. If another such
// line follows, what precedes it is only the header, and what comes after it is repeated to fill the data. So
// those seeds can be text.

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <string_view>

#include "checkpoint/matrix_reader.h"
#include "model/model_config.h"
#include "moiety/error.h"

namespace moiety {
namespace {

constexpr std::string_view kSeparator = "\n---\n";
constexpr int kRows = 8;
constexpr int kCols = 64;
constexpr int kGgufCols = 256;  // A block of any type.
constexpr std::size_t kDataBytes = 4096;

// A temporary model folder.
struct Folder {
  Folder() {
    std::string pattern = std::filesystem::temp_directory_path() / "moiety-fuzz-XXXXXX";
    path = mkdtemp(pattern.data());
  }
  ~Folder() {
    std::error_code ignored;
    remove_all(path, ignored);
  }

  // Removes the file first, since truncating it in place would make some file systems flush it.
  void Write(const char* name, std::string_view bytes) const {
    remove(path / name);
    std::ofstream(path / name, std::ios::binary) << bytes;
  }

  std::filesystem::path path;
};

std::string SafetensorsOf(std::string_view text) {
  const std::uint64_t length = text.find(kSeparator);
  if (length == std::string_view::npos) return std::string(text);
  const std::string_view filler = text.substr(length + kSeparator.size());
  std::string file(reinterpret_cast<const char*>(&length), sizeof(length));
  file += text.substr(0, length);
  for (std::size_t filled = 0; !filler.empty() && filled < kDataBytes; filled += filler.size())
    file += filler;
  return file;
}

void ReadMatrix(Checkpoint& checkpoint, const char* name, int all_cols) {
  const StoredMatrix matrix = StoredMatrix::Find(checkpoint, WeightSlice::All(name, kRows, all_cols));
  int rows[kRows];
  std::iota(std::begin(rows), std::end(rows), 0);
  for (const Range cols : {Range{0, all_cols}, {5, 40}}) {
    const ColumnPlan plan = ColumnPlan::For(matrix, cols);
    std::vector<float> values(kRows * cols.count);
    MatrixReader(matrix, plan, {0, kRows}).ReadWidened(rows, values.data());
  }
}

void ReadSafetensors(const std::filesystem::path& folder) {
  Checkpoint checkpoint(folder, {QuantScheme::Read(folder, {ConfigReader(folder / "config.json")})});
  ReadMatrix(checkpoint, "w.weight", kCols);
}

void ReadGgufFile(const std::filesystem::path& path) {
  Checkpoint checkpoint(path, ReadModelConfig(path).storage);
  ReadMatrix(checkpoint, "model.embed_tokens.weight", kGgufCols);
  ReadMatrix(checkpoint, "model.layers.0.self_attn.k_proj.weight", kGgufCols);  // A seed has it fused.
}

template <class Read>
void ReadOrRefuse(const Read& read) {
  try {
    read();
  } catch (const Error&) {
  }
}

}  // namespace
}  // namespace moiety

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace moiety;
  static const Folder folder;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  if (input.starts_with("GGUF")) {
    folder.Write("model.gguf", input);
    ReadOrRefuse([] { ReadGgufFile(folder.path / "model.gguf"); });
    return 0;
  }
  const std::size_t cut = input.find(kSeparator);
  folder.Write("config.json", input.substr(0, cut));
  ReadOrRefuse([] { ReadModelConfig(folder.path); });
  if (cut == std::string_view::npos) return 0;
  folder.Write("model.safetensors", SafetensorsOf(input.substr(cut + kSeparator.size())));
  ReadOrRefuse([] { ReadSafetensors(folder.path); });
  return 0;
}
