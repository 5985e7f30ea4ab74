#pragma once

#include <string>
#include <vector>

#include "ops/accelerator.h"
#include "transport/transport.h"

namespace moiety {

// Gives the ranks of a host access to each other's GPU memory. A handle is a file descriptor that cannot be
// opened again by its path, so it travels over a socket.
class HandlePassing {
 public:
  using Import = FunctionRef<DeviceMemory(const FileDescriptor& handle)>;

  // A rank without a GPU takes part too, and shares nothing.
  explicit HandlePassing(bool has_gpu);

  // For the transport's handshake. Empty without a GPU.
  const std::string& note() const { return note_; }

  // Every rank of the transport calls this. By rank, it returns the memory of those with which the access is
  // mutual, and nothing for the others.
  std::vector<DeviceMemory> Swap(const ep::Group& group, const Transport& transport,
                                 const FileDescriptor& own, Import import) const;

 private:
  FileDescriptor socket_;
  std::string note_;  // The socket's name, which any process can see, and then a password.
};

}  // namespace moiety
