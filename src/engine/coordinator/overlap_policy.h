#pragma once

#include <array>
#include <cstdint>

namespace moiety {

enum class Overlap { kAuto, kOn, kOff };

// The policy for two-batch overlap: whether a step is split into two micro-batches. Splitting hides waits but
// reads the weights twice, and which matters more depends on the model, the link and the batch. So for each
// step size at which ranks do wait, the policy times both ways and keeps to the quicker. The choice changes
// no bit of any result.
class OverlapPolicy {
 public:
  explicit OverlapPolicy(Overlap mode) : mode_(mode) {}

  // Returns the number of micro-batches for a step. `tokens` is the most that any replica has.
  int MicroBatches(int tokens);
  // Records a step's timing. `waiting_us` is the least that any rank waited: the part that better load
  // balance would not have saved.
  void Record(int tokens, int micro_batches, std::int64_t step_us, std::int64_t waiting_us);

 private:
  // A window of the latest measurements. Noise only ever adds time, so the minimum is the one to trust.
  class Recent {
   public:
    void Add(double value) { values_[count_++ % values_.size()] = value; }
    bool known() const { return count_ >= 2; }
    double least() const;

   private:
    std::array<double, 4> values_{};
    std::uint64_t count_ = 0;
  };

  // The measurements of steps whose token counts are within a factor of two.
  struct SizeBucket {
    Recent whole;          // Time per token with one micro-batch.
    Recent split;          // Time per token with two.
    Recent waiting_share;  // The share of an unsplit step that is spent waiting.
    std::uint64_t steps = 0;
  };

  Overlap mode_;
  std::array<SizeBucket, 32> buckets_;
};

}  // namespace moiety
