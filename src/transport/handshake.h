#pragma once

#include <memory>
#include <string>
#include <vector>

#include "moiety/group.h"
#include "transport/shared_memory_link.h"
#include "transport/ucx_link.h"

namespace moiety {

// One rank's settings for a Transport.
struct TransportOptions {
  std::int64_t channel_bytes = 0;  // Reserved as address space. Only what is written costs memory.
  std::string terms;               // What all ranks must agree on, in words for an error message.
  std::string note;                // A string that the other ranks get from Transport::note.
  std::uint32_t epoch = 0;
  // Whether this rank was in the group before. If any rank was, the group forms without the ranks that do not
  // show up.
  bool survivor = false;
  // Whether the transport's destructor gives peers on other hosts a moment to take this rank's last messages.
  bool lingers = true;
};

// The error that every rank of a group throws when one of them cannot do its part of the handshake.
class HandshakeError : public Error {
 public:
  HandshakeError(int failed_rank, const std::string& why)
      : Error("rank " + std::to_string(failed_rank) + ": " + why), rank(failed_rank), reason(why) {}

  int rank;
  std::string reason;
};

// What a rank has learnt of a peer in a handshake.
struct PeerFacts {
  std::int64_t channel_bytes = 0;
  std::string note;
  std::string host;
};

// A rank's links, and what it knows of each peer. At first it reaches only itself.
struct Links {
  Links(int rank, int ranks, const TransportOptions& options);

  void Disconnect(int peer);

  std::unique_ptr<SharedMemoryLink> local;
  std::unique_ptr<UcxLink> remote;  // Null unless some peer has needed UCX.
  std::vector<Link*> by_rank;       // Null for a rank that is not connected.
  std::vector<PeerFacts> facts;
};

// Connects every pair of `members`: by shared memory if they can map each other's, else by UCX.
// MOIETY_TRANSPORT=ucx rules out shared memory. Every member calls this with the same list, in ascending
// order. `links` may be used while the group's all_gather waits.
void Handshake(const ep::Group& group, const std::vector<int>& members, const TransportOptions& options,
               Links& links);

}  // namespace moiety
