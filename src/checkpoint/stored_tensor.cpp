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

const std::byte* StoredTensor::BytesInMemory(std::int64_t first, std::int64_t count) const {
  if (file == nullptr) return memory + first;
  return read_ahead != nullptr ? read_ahead->Find({file, offset + first, count}) : nullptr;
}

void StoredTensor::ReadBytes(std::int64_t first, std::int64_t count, void* target) const {
  const std::byte* bytes = BytesInMemory(first, count);
  if (bytes == nullptr) return file->Read(offset + first, count, target);
  std::copy_n(bytes, count, static_cast<std::byte*>(target));
}

const std::uint8_t* StoredTensor::ReadBlocks(std::int64_t first, std::int64_t count,
                                             std::vector<std::uint8_t>& room) const {
  if (const std::byte* bytes = BytesInMemory(first * blocks->bytes, count * blocks->bytes))
    return reinterpret_cast<const std::uint8_t*>(bytes);
  room.resize(count * blocks->bytes);
  ReadBytes(first * blocks->bytes, std::ssize(room), room.data());
  return room.data();
}

void StoredTensor::Read(std::int64_t first, std::int64_t count, void* target) const {
  if (file == nullptr && memory == nullptr) return FillDummyValues(*this, first, count, target);
  if (blocks == nullptr) return ReadBytes(first * SizeOf(dtype), count * SizeOf(dtype), target);
  const std::int64_t skipped = first % blocks->cols;
  const std::int64_t whole_blocks = CeilDiv(skipped + count, blocks->cols);
  thread_local std::vector<std::uint8_t> stored;
  thread_local std::vector<float> values;
  values.resize(whole_blocks * blocks->cols);
  blocks->Dequantize(ReadBlocks(first / blocks->cols, whole_blocks, stored), whole_blocks, values.data());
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
