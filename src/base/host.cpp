#include "base/host.h"

#include <fcntl.h>
#include <gnu/libc-version.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "base/checksum.h"
#include "base/file_descriptor.h"
#include "base/file_io.h"
#include "base/mapping.h"
#include "base/random.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

// Returns the number after `key` on a line of the file, or the file's first word if `key` is empty. A value
// of "max" gives nullopt.
std::optional<std::int64_t> ReadNumber(const fs::path& file, std::string_view key = "") {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    std::int64_t value = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> value) return value;
  }
  return std::nullopt;
}

// Returns this process's cgroup and its ancestors, since the limits of all of them apply. Version 1 has a
// hierarchy for each `controller`, and version 2 has one with no name. In a container only the root may
// exist.
std::vector<fs::path> ControlGroups(const fs::path& root, const std::string& controller = "") {
  std::vector<fs::path> groups = {root / "sys/fs/cgroup" / controller};
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(stream, id, ':') &&
                                          std::getline(stream, controllers, ':') &&
                                          std::getline(stream, path);) {
    if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    for (const fs::path& part : fs::path(path).relative_path()) groups.push_back(groups.back() / part);
  }
  return groups;
}

}  // namespace

std::int64_t AvailableMemory(const fs::path& root) {
  const auto free_kib = ReadNumber(root / "proc/meminfo", "MemAvailable:");
  std::int64_t available = free_kib ? *free_kib * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  // A group's page cache can be reclaimed, so only its anonymous memory counts as used.
  const auto apply = [&](const fs::path& limit_file, std::string_view used_key) {
    if (const auto limit = ReadNumber(limit_file)) {
      const auto used = ReadNumber(limit_file.parent_path() / "memory.stat", used_key);
      available = std::min(available, *limit - used.value_or(0));
    }
  };
  for (const fs::path& group : ControlGroups(root)) apply(group / "memory.max", "anon ");
  for (const fs::path& group : ControlGroups(root, "memory"))
    apply(group / "memory.limit_in_bytes", "total_rss ");
  return std::max<std::int64_t>(available, 0);
}

std::optional<int> CpuQuota(const fs::path& root) {
  std::optional<int> cores;
  const auto apply = [&](std::int64_t quota, std::int64_t period) {
    if (quota <= 0 || period <= 0) return;
    const auto limit = static_cast<int>(CeilDiv(quota, period));
    cores = std::min(cores.value_or(limit), limit);
  };
  for (const fs::path& group : ControlGroups(root)) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    if (std::ifstream(group / "cpu.max") >> quota >> period) apply(quota, period);
  }
  for (const fs::path& group : ControlGroups(root, "cpu")) {
    apply(ReadNumber(group / "cpu.cfs_quota_us").value_or(0),
          ReadNumber(group / "cpu.cfs_period_us").value_or(0));
  }
  return cores;
}

std::uint64_t BuildIdentity() {
  const FileDescriptor file(open("/proc/self/exe", O_RDONLY | O_CLOEXEC));
  CheckCall(file.valid());
  const Mapping program = Mapping::Shared(file.get(), lseek(file.get(), 0, SEEK_END), Mapping::Access::kRead);
  return Checksum(std::span(program.data(), program.size()), Digest(gnu_get_libc_version()));
}

std::string HostName() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
}

std::string KernelIdentity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot.empty() ? HostName() : boot;
}

std::string HostIdentity() {
  std::error_code ignored;
  return KernelIdentity() + std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
}

}  // namespace moiety
