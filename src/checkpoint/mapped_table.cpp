#include "checkpoint/mapped_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/block_types.h"

namespace moiety {

MappedTable::MappedTable(Checkpoint& checkpoint, const std::string& module, std::int64_t rows, int cols)
    : cols_(cols) {
  const auto add = [&](const std::string& name) {
    const Shape shape = checkpoint.ShapeOf(name);
    StoredTensor tensor = checkpoint.Require(name, {shape.empty() ? rows : shape.front(), cols},
                                             {DType::kBF16, DType::kF32, DType::kF16, DType::kF8E4M3});
    // A dummy table has nothing to map, and takes no memory in any type.
    if (checkpoint.is_dummy()) tensor = {tensor.name, tensor.dtype, tensor.shape};
    AddPart(std::move(tensor));
  };
  const auto shard = [&] { return fmt::format("{}.shard_{}.weight", module, parts_.size()); };
  add(checkpoint.Contains(module + ".weight") ? module + ".weight" : shard());
  // A table that ends too soon asks for its next shard, so that the error names the missing tensor.
  while (checkpoint.Contains(shard()) || parts_.back().end_row < rows) add(shard());

  const DType dtype = parts_.front().tensor.dtype;
  for (const Part& part : parts_) {
    if (part.tensor.dtype != dtype) Fail<CheckpointError>("the shards of {} differ in type", module);
  }
  if (dtype != DType::kF8E4M3) return;
  StoredTensor scale = checkpoint.Require(module + ".weight_scale", {1}, kFloatTypes);
  scale.dummy_constant = 1;
  scale.ReadWidened(0, 1, &scale_);
  if (!std::isnormal(scale_)) scale.Reject("holds a scale that is not finite, or zero");
}

void MappedTable::AddPart(StoredTensor tensor) {
  const std::int64_t first_row = parts_.empty() ? 0 : parts_.back().end_row;
  Part part{.first_row = first_row, .end_row = first_row + tensor.elements() / cols_};
  if (const File* file = std::exchange(tensor.file, nullptr)) {
    const auto is_it = [&](const MappedFile& mapped) { return mapped.file.path() == file->path(); };
    part.file = static_cast<int>(std::ranges::find_if(files_, is_it) - files_.begin());
    if (part.file == Count(files_)) files_.push_back({file->Duplicate(), file->Map()});
    tensor.memory = files_[part.file].mapping.data() + tensor.offset;
  }
  part.tensor = std::move(tensor);
  parts_.push_back(std::move(part));
}

const MappedTable::Part& MappedTable::PartOf(std::int64_t row) const {
  return *std::ranges::upper_bound(parts_, row, {}, &Part::end_row);
}

void MappedTable::Read(std::span<const std::int64_t> rows, float* values) const {
  // Checked before, since reading past the end of a file that has shrunk would end the process.
  for (const MappedFile& mapped : files_) mapped.file.CheckUnchanged();
  // All rows are asked for first, so that a disk works on them at once.
  for (const std::int64_t row : rows) {
    const Part& part = PartOf(row);
    const BlockType* blocks = part.tensor.blocks;
    const std::int64_t bytes =
        blocks != nullptr ? cols_ / blocks->cols * blocks->bytes : cols_ * SizeOf(part.tensor.dtype);
    if (part.file >= 0)
      files_[part.file].mapping.Prefetch(part.tensor.offset + (row - part.first_row) * bytes, bytes);
  }
  for (const std::int64_t row : rows) {
    const Part& part = PartOf(row);
    part.tensor.ReadWidened((row - part.first_row) * cols_, cols_, values);
    values = std::transform(values, values + cols_, values, [&](float value) { return value * scale_; });
  }
  for (const MappedFile& mapped : files_) mapped.file.CheckUnchanged();
}

}  // namespace moiety
