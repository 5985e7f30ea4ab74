#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "engine/messages.h"

// The sockets that carry control messages. Each object belongs to one thread.

namespace moiety {

// The coordinator's end. It listens on an abstract Unix socket, which leaves no file behind.
class ControlServer {
 public:
  struct Envelope {
    std::string sender;
    std::string bytes;  // Not decoded, since the sender may be a stranger.
  };

  explicit ControlServer(const std::string& name);
  ~ControlServer();

  const std::string& endpoint() const { return endpoint_; }

  // Never waits. A message for a client that has gone is dropped.
  void Send(const std::string& client, const Message& message);
  // Gives up after `timeout`, or when `wake_fd` can be read.
  std::optional<Envelope> Receive(std::chrono::milliseconds timeout, int wake_fd);

 private:
  struct Socket;

  std::string endpoint_;
  std::unique_ptr<Socket> socket_;
};

// A worker's end.
class ControlClient {
 public:
  ControlClient(const std::string& endpoint, const std::string& name);
  ~ControlClient();

  void Send(const Message& message);
  // Waits for as long as the coordinator lives: a worker is killed when it goes.
  Message Receive();

 private:
  struct Socket;

  std::unique_ptr<Socket> socket_;
};

}  // namespace moiety
