#pragma once

#include <cstdint>
#include <string>

#include "base/futex.h"
#include "base/tensor.h"

namespace moiety {

// How an exchange went. Losing a peer is an ordinary outcome, so it is returned and not thrown.
struct [[nodiscard]] Status {
  enum class Code {
    kOk,
    kTimedOut,
    kBadMessage,  // From another epoch or incarnation, overwritten while it was read, or malformed.
  };

  Code code = Code::kOk;
  int peer = -1;

  bool ok() const { return code == Code::kOk; }
  std::string Describe() const;
};

// Moves bytes between the ranks of a group. A channel carries one exchange at a time, in which every rank
// publishes one message and reads everyone's, its own included. All ranks go through the same cycle:
//
//   Acquire, write the outbox, Publish, Receive, read the inboxes, Release.
//
// Outboxes and inboxes keep their addresses.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  virtual DeviceBytes Outbox(int channel) const = 0;
  virtual DeviceBytes Inbox(int channel, int peer) const = 0;

  // Waits until every reader has released this rank's previous message.
  virtual Status Acquire(int channel, Deadline deadline) = 0;
  virtual void Publish(int channel) = 0;
  // Waits for the messages of all ranks.
  virtual Status Receive(int channel, Deadline deadline) = 0;
  // What was read may be used only if this succeeds.
  virtual Status Release(int channel) = 0;
};

}  // namespace moiety
