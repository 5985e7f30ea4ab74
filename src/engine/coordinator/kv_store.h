#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace moiety {

// The name of a page or a state snapshot outside memory: a cryptographic hash of all that decides its bytes.
// With a weaker hash, one user could make a prompt whose pages pass for another's.
using KvKey = std::array<std::uint8_t, 16>;

// The bytes of a page or a snapshot, by rank of the replica.
using KvBytes = std::vector<std::string>;

// The tier of the KV cache that outlives ranks. No call waits for a disk, and anything may vanish at any
// time.
class KvStore {
 public:
  // The answer to a Fetch. It has no bytes if the item was lost, and the store then no longer claims it.
  struct Fetched {
    std::uint64_t ticket = 0;
    std::optional<KvBytes> bytes;
  };

  virtual ~KvStore() = default;

  // Returns the time, in nanoseconds. Items are evicted in order of the times that they were last given.
  virtual std::int64_t Now() const = 0;
  virtual bool Has(const KvKey& key) const = 0;
  // Gives an item a later time. Returns false if the store lacks it.
  virtual bool Touch(const KvKey& key, std::int64_t time) = 0;
  virtual void Put(const KvKey& key, std::int64_t time, KvBytes bytes) = 0;
  // Returns the bytes from Put that are still in memory.
  virtual std::int64_t backlog() const = 0;

  // Starts to read an item whose parts have these sizes.
  virtual void Fetch(std::uint64_t ticket, const KvKey& key, std::vector<std::int64_t> sizes) = 0;
  virtual std::vector<Fetched> TakeFetched() = 0;
};

}  // namespace moiety
