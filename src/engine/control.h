#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "engine/messages.h"

// The sockets that carry control messages. Each object belongs to one thread.

namespace moiety {

inline constexpr const char* kClusterKeyVariable = "MOIETY_CLUSTER_KEY";

// Returns "tcp://HOST:PORT". TCP connections are encrypted, and both ends need the same MOIETY_CLUSTER_KEY.
std::string TcpEndpoint(const std::string& host, int port);

// The coordinator's end of the control connections. Local workers use an abstract Unix socket, which leaves
// no file behind.
class ControlServer {
 public:
  // The identity of one connection: its ZeroMQ routing id, and whether it came over TCP.
  struct Client {
    std::string name;
    bool remote = false;

    auto operator<=>(const Client&) const = default;  // NOLINT: clang-tidy 14 misreads it
  };
  // A received message with its sender.
  struct Envelope {
    Client sender;
    // The message, not decoded since the sender may be unknown. Unset if a remote client has disconnected.
    std::optional<std::string_view> bytes;
    std::shared_ptr<const void> owner;  // Of `bytes`.
  };

  ControlServer();
  ~ControlServer();

  const std::string& local_endpoint() const { return local_endpoint_; }
  // Starts to accept remote workers. Throws if the address is beyond loopback and there is no cluster key.
  void Listen(const std::string& host, int port);

  // Sends without blocking. A message for a client that has gone is dropped.
  void Send(const Client& client, const Message& message);
  // Returns the next message, or nothing after `timeout` or when `wake_fd` becomes readable.
  std::optional<Envelope> Receive(std::chrono::milliseconds timeout, int wake_fd);

 private:
  struct Sockets;

  std::string local_endpoint_;
  std::unique_ptr<Sockets> sockets_;
};

// A worker's end of a control connection.
class ControlClient {
 public:
  ControlClient(const std::string& endpoint, const std::string& name);
  ~ControlClient();

  // Retries until the coordinator accepts. On refusal or timeout, throws an Error that says why.
  void AwaitConnection(std::chrono::duration<double> timeout);
  // Returns whether the connection has ended: the coordinator has gone, or has been unreachable for 30 s.
  bool Closed();

  void Send(const Message& message);
  // Returns the next message, or nothing after `timeout` or when `wake_fd` becomes readable.
  std::optional<Message> Receive(std::chrono::milliseconds timeout, int wake_fd = -1);

 private:
  struct Sockets;

  std::string endpoint_;
  std::unique_ptr<Sockets> sockets_;
};

}  // namespace moiety
