#include "transport/network_devices.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <memory>

#include "base/file_descriptor.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

std::uint32_t Ipv4(const sockaddr* address) {
  return reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr;
}

bool IsNear(const fs::path& device) {
  int node = -1;
  cpu_set_t cpus;
  if (!(std::ifstream(device / "device/numa_node") >> node) || node < 0 ||
      sched_getaffinity(0, sizeof(cpus), &cpus) != 0) {
    return true;
  }
  const fs::path folder = "/sys/devices/system/node/node" + std::to_string(node);
  std::error_code ignored;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus) && exists(folder / ("cpu" + std::to_string(cpu)), ignored)) return true;
  }
  return false;
}

// Keeps only the devices that pass the test, unless none does.
template <class Test>
void Prefer(std::vector<NetworkDevice>& devices, const Test& test) {
  if (std::ranges::any_of(devices, test))
    std::erase_if(devices, [&](const NetworkDevice& d) { return !test(d); });
}

}  // namespace

std::vector<NetworkDevice> ListNetworkDevices() {
  std::vector<NetworkDevice> devices;
  std::error_code ignored;
  for (const fs::path& card : fs::directory_iterator("/sys/class/infiniband", ignored)) {
    for (const fs::path& port : fs::directory_iterator(card / "ports", ignored)) {
      constexpr int kActive = 4;
      if (int state = 0; std::ifstream(port / "state") >> state && state == kActive) {
        devices.push_back(
            {card.filename().string() + ":" + port.filename().string(), /*rdma=*/true, IsNear(card)});
      }
    }
  }
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return devices;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  for (const ifaddrs* item = list; item != nullptr; item = item->ifa_next) {
    if (item->ifa_addr == nullptr || item->ifa_addr->sa_family != AF_INET) continue;
    if ((item->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING) continue;
    devices.push_back({item->ifa_name, /*rdma=*/false, IsNear(fs::path("/sys/class/net") / item->ifa_name),
                       Ipv4(item->ifa_addr), Ipv4(item->ifa_netmask)});
  }
  return devices;
}

std::optional<std::uint32_t> LocalAddressToward(const std::string& host) {
  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (host.empty() || getaddrinfo(host.c_str(), "9", &hints, &found) != 0) return std::nullopt;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  // Connecting a datagram socket only looks up the route.
  const FileDescriptor probe(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr local{};
  socklen_t size = sizeof(local);
  if (connect(probe.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      getsockname(probe.get(), &local, &size) != 0) {
    return std::nullopt;
  }
  return Ipv4(&local);
}

std::string ChooseNetworkDevices(const std::vector<NetworkDevice>& devices,
                                 std::optional<std::uint32_t> local_address) {
  std::string names;
  for (const bool rdma : {true, false}) {
    std::vector<NetworkDevice> kind = devices;
    std::erase_if(kind, [&](const NetworkDevice& device) { return device.rdma != rdma; });
    if (local_address) {
      Prefer(kind, [&](const NetworkDevice& device) {
        return ((device.address ^ *local_address) & device.netmask) == 0;
      });
    }
    Prefer(kind, [](const NetworkDevice& device) { return device.near; });
    for (const NetworkDevice& device : kind) names += (names.empty() ? "" : ",") + device.name;
  }
  return names;
}

}  // namespace moiety
