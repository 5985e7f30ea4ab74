#include "engine/control.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sodium.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <tuple>
#include <zmq.hpp>

#include "base/error.h"
#include "base/futex.h"
#include "base/random.h"

namespace moiety {
namespace {

using namespace std::chrono_literals;

constexpr int kHandshakeMs = 5'000;
constexpr int kOutOfReachMs = 30'000;
constexpr int kFarewellMs = 200;
// ZeroMQ drops what exceeds this. It is far above the KV pages that may be on their way.
constexpr int kMostQueuedMessages = 1 << 16;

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

std::string_view ClusterKey() {
  const char* variable = std::getenv(kClusterKeyVariable);
  std::string_view key = variable == nullptr ? "" : variable;
  // A key that was read from a file often keeps its line end.
  while (key.ends_with('\n') || key.ends_with('\r')) key.remove_suffix(1);
  return key;
}

// The server's CURVE key pair, derived from the cluster key. CURVE never reveals the public key, and a client
// cannot connect without it, so the public key serves as the shared secret.
struct ServerKeys {
  ServerKeys() {
    // The hash is slow on purpose, so that a weak key is hard to guess from a recorded handshake.
    constexpr std::size_t kHashMemory = 16 << 20;
    const auto* salt = reinterpret_cast<const unsigned char*>("moiety-cluster-1");
    const std::string_view key = ClusterKey();
    if (sodium_init() < 0 ||
        crypto_pwhash(secret.data(), secret.size(), key.data(), key.size(), salt, /*opslimit=*/3, kHashMemory,
                      crypto_pwhash_ALG_ARGON2ID13) != 0 ||
        crypto_scalarmult_base(known.data(), secret.data()) != 0) {
      Fail("cannot derive keys from {}", kClusterKeyVariable);
    }
  }

  std::array<unsigned char, crypto_box_SECRETKEYBYTES> secret{};
  std::array<unsigned char, crypto_box_PUBLICKEYBYTES> known{};
};

zmq::socket_t NewSocket(zmq::context_t& context, zmq::socket_type type) {
  zmq::socket_t socket(context, type);
  socket.set(zmq::sockopt::linger, 0);
  socket.set(zmq::sockopt::handshake_ivl, kHandshakeMs);
  socket.set(zmq::sockopt::sndhwm, kMostQueuedMessages);
  return socket;
}

// Returns a message as ZeroMQ takes it without a copy.
zmq::message_t Packed(const Message& message) {
  auto bytes = std::make_unique<std::string>(Encode(message));
  const auto release = [](void*, void* owner) { delete static_cast<std::string*>(owner); };
  zmq::message_t packed(bytes->data(), bytes->size(), release, bytes.get());
  std::ignore = bytes.release();
  return packed;
}

// A reader of a ZeroMQ socket's connection events, such as handshakes and disconnects.
class Monitor {
 public:
  struct Event {
    int kind;
    int fd;
  };

  Monitor(zmq::context_t& context, zmq::socket_t& watched, int kinds)
      : watched_(watched), socket_(NewSocket(context, zmq::socket_type::pair)) {
    if (zmq_socket_monitor(watched.handle(), "inproc://monitor", kinds) != 0) throw zmq::error_t();
    socket_.connect("inproc://monitor");
  }
  // Stops the monitoring, or ZeroMQ's thread would wait for ever to deliver the next event.
  ~Monitor() { zmq_socket_monitor(watched_.handle(), nullptr, 0); }

  zmq::pollitem_t item() { return {socket_.handle(), 0, ZMQ_POLLIN, 0}; }

  std::optional<Event> Next() {
    zmq::message_t head;
    zmq::message_t address;
    if (!Uninterrupted([&] { return socket_.recv(head, zmq::recv_flags::dontwait); })) return std::nullopt;
    Uninterrupted([&] { return socket_.recv(address); });
    std::uint16_t kind = 0;
    std::int32_t fd = 0;
    std::memcpy(&kind, head.data(), sizeof(kind));
    std::memcpy(&fd, head.data<char>() + sizeof(kind), sizeof(fd));
    return Event{kind, fd};
  }

 private:
  zmq::socket_t& watched_;
  zmq::socket_t socket_;
};

// Returns a host's IPv4 address, since ZeroMQ binds only to numeric addresses and interface names.
in_addr Resolve(const std::string& host) {
  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found); error != 0) {
    Fail<InvalidArgumentError>("master_addr is {}, which has no IPv4 address: {}", Quoted(host),
                               gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  return reinterpret_cast<const sockaddr_in*>(found->ai_addr)->sin_addr;
}

}  // namespace

std::string TcpEndpoint(const std::string& host, int port) { return fmt::format("tcp://{}:{}", host, port); }

struct ControlServer::Sockets {
  zmq::context_t context;
  zmq::socket_t local = NewSocket(context, zmq::socket_type::router);
  zmq::socket_t remote = NewSocket(context, zmq::socket_type::router);
  Monitor monitor{context, remote, ZMQ_EVENT_DISCONNECTED};
  std::map<int, std::string> name_of_fd;
  std::deque<std::string> closed;
  bool remote_first = false;
};

ControlServer::ControlServer()
    : local_endpoint_(fmt::format("ipc://@moiety-{:016x}", RandomBits())),
      sockets_(Uninterrupted([] { return std::make_unique<Sockets>(); })) {
  Uninterrupted([&] { sockets_->local.bind(local_endpoint_); });
}

ControlServer::~ControlServer() = default;

void ControlServer::Listen(const std::string& host, int port) {
  const in_addr address = Resolve(host);
  if (ntohl(address.s_addr) >> IN_CLASSA_NSHIFT != IN_LOOPBACKNET && ClusterKey().empty()) {
    Fail<InvalidArgumentError>(
        "master_addr is {}, which is beyond loopback: set {} to the same secret here and for "
        "every worker",
        Quoted(host), kClusterKeyVariable);
  }
  std::array<char, INET_ADDRSTRLEN> number{};
  inet_ntop(AF_INET, &address, number.data(), number.size());
  zmq::socket_t& socket = sockets_->remote;
  try {
    socket.set(zmq::sockopt::linger, kFarewellMs);
    socket.set(zmq::sockopt::maxmsgsize, std::int64_t{1} << 31);
    socket.set(zmq::sockopt::curve_server, true);
    socket.set(zmq::sockopt::curve_secretkey, zmq::buffer(ServerKeys().secret));
    socket.bind(TcpEndpoint(number.data(), port));
  } catch (const zmq::error_t& error) {
    Fail<InvalidArgumentError>("cannot listen on {}:{}: {}", number.data(), port, error.what());
  }
}

void ControlServer::Send(const Client& client, const Message& message) {
  zmq::socket_t& socket = client.remote ? sockets_->remote : sockets_->local;
  zmq::message_t packed = Packed(message);
  Uninterrupted([&] { return socket.send(zmq::buffer(client.name), zmq::send_flags::sndmore); });
  Uninterrupted([&] { return socket.send(packed, zmq::send_flags::none); });
}

std::optional<ControlServer::Envelope> ControlServer::Receive(std::chrono::milliseconds timeout,
                                                              int wake_fd) {
  Sockets& own = *sockets_;
  std::array<zmq::pollitem_t, 4> items = {{{own.local.handle(), 0, ZMQ_POLLIN, 0},
                                           {own.remote.handle(), 0, ZMQ_POLLIN, 0},
                                           own.monitor.item(),
                                           {nullptr, wake_fd, ZMQ_POLLIN, 0}}};
  Uninterrupted(
      [&] { return zmq::poll(items.data(), wake_fd < 0 ? 3 : 4, own.closed.empty() ? timeout : 0ms); });
  // Disconnects are read before any message, so that a reused descriptor's old connection is not mistaken for
  // its new one.
  for (std::optional<Monitor::Event> event; items[2].revents != 0 && (event = own.monitor.Next());) {
    if (auto entry = own.name_of_fd.extract(event->fd)) own.closed.push_back(std::move(entry.mapped()));
  }
  const bool remote = items[1].revents != 0 && (items[0].revents == 0 || (own.remote_first ^= true));
  if (!remote && items[0].revents == 0) {
    if (own.closed.empty()) return std::nullopt;
    Envelope farewell{{std::move(own.closed.front()), true}};
    own.closed.pop_front();
    return farewell;
  }

  // The parts of a message arrive together: the sender's name, then whatever it sent.
  zmq::socket_t& socket = remote ? own.remote : own.local;
  zmq::message_t part;
  Uninterrupted([&] { return socket.recv(part); });
  Envelope envelope{{part.to_string(), remote}};
  while (part.more()) Uninterrupted([&] { return socket.recv(part); });
  if (remote) own.name_of_fd[zmq_msg_get(part.handle(), ZMQ_SRCFD)] = envelope.sender.name;
  const auto body = std::make_shared<zmq::message_t>(std::move(part));
  envelope.bytes = body->to_string_view();
  envelope.owner = body;
  return envelope;
}

struct ControlClient::Sockets {
  zmq::context_t context;
  zmq::socket_t socket = NewSocket(context, zmq::socket_type::dealer);
  Monitor monitor{context, socket, ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED};
};

ControlClient::ControlClient(const std::string& endpoint, const std::string& name)
    : endpoint_(endpoint), sockets_(std::make_unique<Sockets>()) {
  zmq::socket_t& socket = sockets_->socket;
  socket.set(zmq::sockopt::routing_id, name);
  if (endpoint.starts_with("tcp:")) {
    const ServerKeys server;
    std::array<unsigned char, crypto_box_PUBLICKEYBYTES> known{};
    std::array<unsigned char, crypto_box_SECRETKEYBYTES> secret{};
    crypto_box_keypair(known.data(), secret.data());
    socket.set(zmq::sockopt::curve_serverkey, zmq::buffer(server.known));
    socket.set(zmq::sockopt::curve_publickey, zmq::buffer(known));
    socket.set(zmq::sockopt::curve_secretkey, zmq::buffer(secret));
    socket.set(zmq::sockopt::connect_timeout, kHandshakeMs);
    socket.set(zmq::sockopt::heartbeat_ivl, 1'000);
    socket.set(zmq::sockopt::heartbeat_timeout, kOutOfReachMs);
  }
  if (zmq_connect(socket.handle(), endpoint.c_str()) != 0) {
    Fail<InvalidArgumentError>("{} is not a valid address", Quoted(endpoint));
  }
}

ControlClient::~ControlClient() = default;

void ControlClient::AwaitConnection(std::chrono::duration<double> timeout) {
  // A single refusal is not final, since it may come from a coordinator that is shutting down.
  constexpr int kRefusals = 3;
  const Deadline start = Clock::now();
  for (int refusals = 0; Clock::now() - start < timeout;) {
    const std::optional<Monitor::Event> event = sockets_->monitor.Next();
    if (!event) {
      std::array items = {sockets_->monitor.item()};
      Uninterrupted([&] { return zmq::poll(items, 50ms); });
    } else if (event->kind == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
      return;
    } else if (event->kind == ZMQ_EVENT_DISCONNECTED && ++refusals == kRefusals) {
      Fail("{} refuses this worker: {} is not the coordinator's, or no coordinator listens there", endpoint_,
           kClusterKeyVariable);
    }
  }
  Fail("no coordinator has answered at {} within {:g} s", endpoint_, timeout.count());
}

bool ControlClient::Closed() {
  while (const auto event = sockets_->monitor.Next()) {
    if (event->kind == ZMQ_EVENT_DISCONNECTED) return true;
  }
  return false;
}

// The queue fills only with heartbeats to a coordinator that is suspended, and those may be dropped.
void ControlClient::Send(const Message& message) {
  zmq::message_t packed = Packed(message);
  Uninterrupted([&] { return sockets_->socket.send(packed, zmq::send_flags::dontwait); });
}

std::optional<Message> ControlClient::Receive(std::chrono::milliseconds timeout, int wake_fd) {
  std::array<zmq::pollitem_t, 2> items = {
      {{sockets_->socket.handle(), 0, ZMQ_POLLIN, 0}, {nullptr, wake_fd, ZMQ_POLLIN, 0}}};
  Uninterrupted([&] { return zmq::poll(items.data(), wake_fd < 0 ? 1 : 2, timeout); });
  if (items[0].revents == 0) return std::nullopt;
  zmq::message_t part;
  Uninterrupted([&] { return sockets_->socket.recv(part); });
  return Decode(part.to_string_view());
}

}  // namespace moiety
