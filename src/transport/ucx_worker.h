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

// Active messages to numbered peers, in the one configuration of UCX that survives a peer's death: eager,
// and always copied. With rendezvous, zero-copy or puts, a dying peer can abort this process.
//
// For one thread at a time.
class UcxWorker {
 public:
  using Bytes = std::span<const std::byte>;
  using Handler = std::function<void(Bytes message)>;

  // `devices` is a list as in UCX_NET_DEVICES, which overrides it. Empty leaves the choice to UCX.
  UcxWorker(const std::string& devices, Handler on_message);
  ~UcxWorker();
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;

  std::string Address() const;
  void Connect(int peer, const std::string& address);

  // Sends `prefix` followed by `pieces`, which must stay as they are while Sending(peer, tag) holds.
  // A message to a peer that is cut off is dropped.
  void Send(int peer, int tag, std::vector<std::byte> prefix, std::span<const Bytes> pieces);
  bool Sending(int peer, int tag) const;
  int Backlog(int peer) const;
  // Drops the messages that are on their way, and all later ones.
  void CutOff(int peer);

  // Moves data and calls the handler. Returns whether anything happened.
  bool Progress();
  // After a Progress that did nothing: whether it is safe to sleep until `event_fd` can be read.
  bool Arm();
  int event_fd() const { return event_fd_; }

 private:
  struct Outgoing {
    int tag = 0;
    std::vector<std::byte> prefix;
    std::vector<ucp_dt_iov_t> pieces;
    void* request = nullptr;
  };
  struct Peer {
    ucp_ep_h endpoint = nullptr;
    std::deque<Outgoing> outgoing;
  };

  void Check(ucs_status_t status, const char* action) const;
  void CreateContext(const std::string& devices);
  void Reap(Peer& peer) const;

  const UcxLibrary& ucx_ = UcxLibrary::Get();
  Handler on_message_;
  std::shared_ptr<ucp_context> context_;
  std::shared_ptr<ucp_worker> worker_;
  int event_fd_ = -1;
  std::map<int, Peer> peers_;
};

}  // namespace moiety
