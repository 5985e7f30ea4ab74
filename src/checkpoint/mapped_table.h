#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace moiety {

// An embedding table that is too large to load. It is mapped from the checkpoint's files, so only the rows
// that are looked up are ever read, and the ranks of a host share them in the page cache.
class MappedTable {
 public:
  MappedTable() = default;
  // Finds MODULE.weight, or its parts MODULE.shard_N.weight, in floats, in blocks, or in FP8 with one scale.
  // Throws unless there are at least `rows` rows.
  MappedTable(Checkpoint& checkpoint, const std::string& module, std::int64_t rows, int cols);

  std::int64_t rows() const { return parts_.back().end_row; }

  // Reads the rows, one after another, as fp32. Throws if a file has changed.
  void Read(std::span<const std::int64_t> rows, float* values) const;

 private:
  struct MappedFile {
    File file;
    Mapping mapping;
  };

  // A run of the table's rows that one tensor holds.
  struct Part {
    StoredTensor tensor;  // In the mapping, unless it is a dummy.
    int file = -1;
    std::int64_t first_row = 0;
    std::int64_t end_row = 0;
  };

  void AddPart(StoredTensor tensor);
  const Part& PartOf(std::int64_t row) const;

  int cols_ = 0;
  float scale_ = 1;
  std::vector<MappedFile> files_;
  std::vector<Part> parts_;
};

}  // namespace moiety
