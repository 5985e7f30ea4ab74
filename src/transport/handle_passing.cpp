#include "transport/handle_passing.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/log.h"
#include "base/random.h"

namespace moiety {
namespace {

constexpr int kNameLength = 32;
constexpr int kPasswordLength = 16;

// Returns the address of an abstract socket, whose name disappears with its process.
sockaddr_un SocketAddress(std::string_view note) {
  sockaddr_un address{AF_UNIX};
  note.copy(address.sun_path + 1, kNameLength);
  return address;
}

// A socket message that carries one file descriptor.
struct FdMessage {
  FdMessage() {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof(control);
  }
  FdMessage(const FdMessage&) = delete;
  FdMessage& operator=(const FdMessage&) = delete;

  struct {
    std::int32_t sender;
    char password[kPasswordLength];
  } body{};
  iovec part{&body, sizeof(body)};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{};
};

// The socket is connection-oriented, since a datagram socket's queue may hold as few as ten messages.
FileDescriptor NewSocket() {
  return FileDescriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

// A failure to send is not an error: the two ranks then do without each other's GPU memory.
void SendHandle(int sender, const FileDescriptor& handle, std::string_view note) {
  const sockaddr_un address = SocketAddress(note);
  const FileDescriptor socket = NewSocket();
  if (connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) return;
  FdMessage message;
  message.body.sender = sender;
  note.copy(message.body.password, kPasswordLength, kNameLength);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  *rights = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  const int fd = handle.get();
  std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
  sendmsg(socket.get(), &message.header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

// Returns the handles that have arrived, by sender.
std::vector<FileDescriptor> ReceiveHandles(const FileDescriptor& socket, int ranks, std::string_view note) {
  std::vector<FileDescriptor> handles(ranks);
  for (int i = 0; i < 2 * ranks; ++i) {
    const FileDescriptor connection(accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!connection.valid()) break;
    FdMessage message;
    if (recvmsg(connection.get(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) <= 0) continue;
    const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) continue;
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
    FileDescriptor handle(fd);
    const int sender = message.body.sender;
    if (note.ends_with({message.body.password, kPasswordLength}) && sender >= 0 && sender < ranks)
      handles[sender] = std::move(handle);
  }
  return handles;
}

}  // namespace

HandlePassing::HandlePassing(bool has_gpu) {
  if (!has_gpu) return;
  note_ = fmt::format("moiety-gpu-link-{:016x}{:016x}", RandomBits(), RandomBits());
  socket_ = NewSocket();
  const sockaddr_un address = SocketAddress(note_);
  if (!socket_.valid() ||
      bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      listen(socket_.get(), ep::kMaxRanks) != 0)
    Fail("cannot open a socket for sharing GPU memory: {}", SystemMessage(errno));
}

std::vector<DeviceMemory> HandlePassing::Swap(const ep::Group& group, const Transport& transport,
                                              const FileDescriptor& own, Import import) const {
  std::vector<DeviceMemory> imported(group.size);
  std::vector<int> present;
  std::vector<int> neighbours;
  int gpus = 0;
  for (int peer = 0; peer < group.size; ++peer) {
    if (!transport.IsConnected(peer)) continue;
    present.push_back(peer);
    if (transport.note(peer).size() != kNameLength + kPasswordLength) continue;
    ++gpus;
    if (own.valid() && peer != group.rank && transport.ReadsInPlace(peer)) neighbours.push_back(peer);
  }
  if (gpus < 2) return imported;

  for (const int peer : neighbours) SendHandle(group.rank, own, transport.note(peer));
  group.Gather("sent", present);
  const std::vector<FileDescriptor> handles = ReceiveHandles(socket_, group.size, note_);
  std::string reached(group.size, '0');
  for (const int peer : neighbours) {
    try {
      if (!handles[peer].valid()) Fail("its handle has not come");
      imported[peer] = import(handles[peer]);
      reached[peer] = '1';
    } catch (const Error& error) {
      LogWarning(fmt::format("rank {} cannot read the GPU memory of rank {} ({}); rows go through the host",
                             group.rank, peer, error.what()));
    }
  }
  const std::vector<std::string> all = group.Gather(reached, present);
  for (const int peer : neighbours) {
    if (Count(all.at(peer)) != group.size || all[peer][group.rank] != '1') imported[peer] = {};
  }
  return imported;
}

}  // namespace moiety
