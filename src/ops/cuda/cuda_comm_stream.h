#pragma once

#include <map>

#include "ops/comm_stream.h"
#include "ops/cuda/kernels/all_to_all.h"
#include "ops/cuda/queue.h"

namespace moiety::cuda {

// The CUDA implementation of CommStream, which launches the kernels of kernels/all_to_all.h.
class CudaCommStream final : public CommStream {
 public:
  explicit CudaCommStream(Gpu& gpu) : gpu_(gpu), queue_(QueueOf(gpu)) {}

  DeviceMemory Allocate(std::int64_t bytes) override { return queue_->Allocate(bytes); }
  ExportedMemory Export(std::int64_t bytes) override { return queue_->Export(bytes); }
  DeviceMemory Import(const FileDescriptor& handle, std::int64_t bytes) override {
    return queue_->Import(handle, bytes);
  }
  std::shared_ptr<std::byte> AllocatePinned(std::int64_t bytes) override {
    return gpu_.AllocatePinned(bytes);
  }

  void Await(void* stream) override { queue_->Await(static_cast<CUstream>(stream)); }
  std::function<void(void*)> Mark() override { return queue_->Mark(); }
  void Synchronize() override { queue_->Synchronize(); }
  bool IsCapturing(void* stream) const override { return queue_->IsCapturing(static_cast<CUstream>(stream)); }
  void Copy(const void* source, std::int64_t bytes, void* target) override {
    queue_->Copy(source, bytes, target);
  }
  void CallHost(std::function<void()> call) override { queue_->CallHost(std::move(call)); }

  void Run(const all_to_all::SendTokens& work) override {
    queue_->Launch({gpu_.Blocks(work.plan.ranks * work.plan.local_blocks())}, NumberTokensArgs{work});
    queue_->Launch({gpu_.Blocks(std::max(work.plan.tokens, 1))}, PackTokensArgs{work});
  }
  void Run(const all_to_all::CountTokens& work) override { queue_->Launch({1}, CountArrivalsArgs{work}); }
  void Run(const all_to_all::ReceiveTokens& work) override {
    const int ranks = work.plan.ranks;
    queue_->Launch(
        {CeilDiv(gpu_.Blocks(std::int64_t{work.block_rows} * work.plan.local_blocks() + 1), ranks), ranks},
        UnpackTokensArgs{work});
  }
  void Run(const all_to_all::SendResults& work) override {
    queue_->Launch({gpu_.Blocks(std::int64_t{work.block_rows} * work.plan.local_blocks() + 1)},
                   PackResultsArgs{work});
  }
  void Run(const all_to_all::SumResults& work) override {
    const std::int64_t tasks =
        std::int64_t{work.plan.tokens} * CeilDiv(work.shape.hidden, kAllToAllThreads / kWarp * kChunkCols);
    queue_->Launch({gpu_.Blocks(tasks)}, AddResultsArgs{work});
  }
  void Run(const all_to_all::SendRuns& work) override {
    queue_->Launch({1}, PlanSentRunsArgs{work});
    Move(work.plan, work.outbox + work.plan.rows_offset(), work.plan.capacity);
  }
  void Run(const all_to_all::ReceiveRuns& work) override {
    queue_->Launch({1}, PlanReceivedRunsArgs{work});
    Move(work.plan, work.rows, work.room);
  }

 private:
  void Move(const all_to_all::RawPlan& plan, std::byte* target, std::int64_t most_rows) {
    queue_->Launch({gpu_.Blocks(most_rows)}, MoveRunsArgs{plan, target});
  }

  // Returns the one queue that all of a GPU's CommStreams share. Its host calls are then in one order on all
  // ranks. With a stream each, two ranks could each wait in a call that holds up the one the other waits for.
  static std::shared_ptr<Queue> QueueOf(Gpu& gpu) {
    static std::mutex mutex;
    static auto& queues = *new std::map<const Gpu*, std::weak_ptr<Queue>>;
    const std::lock_guard lock(mutex);
    std::shared_ptr<Queue> queue = queues[&gpu].lock();
    if (!queue) queues[&gpu] = queue = std::make_shared<Queue>(gpu, /*calls_host=*/true);
    return queue;
  }

  Gpu& gpu_;
  std::shared_ptr<Queue> queue_;
};

}  // namespace moiety::cuda
