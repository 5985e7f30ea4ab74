#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace moiety {

// A digest that tells whether two hosts have the same checkpoint without reading it all. It covers
// the settings' values, and a few bytes from some tensors of each kind. The files' names, their sharding and
// their line ends do not matter.
struct Fingerprint {
  struct Sample {
    std::string tensor;
    Shape shape;
    std::uint64_t digest = 0;
  };

  std::uint64_t config = 0;
  std::vector<Sample> samples;

  // Samples the tensors that have been required of `checkpoint` so far.
  static Fingerprint Of(const std::filesystem::path& path, const Checkpoint& checkpoint);

  // On a mismatch, these checks throw a CheckpointError that names the difference.
  void CheckConfig(const std::filesystem::path& path) const;
  void CheckTensors(Checkpoint& checkpoint) const;
};

}  // namespace moiety
