#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "engine/messages.h"

// The sockets that carry control messages. Each object belongs to one thread.

namespace moiety {

inline constexpr const char* kClusterKeyVariable = "MOIETY_CLUSTER_KEY";

// "tcp://HOST:PORT". Connections to it are encrypted, and need the same MOIETY_CLUSTER_KEY at both ends.
std::string TcpEndpoint(const std::string& host, int port);

// The coordinator's end. Local workers use an abstract Unix socket, which leaves no file behind.
class ControlServer {
 public:
  struct Client {
    std::string name;
    bool remote = false;

    auto operator<=>(const Client&) const = default;  // NOLINT: clang-tidy 14 misreads it
  };
  struct Envelope {
    Client sender;
    // Not decoded, since the sender may be a stranger. Unset if a remote client's connection has closed.
    std::optional<std::string> bytes;
  };

  ControlServer();
  ~ControlServer();

  const std::string& local_endpoint() const { return local_endpoint_; }
  // Throws if the address is beyond loopback and there is no key.
  void Listen(const std::string& host, int port);

  // Never waits. A message for a client that has gone is dropped.
  void Send(const Client& client, const Message& message);
  // Gives up after `timeout`, or when `wake_fd` can be read.
  std::optional<Envelope> Receive(std::chrono::milliseconds timeout, int wake_fd);

 private:
  struct Sockets;

  std::string local_endpoint_;
  std::unique_ptr<Sockets> sockets_;
};

// A worker's end.
class ControlClient {
 public:
  ControlClient(const std::string& endpoint, const std::string& name);
  ~ControlClient();

  // Tries until the coordinator has accepted the connection. Throws an Error that says why it has not.
  void AwaitConnection(std::chrono::duration<double> timeout);
  // Whether the connection has ended since: the coordinator has gone, or has been out of reach for 30 s.
  bool Closed();

  void Send(const Message& message);
  // Gives up after `timeout`, or when `wake_fd` can be read.
  std::optional<Message> Receive(std::chrono::milliseconds timeout, int wake_fd = -1);

 private:
  struct Sockets;

  std::string endpoint_;
  std::unique_ptr<Sockets> sockets_;
};

}  // namespace moiety
