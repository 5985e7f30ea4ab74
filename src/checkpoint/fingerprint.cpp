#include "checkpoint/fingerprint.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/random.h"

namespace moiety {
namespace {

constexpr int kSamplesPerKind = 16;
constexpr std::int64_t kSampledValues = 256;

std::uint64_t TensorDigest(const StoredTensor& tensor) {
  const std::int64_t count = std::min(kSampledValues, tensor.elements());
  std::string bytes(count * SizeOf(tensor.dtype), '\0');
  tensor.Read((tensor.elements() - count) / 2, count, bytes.data());
  return Digest(bytes);
}

}  // namespace

Fingerprint Fingerprint::Of(const std::filesystem::path& path, const Checkpoint& checkpoint) {
  // Tensors of a kind differ only in the numbers of their layer and expert.
  std::map<std::string, std::vector<const std::string*>> kinds;
  for (const auto& [name, tensor] : checkpoint.required()) {
    std::string kind = name;
    std::erase_if(kind, [](unsigned char c) { return std::isdigit(c) != 0; });
    kinds[kind].push_back(&name);
  }
  Fingerprint fingerprint{ModelFiles::Open(path)->SettingsDigest()};
  for (const auto& [kind, tensors] : kinds) {
    for (int i = 0; i < Count(tensors); i += CeilDiv(Count(tensors), kSamplesPerKind)) {
      const StoredTensor& tensor = checkpoint.required().at(*tensors[i]);
      fingerprint.samples.push_back({*tensors[i], tensor.shape, TensorDigest(tensor)});
    }
  }
  return fingerprint;
}

void Fingerprint::CheckConfig(const std::filesystem::path& path) const {
  if (const auto files = ModelFiles::Open(path); files->SettingsDigest() != config) {
    Fail<CheckpointError>("{} differs from the coordinator's: this is another checkpoint",
                          files->settings_path().string());
  }
}

void Fingerprint::CheckTensors(Checkpoint& checkpoint) const {
  for (const Sample& sample : samples) {
    const StoredTensor tensor = checkpoint.Require(sample.tensor, sample.shape,
                                                   {checkpoint.TypeOf(sample.tensor).value_or(DType::kF32)});
    if (TensorDigest(tensor) != sample.digest) {
      tensor.Reject("differs from the coordinator's: this is another checkpoint");
    }
  }
}

}  // namespace moiety
