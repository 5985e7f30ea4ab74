#include "engine/control.h"

#include <array>
#include <cerrno>
#include <zmq.hpp>

#include "base/error.h"

namespace moiety {
namespace {

struct OwnedSocket {
  explicit OwnedSocket(zmq::socket_type type) : socket(context, type) { socket.set(zmq::sockopt::linger, 0); }

  zmq::context_t context;
  zmq::socket_t socket;
};

// Repeats a call that a signal interrupted, as a debugger or a profiler does.
template <class Call>
auto Uninterrupted(const Call& call) {
  for (;;) {
    try {
      return call();
    } catch (const zmq::error_t& error) {
      if (error.num() != EINTR) Fail("the control connection failed: {}", error.what());
    }
  }
}

}  // namespace

struct ControlServer::Socket : OwnedSocket {
  using OwnedSocket::OwnedSocket;
};

struct ControlClient::Socket : OwnedSocket {
  using OwnedSocket::OwnedSocket;
};

ControlServer::ControlServer(const std::string& name)
    : endpoint_("ipc://@" + name),
      socket_(Uninterrupted([] { return std::make_unique<Socket>(zmq::socket_type::router); })) {
  Uninterrupted([&] { socket_->socket.bind(endpoint_); });
}

ControlServer::~ControlServer() = default;

void ControlServer::Send(const std::string& client, const Message& message) {
  const std::string bytes = Encode(message);
  Uninterrupted([&] { return socket_->socket.send(zmq::buffer(client), zmq::send_flags::sndmore); });
  Uninterrupted([&] { return socket_->socket.send(zmq::buffer(bytes)); });
}

std::optional<ControlServer::Envelope> ControlServer::Receive(std::chrono::milliseconds timeout,
                                                              int wake_fd) {
  std::array<zmq::pollitem_t, 2> items = {
      {{socket_->socket.handle(), 0, ZMQ_POLLIN, 0}, {nullptr, wake_fd, ZMQ_POLLIN, 0}}};
  Uninterrupted([&] { return zmq::poll(items, timeout); });
  if ((items[0].revents & ZMQ_POLLIN) == 0) return std::nullopt;

  // The parts of a message arrive together: the sender's name, then whatever it sent.
  Envelope envelope;
  zmq::message_t part;
  for (std::string* field = &envelope.sender; field == &envelope.sender || part.more();
       field = &envelope.bytes) {
    Uninterrupted([&] { return socket_->socket.recv(part); });
    *field = part.to_string();
  }
  return envelope;
}

ControlClient::ControlClient(const std::string& endpoint, const std::string& name)
    : socket_(std::make_unique<Socket>(zmq::socket_type::dealer)) {
  socket_->socket.set(zmq::sockopt::routing_id, name);
  socket_->socket.connect(endpoint);
}

ControlClient::~ControlClient() = default;

// The queue fills only with heartbeats to a coordinator that is suspended, and those may be dropped.
void ControlClient::Send(const Message& message) {
  const std::string bytes = Encode(message);
  Uninterrupted([&] { return socket_->socket.send(zmq::buffer(bytes), zmq::send_flags::dontwait); });
}

Message ControlClient::Receive() {
  zmq::message_t part;
  Uninterrupted([&] { return socket_->socket.recv(part); });
  return Decode(part.to_string_view());
}

}  // namespace moiety
