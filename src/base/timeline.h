#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/futex.h"

// Profiling of a rank's steps, by activity.

namespace moiety {

enum class Activity : std::uint8_t {
  kStep,
  kAttention,
  kLinearAttention,
  kIndexer,
  kCompressor,
  kResidualStreams,
  kNgrams,
  kDenseFfn,
  kDispatch,
  kExperts,
  kDisk,
  kPacking,
  kCombine,
  kAllReduce,
  kPipeline,
  kHead,
  kWaiting,
};

inline constexpr int kActivities = static_cast<int>(Activity::kWaiting) + 1;

// One timed activity: an event of a trace.
struct Interval {
  Activity activity = Activity::kStep;
  int micro_batch = 0;
  int layer = 0;
  std::int64_t start_ns = 0;  // Wall-clock time, which hosts have in common.
  std::int64_t duration_ns = 0;
};

// A record of where a rank's time goes: totals by activity, and optionally each interval. Not thread-safe.
class Timeline {
 public:
  // A scoped timer, which adds its lifetime to the timeline.
  class Scope {
   public:
    Scope(Timeline& timeline, Activity activity) : timeline_(timeline), activity_(activity) {}
    ~Scope() { timeline_.Add(activity_, start_, Clock::now() - start_); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Timeline& timeline_;
    Activity activity_;
    Deadline start_ = Clock::now();
  };

  // Without `keeps_intervals`, only the totals are kept.
  explicit Timeline(bool keeps_intervals = false) : keeps_intervals_(keeps_intervals) {}

  [[nodiscard]] Scope Time(Activity activity) { return {*this, activity}; }
  // Sets the micro-batch and layer that label the intervals from now on.
  void Enter(int micro_batch, int layer) {
    micro_batch_ = micro_batch;
    layer_ = layer;
  }

  int layer() const { return layer_; }
  Clock::duration Total(Activity activity) const { return totals_[static_cast<int>(activity)]; }
  std::vector<Interval> TakeIntervals() { return std::exchange(intervals_, {}); }

 private:
  void Add(Activity activity, Deadline start, std::chrono::nanoseconds duration) {
    totals_[static_cast<int>(activity)] += duration;
    if (!keeps_intervals_) return;
    const std::chrono::nanoseconds on_calendar = start.time_since_epoch() + to_calendar_;
    intervals_.push_back({activity, micro_batch_, layer_, on_calendar.count(), duration.count()});
  }

  bool keeps_intervals_;
  std::chrono::nanoseconds to_calendar_ =
      std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
  int micro_batch_ = 0;
  int layer_ = 0;
  std::array<Clock::duration, kActivities> totals_{};
  std::vector<Interval> intervals_;
};

}  // namespace moiety
