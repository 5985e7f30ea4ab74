#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// The choice of the network devices that UCX uses.

namespace moiety {

// An RDMA port or an IPv4 interface of this host.
struct NetworkDevice {
  std::string name;  // As UCX spells it: "eth0", or "mlx5_0:1".
  bool rdma = false;
  bool near = true;           // On a NUMA node that this process runs on, or on none.
  std::uint32_t address = 0;  // IPv4, if not RDMA.
  std::uint32_t netmask = 0;
};

// Returns the devices that are up, without loopback.
std::vector<NetworkDevice> ListNetworkDevices();

// Returns the IPv4 address that this host uses to reach `host`. No packet is sent to `host`.
std::optional<std::uint32_t> LocalAddressToward(const std::string& host);

// Returns a value for UCX_NET_DEVICES, with RDMA ports and interfaces. Interfaces on the subnet of
// `local_address` are preferred, and then, of each kind, the near devices. A preference that no device meets
// is ignored.
std::string ChooseNetworkDevices(const std::vector<NetworkDevice>& devices,
                                 std::optional<std::uint32_t> local_address);

}  // namespace moiety
