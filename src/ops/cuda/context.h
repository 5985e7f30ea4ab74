#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "ops/cuda/queue.h"

namespace moiety::cuda {

// The state that a CUDA device's operations share: the queue, scratch memory, and cached copies of small
// tables.
class Context {
 public:
  Context(Gpu& chosen, Precision precision, int scratch_bytes);

  // Returns an empty arena over the scratch memory, which holds nothing between operations. Large batches go
  // through it in slabs.
  Arena Scratch();
  // Returns the GPU's free bytes, less the scratch memory if that is not allocated yet.
  std::int64_t FreeMemory() const { return gpu.FreeMemory() - scratch_bytes_ + scratch_.bytes.size(); }
  // Returns how many items of `bytes` each fit in the rest of the scratch `arena`, from 1 to `wanted`. Throws
  // if none does.
  int Fitting(const Arena& arena, std::int64_t bytes, std::int64_t wanted) const;

  // Launches a kernel whose warps loop over `chunks` chunks of kChunkCols columns.
  template <class Args>
  void ForChunks(std::int64_t chunks, const Args& args) {
    queue->Launch({gpu.Blocks(CeilDiv(chunks, Args::kKernel.threads / kWarp))}, args);
  }

  // Returns a host copy of a device table that only uploads write, such as a layer's matrices. The copy is
  // cached until the next upload to the table, so only the first call waits for the GPU.
  template <class T>
  std::vector<T> OnHost(DeviceSpan<T> table) {
    std::vector<T> items(table.size());
    ReadTable(table.address(), table.size() * sizeof(T), items.data());
    return items;
  }
  // Returns a device copy of a table that recurs, such as the peers' inboxes. The copy is cached by its
  // contents, so only the first call uploads it.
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

  // Copies to the GPU, and drops the cached host tables that this overwrites. Safe to call from any thread.
  void Upload(const void* host, std::int64_t bytes, void* target);
  // Uploads `items` into `scratch`, and returns their device address.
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
  std::map<const std::byte*, std::string> host_tables_;  // By device address. No two overlap.
  std::map<std::string, DeviceMemory> gpu_tables_;       // By contents.
};

}  // namespace moiety::cuda
