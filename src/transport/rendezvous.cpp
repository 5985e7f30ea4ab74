// An all-gather over TCP that needs no lasting server. In each round, the first rank that can listen on the
// address is the server: it collects a message from every other rank and sends them all back.

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <list>
#include <memory>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/file_descriptor.h"
#include "base/futex.h"
#include "moiety/group.h"

namespace moiety::ep {
namespace {

using namespace std::chrono_literals;
using Messages = std::vector<std::string>;

constexpr std::uint64_t kRequestMark = 0x3f79'7465'696f'6d01;
constexpr std::uint64_t kReplyMark = 0x2179'7465'696f'6d01;
constexpr std::uint64_t kMaxMessageBytes = 1 << 20;
constexpr int kSliceMs = 50;

// The header of a message. A reply has a header and a message for each rank.
struct Frame {
  std::uint64_t mark;
  std::int32_t rank;
  std::int32_t size;
  std::uint64_t bytes;
};

std::string Framed(std::uint64_t mark, int rank, int size, const std::string& message) {
  const Frame frame{mark, rank, size, message.size()};
  return std::string(reinterpret_cast<const char*>(&frame), sizeof(frame)) + message;
}

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

// A connection that is read a piece at a time, so that a slow or foreign one holds up nobody.
struct Connection {
  enum class State { kReading, kComplete, kBroken };

  State ReadFrame(std::uint64_t mark) {
    for (;;) {
      const bool has_frame = bytes.size() >= sizeof(frame);
      if (has_frame) std::memcpy(&frame, bytes.data(), sizeof(frame));
      if (has_frame && (frame.mark != mark || frame.bytes > kMaxMessageBytes)) return State::kBroken;
      const std::size_t missing = sizeof(frame) + (has_frame ? frame.bytes : 0) - bytes.size();
      if (missing == 0) return State::kComplete;
      char piece[4096];
      const ssize_t count = recv(socket.get(), piece, std::min(missing, sizeof(piece)), 0);
      if (count <= 0) return count < 0 && WouldBlock() ? State::kReading : State::kBroken;
      bytes.append(piece, count);
    }
  }

  std::string TakeMessage() { return std::exchange(bytes, {}).substr(sizeof(frame)); }

  FileDescriptor socket;
  std::string bytes;
  Frame frame{};
};

// The all-gather of a Group made by Rendezvous. Each call is one round, as its server or as a client.
class TcpAllGather {
 public:
  TcpAllGather(const std::string& address, int rank, int size, std::chrono::milliseconds timeout,
               std::function<void()> on_idle)
      : address_(address), rank_(rank), size_(size), timeout_(timeout), on_idle_(std::move(on_idle)) {
    const std::size_t colon = address.rfind(':');
    host_ = address.substr(0, colon);
    if (host_.starts_with('[') && host_.ends_with(']')) host_ = host_.substr(1, host_.size() - 2);
    port_ = colon == std::string::npos ? "" : address.substr(colon + 1);
    const bool numeric =
        !port_.empty() && port_.size() <= 5 && port_.find_first_not_of("0123456789") == std::string::npos;
    if (host_.empty() || !numeric || std::stoi(port_) < 1 || std::stoi(port_) > 65535) {
      Fail<InvalidArgumentError>("the address is {}, but it must be HOST:PORT", Quoted(address));
    }
  }

  const std::string& host() const { return host_; }

  Messages operator()(const std::string& message, std::span<const int> expected) const {
    std::string problem;
    for (const Deadline deadline = Clock::now() + timeout_; problem.empty() || Clock::now() < deadline;
         Idle({}, 5)) {
      // The name is resolved on each try: it may appear only once the host's container has started.
      const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
      addrinfo* found = nullptr;
      if (const int error = getaddrinfo(host_.c_str(), port_.c_str(), &hints, &found); error != 0) {
        problem = gai_strerror(error);
        Idle({}, kSliceMs);
        continue;
      }
      const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
      if (FileDescriptor listener = Listen(*found); listener.valid())
        return RunServer(std::move(listener), message, expected);
      if (std::optional<Messages> messages = RunClient(*found, message, deadline)) return *messages;
      problem = "no rank is listening there";
    }
    Fail<RankError>("rank {} found no meeting at {} within {} s: {}", rank_, Quoted(address_),
                    std::chrono::duration<double>(timeout_).count(), problem);
  }

 private:
  static FileDescriptor Open(const addrinfo& address) {
    FileDescriptor fd(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    const int on = 1;
    setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    return fd;
  }

  static FileDescriptor Listen(const addrinfo& address) {
    FileDescriptor fd = Open(address);
    const bool listening =
        bind(fd.get(), address.ai_addr, address.ai_addrlen) == 0 && listen(fd.get(), kMaxRanks) == 0;
    return listening ? std::move(fd) : FileDescriptor();
  }

  void Idle(std::vector<pollfd> events, int milliseconds = kSliceMs) const {
    poll(events.data(), events.size(), milliseconds);
    if (on_idle_) on_idle_();
  }

  bool SendAll(const FileDescriptor& socket, std::string_view bytes, Deadline deadline) const {
    while (!bytes.empty()) {
      const ssize_t count = send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (count < 0 && (!WouldBlock() || Clock::now() >= deadline)) return false;
      if (count < 0) Idle({{socket.get(), POLLOUT, 0}});
      if (count > 0) bytes.remove_prefix(count);
    }
    return true;
  }

  Messages RunServer(FileDescriptor listener, const std::string& message,
                     std::span<const int> expected) const {
    Messages messages(size_);
    messages[rank_] = message;
    std::vector<FileDescriptor> clients(size_);
    std::list<Connection> arriving;
    const auto missing = [&](int rank) { return messages[rank].empty(); };
    for (const Deadline end = Clock::now() + timeout_;
         std::ranges::any_of(expected, missing) && Clock::now() < end;) {
      std::vector<pollfd> events = {{listener.get(), POLLIN, 0}};
      for (const Connection& connection : arriving) events.push_back({connection.socket.get(), POLLIN, 0});
      Idle(events);
      FileDescriptor accepted(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (accepted.valid()) arriving.push_back({std::move(accepted)});
      arriving.remove_if([&](Connection& connection) {
        const Connection::State state = connection.ReadFrame(kRequestMark);
        const Frame& frame = connection.frame;
        if (state != Connection::State::kComplete) return state == Connection::State::kBroken;
        if (frame.size != size_ || frame.rank == rank_) {
          SendAll(connection.socket, Framed(kReplyMark, -1, size_, ""), end);
        } else if (std::ranges::count(expected, frame.rank) > 0) {
          messages[frame.rank] = connection.TakeMessage();
          clients[frame.rank] = std::move(connection.socket);
        }
        return true;
      });
    }
    // The listener closes first, so that a client that hurries on to the next round does not land in this
    // one.
    listener = FileDescriptor();
    std::string reply;
    for (int rank = 0; rank < size_; ++rank) reply += Framed(kReplyMark, rank, size_, messages[rank]);
    const Deadline deadline = Clock::now() + timeout_;
    for (const FileDescriptor& client : clients) SendAll(client, reply, deadline);
    return messages;
  }

  // Takes part in a round as a client. Returns nothing if the server has gone, or was never there.
  std::optional<Messages> RunClient(const addrinfo& address, const std::string& message,
                                    Deadline deadline) const {
    Connection connection{Open(address)};
    if (connect(connection.socket.get(), address.ai_addr, address.ai_addrlen) != 0 && errno != EINPROGRESS)
      return {};
    if (!SendAll(connection.socket, Framed(kRequestMark, rank_, size_, message), deadline)) return {};
    Messages messages;
    // The server's own wait began before now, so its reply is due within one timeout.
    for (const Deadline end = Clock::now() + timeout_ + 1s; Count(messages) < size_;) {
      const Connection::State state = connection.ReadFrame(kReplyMark);
      if (state == Connection::State::kBroken || Clock::now() >= end) return {};
      if (state == Connection::State::kReading) {
        Idle({{connection.socket.get(), POLLIN, 0}});
      } else if (connection.frame.rank < 0) {
        Fail<InvalidArgumentError>("rank {} of {} does not fit the group at {}, which has {} ranks{}", rank_,
                                   size_, Quoted(address_), connection.frame.size,
                                   connection.frame.size == size_ ? " and that rank already" : "");
      } else {
        messages.push_back(connection.TakeMessage());
      }
    }
    return messages;
  }

  std::string address_;
  std::string host_;
  std::string port_;
  int rank_;
  int size_;
  std::chrono::milliseconds timeout_;
  std::function<void()> on_idle_;
};

}  // namespace

Group Rendezvous(const std::string& address, int rank, int size, std::chrono::milliseconds timeout,
                 std::function<void()> on_idle) {
  const TcpAllGather all_gather(address, rank, size,
                                std::min<std::chrono::milliseconds>(timeout, std::chrono::years(30)),
                                std::move(on_idle));
  return {rank, size, all_gather, all_gather.host()};
}

}  // namespace moiety::ep
