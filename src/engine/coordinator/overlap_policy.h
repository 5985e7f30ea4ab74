#pragma once

#include <array>
#include <cstdint>

namespace moiety {

enum class Overlap { kAuto, kOn, kOff };

// Decides whether a step is cut into two micro-batches. That hides waits, but reads the weights twice, and
// which counts for more depends on the model, the link and the batch. So for each size of step at which ranks
// do wait, it times both ways and keeps to the quicker. The choice changes no bit of any result.
class OverlapPolicy {
 public:
  explicit OverlapPolicy(Overlap mode) : mode_(mode) {}

  // `tokens` is the most that any replica has.
  int MicroBatches(int tokens);
  // `waiting_us` is the least that any rank waited: what no better balance between them would have saved.
  void Record(int tokens, int micro_batches, std::int64_t step_us, std::int64_t waiting_us);

 private:
  // A few of the latest values. Disturbances only ever add time, so the least is the one to trust.
  class Recent {
   public:
    void Add(double value) { values_[count_++ % values_.size()] = value; }
    bool known() const { return count_ >= 2; }
    double least() const;

   private:
    std::array<double, 4> values_{};
    std::uint64_t count_ = 0;
  };

  // Steps whose sizes are within a factor of two.
  struct Class {
    Recent whole;  // Time per token.
    Recent split;
    Recent waiting_share;  // Of whole steps.
    std::uint64_t steps = 0;
  };

  Overlap mode_;
  std::array<Class, 32> classes_;
};

}  // namespace moiety
