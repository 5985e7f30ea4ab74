#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace moiety {

struct NetworkDevice {
  std::string name;  // As UCX spells it: "eth0", or "mlx5_0:1".
  bool rdma = false;
  bool near = true;           // On a NUMA node that this process runs on, or on none.
  std::uint32_t address = 0;  // IPv4, if not RDMA.
  std::uint32_t netmask = 0;
};

// The devices that are up, without loopback.
std::vector<NetworkDevice> ListNetworkDevices();

// The IPv4 address that this host uses to reach `host`. No packet is sent to it.
std::optional<std::uint32_t> LocalAddressToward(const std::string& host);

// A value for UCX_NET_DEVICES: the RDMA ports, and the interfaces on the subnet of `local_address` if there
// are any; of each kind only the near ones, if there are any.
std::string ChooseNetworkDevices(const std::vector<NetworkDevice>& devices,
                                 std::optional<std::uint32_t> local_address);

}  // namespace moiety
