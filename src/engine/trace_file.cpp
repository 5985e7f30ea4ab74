#include "engine/trace_file.h"

#include <array>
#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace moiety {
namespace {

// The name of each Activity.
constexpr std::array kNames = {
    "step",    "attention",  "linear attention", "indexer", "compressor", "residual streams",
    "n-grams", "dense FFN",  "dispatch",         "experts", "disk",       "packing",
    "combine", "all-reduce", "pipeline",         "head",    "waiting"};
static_assert(kNames.size() == kActivities);

}  // namespace

TraceFile::TraceFile(const std::filesystem::path& path)
    : path_(path),
      file_(path),
      origin_ns_(std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count()) {
  if (!(file_ << "["))
    Fail<InvalidArgumentError>("cannot write the trace to {}: {}", path.string(), SystemMessage(errno));
}

TraceFile::~TraceFile() {
  if (!(file_ << "\n]\n" << std::flush))
    LogWarning(fmt::format("the trace in {} is incomplete: writing failed", path_.string()));
}

void TraceFile::Write(const std::string& event) {
  file_ << (std::exchange(empty_, false) ? "\n" : ",\n") << event;
}

void TraceFile::NameRank(int rank, const std::string& name) {
  Write(fmt::format(R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":"{}"}}}})", rank + 1, name));
  for (const int thread : {0, 1, 2}) {
    Write(fmt::format(R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})",
                      rank + 1, 3 * rank + thread + 1,
                      thread == 0 ? "steps" : fmt::format("micro-batch {}", thread - 1)));
  }
}

void TraceFile::Add(int rank, std::uint64_t step, std::span<const Interval> intervals) {
  for (const Interval& interval : intervals) {
    const int thread = interval.activity == Activity::kStep ? 0 : 1 + interval.micro_batch;
    Write(fmt::format(
        R"({{"ph":"X","name":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{"step":{},"layer":{}}}}})",
        kNames.at(static_cast<std::size_t>(interval.activity)), rank + 1, 3 * rank + thread + 1,
        1e-3 * static_cast<double>(interval.start_ns - origin_ns_),
        1e-3 * static_cast<double>(interval.duration_ns), step, interval.layer));
  }
  file_.flush();
}

}  // namespace moiety
