#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace moiety {

// What this process may use of its host, container limits included. `root` stands for "/" in tests.
std::int64_t AvailableMemory(const std::filesystem::path& root = "/");
std::optional<int> CpuQuota(const std::filesystem::path& root = "/");

std::string HostName();
// Equal for processes that share a kernel.
std::string KernelIdentity();
// Equal for processes that share a kernel and a network. Containers with their own network are other hosts.
std::string HostIdentity();

}  // namespace moiety
