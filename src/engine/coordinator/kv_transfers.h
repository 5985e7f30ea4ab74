#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "engine/coordinator/kv_store.h"
#include "engine/coordinator/sequence.h"
#include "engine/coordinator/watchdog.h"
#include "engine/messages.h"

namespace moiety {

// The settings of KvTransfers. Without a store, nothing is transferred.
struct KvTransferConfig {
  KvStore* store = nullptr;
  std::string terms;                      // All that decides a page's bytes, apart from the tokens.
  std::vector<std::int64_t> block_bytes;  // By rank of a replica: by stage, then by slice.
};

// The traffic between the replicas' caches and a KvStore. Committed items are saved in the background, and a
// sequence that finds its prefix in the store waits until that has been restored.
//
// Ranks take their messages in order. So a save needs no hold on its blocks: it is good if it is sent before
// they are allocated again, and is dropped otherwise. Likewise a restore that is given up can free its blocks
// at once.
class KvTransfers {
 public:
  // What may be on its way from the ranks to the disk, and so in memory. Further pages wait in their blocks.
  static constexpr std::int64_t kSavingBytes = 128 << 20;

  // A message for one rank of a replica.
  struct Outgoing {
    int replica;
    int part;  // The rank's index in KvTransferConfig::block_bytes.
    Message message;
  };

  // A restore that has ended.
  struct Restored {
    Sequence* sequence;
    bool is_whole;
  };

  // With `has_prompt_form`, a position's bytes depend on whether it is of the prompt.
  KvTransfers(KvTransferConfig config, const CacheLayout& layout, bool has_prompt_form);

  // Returns whether the store can take this sequence's items and give them back.
  bool Serves(const Sequence& sequence) const {
    return config_.store != nullptr && sequence.embeddings.empty();
  }
  bool Has(Sequence& sequence, int page, int group) const;

  // Queues the items that a sequence has completed. Call it before they are committed, which may free some.
  void Save(Sequence& sequence, const CacheManager& cache);
  // Asks the ranks for queued items, as far as there is room.
  void SaveMore(FunctionRef<const CacheManager&(int replica)> cache_of);
  // Queues no further item.
  void StopSaving() { takes_items_ = false; }
  // Starts to fill items of a sequence that has just been admitted. A replica has one restore at a time.
  void Restore(Sequence& sequence, std::vector<CacheManager::Unfilled> items);
  bool IsRestoring(int replica) const { return restores_.contains(replica); }
  // Gives up a sequence's restore, if it has one.
  void Forget(const Sequence& sequence);
  // Drops the transfers of a replica that has stopped.
  void DropReplica(int replica);

  // These return false if the answer does not fit its question.
  bool Receive(int replica, int part, CacheRead read);
  bool Receive(int replica, const CacheWritten& written);
  // A rank answers only between steps, so the time counts against it only while it `is_idle`.
  void Tick(Seconds elapsed, bool is_idle);

  // Passes on what the store has read, and returns the restores that have ended.
  std::vector<Restored> RestoreMore();
  std::vector<Outgoing> TakeMessages() { return std::exchange(outgoing_, {}); }
  bool is_saving() const { return !saves_.empty() || !queued_.empty(); }

 private:
  // An item that is to go from the ranks to the store.
  struct Saving {
    int replica;
    int group;
    KvKey key;
    std::int64_t time;
    std::vector<std::int32_t> blocks;
    std::uint64_t allocations;  // Of the replica's pool, when the blocks were known to hold the item.
    KvBytes bytes;
    int awaited_parts = 0;
  };

  // An item that is on its way from the store to the ranks.
  struct Filling {
    CacheManager::Unfilled item;
    int awaited_parts = 0;  // 0 until the store has answered.
  };

  struct Restoring {
    Sequence* sequence;
    std::vector<CacheManager::Unfilled> unasked;  // Taken from the end.
    std::map<std::uint64_t, Filling> in_flight;   // By ticket.
    std::int64_t bytes_in_flight = 0;
    Seconds silence{0};
    bool has_failed = false;
  };

  int parts() const { return Count(config_.block_bytes); }
  std::int64_t PartBytes(int group, int part) const {
    return groups_[group].blocks * config_.block_bytes[part];
  }
  std::int64_t ItemBytes(int group) const;
  KvKey KeyOf(Sequence& sequence, int page, int group) const;
  bool HasRoom(std::int64_t most_bytes) const;
  void Ask(Saving save);
  void FetchMore(Restoring& restore);
  void Fill(KvStore::Fetched fetched);

  KvTransferConfig config_;
  std::vector<CacheGroup> groups_;
  bool has_prompt_form_;
  KvKey root_;
  std::uint64_t last_ticket_ = 0;
  bool takes_items_ = true;
  std::deque<Saving> queued_;
  std::map<std::uint64_t, Saving> saves_;  // Those that have been asked for, by ticket.
  std::int64_t saving_bytes_ = 0;
  std::map<int, Restoring> restores_;  // By replica.
  std::vector<Outgoing> outgoing_;
};

}  // namespace moiety
