#pragma once

#include <string>
#include <vector>

#include "ops/accelerator.h"
#include "transport/transport.h"

namespace moiety {

// An exchange of GPU memory handles, which lets the ranks of a host read each other's GPU memory. A handle is
// a file descriptor that cannot be opened again by its path, so it travels over a Unix socket.
class HandlePassing {
 public:
  using Import = FunctionRef<DeviceMemory(const FileDescriptor& handle)>;

  // A rank without a GPU takes part too, and shares nothing.
  explicit HandlePassing(bool has_gpu);

  // Returns what peers need to reach this rank's socket, for the transport's handshake. Empty without a GPU.
  const std::string& note() const { return note_; }

  // Sends this rank's handle to the peers on its host and imports theirs. Returns the imported memory by
  // rank, empty unless the access is mutual. Every rank of the transport calls this.
  std::vector<DeviceMemory> Swap(const ep::Group& group, const Transport& transport,
                                 const FileDescriptor& own, Import import) const;

 private:
  FileDescriptor socket_;
  std::string note_;  // The socket's name, which any process can see, and then a password.
};

}  // namespace moiety
