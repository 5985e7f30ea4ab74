// moiety-worker: the process of one rank. The engine starts it on its own host, and `moiety worker` on
// others.

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <span>

#include "base/error.h"
#include "base/random.h"
#include "engine/control.h"
#include "engine/process.h"
#include "engine/worker/service.h"

namespace moiety {
namespace {

constexpr const char* kUsage =
    "usage: moiety-worker --master-addr HOST [--master-port PORT] [--model PATH] [--expert-only] "
    "[--threads N] "
    "[--memory-bytes N] [--join-timeout SECONDS]";

template <class T>
std::optional<T> ParseNumber(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

// The command line's flags. Reading one removes it, so that any left over are known to be wrong.
class Flags {
 public:
  explicit Flags(std::span<char*> words) {
    for (std::size_t i = 0; i < words.size(); ++i) {
      std::string& value = values_[words[i]];
      if (words[i] != std::string_view("--expert-only") && i + 1 < words.size()) value = words[++i];
    }
  }

  std::optional<std::string> Text(const std::string& name) {
    auto entry = values_.extract(name);
    return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
  }

  template <class T>
  std::optional<T> Positive(const std::string& name, T most) {
    const std::optional<std::string> text = Text(name);
    const std::optional<T> value = ParseNumber<T>(text.value_or(""));
    if (text && !(value > 0 && value <= most))
      Fail("{} is {}, but it must be above 0 and at most {}", name, Quoted(*text), most);
    return value;
  }

  bool all_taken() const { return values_.empty(); }

 private:
  std::map<std::string, std::string> values_;
};

// Returns the rank that a launcher such as mpirun gave this process, or 0. It only orders the workers, so
// that a layout is the same in every run. A StatefulSet's pods sort by name.
int LauncherRank() {
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"}) {
    const char* text = std::getenv(name);
    if (const auto rank = ParseNumber<int>(text == nullptr ? "" : text)) return *rank;
  }
  return 0;
}

ServiceOptions ReadOptions(Flags flags) {
  const char* name = std::getenv(kWorkerIdVariable);
  if (const auto parent = flags.Positive("--parent", 1 << 30); parent && name != nullptr) {
    if (!DieWithParent(*parent)) std::_Exit(1);
    return {flags.Text("--connect").value_or(""), name};
  }
  const std::optional<std::string> host = flags.Text("--master-addr");
  const int port = flags.Positive("--master-port", 65535).value_or(kDefaultMasterPort);
  ServiceOptions options{.endpoint = TcpEndpoint(host.value_or(""), port),
                         .name = fmt::format("{:016x}{:016x}", RandomBits(), RandomBits()),
                         .master_addr = host,
                         .model = flags.Text("--model"),
                         .threads = flags.Positive("--threads", 1024),
                         .memory_limit = flags.Positive("--memory-bytes", std::int64_t{1} << 50),
                         .expert_only = flags.Text("--expert-only").has_value(),
                         .launcher_rank = LauncherRank(),
                         .join_timeout = flags.Positive("--join-timeout", 1e9).value_or(kDefaultJoinTimeout)};
  if (!host || !flags.all_taken()) throw Error(kUsage);
  return options;
}

}  // namespace
}  // namespace moiety

int main(int argc, char** argv) {
  try {
    moiety::ServiceOptions options = moiety::ReadOptions(moiety::Flags({argv + 1, argv + argc}));
    options.arguments = argv;
    moiety::Serve(options);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
  }
  return 1;
}
