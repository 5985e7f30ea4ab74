#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

// The host's resource limits and identity.

namespace moiety {

// Returns the bytes of memory that this process may still use, within its container's limits. `root` stands
// for "/" in tests.
std::int64_t AvailableMemory(const std::filesystem::path& root = "/");
// Returns the container's CPU quota, rounded up to whole cores, if it has one.
std::optional<int> CpuQuota(const std::filesystem::path& root = "/");

// Returns a digest of the running program and of the C library, whose functions round the last bit.
std::uint64_t BuildIdentity();

std::string HostName();
// Returns a string that is equal for processes under the same running OS kernel.
std::string KernelIdentity();
// Returns a string that is equal for processes that share an OS kernel and a network namespace. A container
// with its own network counts as another host.
std::string HostIdentity();

}  // namespace moiety
