#pragma once

#include <filesystem>
#include <fstream>
#include <span>
#include <string>

#include "base/timeline.h"

namespace moiety {

// A timeline in the Trace Event format, which Perfetto opens: a process for each rank, and a thread for each
// micro-batch. It is written as steps end, and can be opened even if it was never closed.
class TraceFile {
 public:
  explicit TraceFile(const std::filesystem::path& path);
  ~TraceFile();

  void NameRank(int rank, const std::string& name);
  void Add(int rank, std::uint64_t step, std::span<const Interval> intervals);

 private:
  void Write(const std::string& event);

  std::filesystem::path path_;
  std::ofstream file_;
  bool empty_ = true;
  std::int64_t origin_ns_;
};

}  // namespace moiety
