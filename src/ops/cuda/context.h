#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "ops/cuda/queue.h"

namespace moiety::cuda {

// What the operations of a CUDA device share: the queue, scratch memory, and copies of small tables.
class Context {
 public:
  Context(Gpu& chosen, Precision precision, int scratch_bytes);

  // Each call starts afresh: scratch holds nothing between operations. Large batches go through it in slabs.
  Arena Scratch();
  // Without what the scratch memory is yet to take.
  std::int64_t FreeMemory() const { return gpu.FreeMemory() - scratch_bytes_ + scratch_.bytes.size(); }
  // How many items of this size fit beside what `arena` has handed out, up to `wanted`. At least one.
  int Fitting(const Arena& arena, std::int64_t bytes, std::int64_t wanted) const;

  // For a kernel whose warps loop over chunks.
  template <class Args>
  void ForChunks(std::int64_t chunks, const Args& args) {
    queue->Launch({gpu.Blocks(CeilDiv(chunks, Args::kKernel.threads / kWarp))}, args);
  }

  // A table that only uploads write, such as a layer's matrices, on the host. Only the first call waits for
  // it.
  template <class T>
  std::vector<T> OnHost(DeviceSpan<T> table) {
    std::vector<T> items(table.size());
    ReadTable(table.address(), table.size() * sizeof(T), items.data());
    return items;
  }
  // A table that comes again and again, such as the peers' inboxes, on the GPU. Only the first call uploads
  // it.
  template <class T>
  const T* OnGpu(std::vector<T> items) {
#if __has_builtin(__builtin_clear_padding)
    for (T& item : items) __builtin_clear_padding(&item);
#endif
    return reinterpret_cast<const T*>(
        KeepTable({reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T)}));
  }
  const View* OnGpu(std::span<const Tensor> tensors) {
    return OnGpu(std::vector<View>(tensors.begin(), tensors.end()));
  }

  // Safe to call from any thread.
  void Upload(const void* host, std::int64_t bytes, void* target);
  template <class T>
  const T* Put(std::span<const T> items, Arena& scratch) {
    T* target = scratch.Take<T>(std::ssize(items)).address();
    queue->Upload(items.data(), items.size_bytes(), target);
    return target;
  }

  Gpu& gpu;
  const bool rounds;  // Whether the precision lets inputs be rounded.
  const std::shared_ptr<Queue> queue;

 private:
  void ReadTable(const void* table, std::size_t bytes, void* host);
  const std::byte* KeepTable(std::string bytes);

  std::int64_t scratch_bytes_;
  DeviceMemory scratch_;  // Allocated at first use, since routing alone needs none.
  std::mutex mutex_;
  std::map<const std::byte*, std::string> host_tables_;  // By address. No two overlap.
  std::map<std::string, DeviceMemory> gpu_tables_;
};

}  // namespace moiety::cuda
