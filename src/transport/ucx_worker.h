#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "transport/ucx_library.h"

namespace moiety {

// A UCP worker that sends active messages to numbered peers, in the one configuration of UCX that survives a
// peer's death: eager, and always copied. With rendezvous, zero-copy or puts, a dying peer can abort this
// process.
//
// For one thread at a time.
class UcxWorker {
 public:
  using Bytes = std::span<const std::byte>;
  using Handler = std::function<void(Bytes message)>;

  // `devices` is a list in the form of UCX_NET_DEVICES; that variable overrides it. Empty leaves the choice
  // to UCX.
  UcxWorker(const std::string& devices, Handler on_message);
  ~UcxWorker();
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;

  std::string Address() const;
  void Connect(int peer, const std::string& address);
  // Returns whether a peer has yet to take the empty message that Connect sends. UCX introduces two endpoints
  // to each other with their first message, and closing one before that is over can abort the peer.
  bool Greeting() const;

  // Sends `prefix` followed by `pieces`, which must stay as they are while Sending(peer, tag) holds.
  // A message to a peer that is cut off is dropped.
  void Send(int peer, int tag, std::vector<std::byte> prefix, std::span<const Bytes> pieces);
  bool Sending(int peer, int tag) const;
  // Returns the number of sends to the peer that are still queued.
  int Backlog(int peer) const;
  // Closes the connection to the peer. Messages on their way to it are dropped, and so are all later ones.
  void CutOff(int peer);
  // Connects to the peer again if either end has closed the connection.
  void Reconnect(int peer);

  // Moves data and calls the handler. Returns whether anything happened.
  bool Progress();
  // Returns whether it is safe to sleep until `event_fd` can be read. Call it after a Progress that did
  // nothing.
  bool Arm();
  int event_fd() const { return event_fd_; }

 private:
  // A send in progress, with the buffers that must outlive it.
  struct Outgoing {
    int tag = 0;
    std::vector<std::byte> prefix;
    std::vector<ucp_dt_iov_t> pieces;
    void* request = nullptr;
  };
  struct Peer {
    std::string address;
    ucp_ep_h endpoint = nullptr;
    bool has_failed = false;
    std::deque<Outgoing> outgoing;
  };

  void Check(ucs_status_t status, const char* action) const;
  void CreateContext(const std::string& devices);
  ucs_status_t Open(int peer);
  void Reap(Peer& peer) const;

  const UcxLibrary& ucx_ = UcxLibrary::Get();
  Handler on_message_;
  std::shared_ptr<ucp_context> context_;
  std::shared_ptr<ucp_worker> worker_;
  int event_fd_ = -1;
  std::map<int, Peer> peers_;
};

}  // namespace moiety
