#include "checkpoint/stored_tensor.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "checkpoint/block_types.h"
#include "checkpoint/dummy.h"
#include "checkpoint/read_ahead.h"

namespace moiety {

std::int64_t StoredTensor::elements() const {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

FileExtent StoredTensor::ExtentOf(std::int64_t first, std::int64_t count) const {
  const std::int64_t cols = blocks != nullptr ? blocks->cols : 1;
  const std::int64_t bytes = blocks != nullptr ? blocks->bytes : SizeOf(dtype);
  return {file, offset + first / cols * bytes, (CeilDiv(first + count, cols) - first / cols) * bytes};
}

void StoredTensor::ReadBytes(std::int64_t first, std::int64_t count, void* target) const {
  if (read_ahead != nullptr && read_ahead->Copy({file, offset + first, count}, target)) return;
  if (file != nullptr) return file->Read(offset + first, count, target);
  std::copy_n(memory + first, count, static_cast<std::byte*>(target));
}

void StoredTensor::ReadBlocks(std::int64_t first, std::int64_t count, std::uint8_t* target) const {
  ReadBytes(first * blocks->bytes, count * blocks->bytes, target);
}

void StoredTensor::Read(std::int64_t first, std::int64_t count, void* target) const {
  if (file == nullptr && memory == nullptr) return FillDummyValues(*this, first, count, target);
  if (blocks == nullptr) return ReadBytes(first * SizeOf(dtype), count * SizeOf(dtype), target);
  const std::int64_t skipped = first % blocks->cols;
  const std::int64_t whole_blocks = CeilDiv(skipped + count, blocks->cols);
  thread_local std::vector<std::uint8_t> stored;
  thread_local std::vector<float> values;
  stored.resize(whole_blocks * blocks->bytes);
  values.resize(whole_blocks * blocks->cols);
  ReadBlocks(first / blocks->cols, whole_blocks, stored.data());
  blocks->Dequantize(stored.data(), whole_blocks, values.data());
  std::copy_n(values.begin() + skipped, count, static_cast<float*>(target));
}

void StoredTensor::ReadWidened(std::int64_t first, std::int64_t count, float* target) const {
  thread_local std::vector<std::byte> stored;
  stored.resize(count * SizeOf(dtype));
  Read(first, count, stored.data());
  Widen(stored.data(), dtype, count, target);
}

void StoredTensor::Reject(std::string_view problem) const {
  if (file == nullptr) Fail<InvalidArgumentError>("{} {}", name, problem);
  Fail<CheckpointError>("{}: tensor {} {}", file->path().string(), name, problem);
}

}  // namespace moiety
