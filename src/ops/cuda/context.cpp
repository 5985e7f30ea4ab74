#include "ops/cuda/context.h"

#include <algorithm>
#include <cstring>

namespace moiety::cuda {
namespace {

constexpr std::int64_t kAlignmentSlack = 4096;

using HostTables = std::map<const std::byte*, std::string>;

void ForgetOverlapping(HostTables& tables, const std::byte* first, std::int64_t bytes) {
  auto from = tables.lower_bound(first);
  if (from != tables.begin() && std::prev(from)->first + std::prev(from)->second.size() > first) --from;
  tables.erase(from, tables.lower_bound(first + bytes));
}

}  // namespace

Context::Context(Gpu& chosen, Precision precision, int scratch_bytes)
    : gpu(chosen),
      rounds(precision == Precision::kAuto),
      queue(std::make_shared<Queue>(gpu)),
      scratch_bytes_(scratch_bytes) {}

Arena Context::Scratch() {
  if (scratch_.bytes.empty()) scratch_ = queue->Allocate(scratch_bytes_);
  return Arena(scratch_.bytes);
}

int Context::Fitting(const Arena& arena, std::int64_t bytes, std::int64_t wanted) const {
  const std::int64_t room = scratch_bytes_ - arena.used() - kAlignmentSlack;
  if (room < bytes) {
    Fail<OutOfMemoryError>("a row needs {} of scratch memory, but this GPU has {}", FormatBytes(bytes),
                           FormatBytes(scratch_bytes_));
  }
  return static_cast<int>(std::clamp<std::int64_t>(wanted, 1, room / std::max<std::int64_t>(bytes, 1)));
}

void Context::Upload(const void* host, std::int64_t bytes, void* target) {
  if (bytes == 0) return;
  queue->Upload(host, bytes, target);
  const std::lock_guard lock(mutex_);
  ForgetOverlapping(host_tables_, static_cast<const std::byte*>(target), bytes);
}

void Context::ReadTable(const void* table, std::size_t bytes, void* host) {
  if (bytes == 0) return;
  const auto* first = static_cast<const std::byte*>(table);
  const std::lock_guard lock(mutex_);
  if (const auto known = host_tables_.find(first);
      known != host_tables_.end() && known->second.size() >= bytes) {
    std::memcpy(host, known->second.data(), bytes);
    return;
  }
  queue->Download(table, static_cast<std::int64_t>(bytes), host);
  ForgetOverlapping(host_tables_, first, static_cast<std::int64_t>(bytes));
  host_tables_[first].assign(static_cast<const char*>(host), bytes);
}

// Device tables are kept as long as the context, since a caller's CUDA graph may point to one. A new set of
// peers adds a few hundred bytes.
const std::byte* Context::KeepTable(std::string bytes) {
  auto known = gpu_tables_.find(bytes);
  if (known == gpu_tables_.end()) {
    DeviceMemory memory = queue->Allocate(std::ssize(bytes));
    queue->Upload(bytes.data(), std::ssize(bytes), memory.bytes.address());
    known = gpu_tables_.emplace(std::move(bytes), std::move(memory)).first;
  }
  return known->second.bytes.address();
}

}  // namespace moiety::cuda
