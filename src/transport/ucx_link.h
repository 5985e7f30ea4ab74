#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "base/mapping.h"
#include "base/wake_signal.h"
#include "transport/link.h"
#include "transport/shared_memory_link.h"

namespace moiety {

class UcxWorker;

// The link between hosts. The bytes of a gather list are sent in fragments, which the receiver copies into a
// private image of the sender's outbox. A progress thread keeps them moving while the caller computes.
//
// Every message has a checksum of its own, since TCP's misses such faults as two swapped words.
class UcxLink final : public Link {
 public:
  // `own` has this rank's outboxes and incarnation.
  UcxLink(int rank, std::uint32_t epoch, const SharedMemoryLink& own, const std::string& devices);
  ~UcxLink() override;

  std::string Address();
  void Connect(int peer, const RegionAddress& region, const std::string& address);
  // Waits a moment for the new peers to be greeted, and starts the progress thread if it does not run yet.
  void Start();
  // Forgets the peer, if it is one of this link's.
  void Disconnect(int peer);

  const std::byte* Inbox(int peer, int channel) const override;
  void Retract(int channel) override;
  void Publish(int channel, SequenceNumber sequence, std::span<const std::int32_t> active,
               FillGatherList describe) override;
  void Release(int channel, SequenceNumber sequence) override;
  void SendKeepalive() override;
  void Post(int peer, const RejoinOffer& offer, const Numbering& numbering) override;
  RejoinOffer OfferFrom(int peer) override;
  Arrival Check(int peer, int channel, SequenceNumber sequence) const override;
  SequenceNumber Released(int peer, int channel) const override;
  std::uint64_t Keepalives(int peer) const override;
  bool IsCorrupted(int peer) const override;
  bool Wait(int peer, FunctionRef<bool()> ready, Deadline deadline) override;

 private:
  struct Header;
  enum class Kind : std::uint8_t;

  // The state of one channel of a peer, as sequence numbers. The caller reads the atomics without the lock.
  struct Channel {
    std::atomic<SequenceNumber> head{0};
    std::atomic<SequenceNumber> whole{0};
    std::atomic<SequenceNumber> left_out{0};
    std::atomic<SequenceNumber> released{0};
    SequenceNumber arriving = 0;
    std::int64_t head_bytes = 0;  // Received so far, of the message `arriving`.
    std::int64_t body_bytes = 0;
  };
  // One extent of a received fragment: its offset in the sender's outbox, and its bytes.
  struct Piece {
    std::int64_t offset = 0;
    std::span<const std::byte> bytes;
  };
  // A remote rank: the image of its outboxes, and the state of its channels.
  struct Peer {
    RegionAddress region;
    Mapping image;
    Channel channels[kMaxChannels];
    std::atomic<std::uint64_t> keepalives{0};
    std::atomic<bool> corrupted{false};
    Numbering numbering;
    RejoinOffer own_offer;
    RejoinOffer their_offer;
    std::uint64_t keepalives_at_reconnect = 0;
  };

  Header MakeHeader(Kind kind, int channel, SequenceNumber sequence) const;
  // Sends one message: the header, and then either extents of this rank's outbox or a trailer.
  void Send(int peer, int tag, Header header, std::span<const GatherList::Extent> extents,
            std::span<const std::byte> trailer = {});
  void Notify(int peer, const Header& header, std::span<const std::byte> trailer = {});
  void SendOffer(int peer, bool is_new);
  void SendFragments(int peer, const Header& header, std::span<const GatherList::Extent> extents);
  void OnMessage(std::span<const std::byte> message);
  // Cuts a message's payload into `received_`. Returns whether the message is intact.
  bool Verify(Header header, std::span<const std::byte> payload);
  void OnCorruption(const Header& header);
  bool IsExpected(const Peer& peer, const Header& fragment) const;
  void OnFragment(Peer& peer, const Header& header);
  void ProgressLoop();
  void HandOver();

  int rank_;
  std::uint32_t epoch_;
  const SharedMemoryLink& own_;
  GatherList gather_list_;

  // Whoever holds this mutex drives the worker: the caller while it sends or waits, else the progress thread.
  std::mutex mutex_;
  std::map<int, Peer> peers_;
  SequenceNumber released_[kMaxChannels] = {};
  std::vector<Piece> received_;  // The pieces of the message that is being handled.
  std::unique_ptr<UcxWorker> worker_;

  std::atomic<int> callers_{0};  // Callers that wait for the lock, which the thread then gives up.
  std::atomic<bool> caller_came_{false};
  std::atomic<bool> stopping_{false};
  WakeSignal wake_;
  std::thread thread_;
};

}  // namespace moiety
