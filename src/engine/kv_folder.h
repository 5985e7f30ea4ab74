#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>

#include "base/io_queue.h"
#include "engine/coordinator/kv_store.h"
#include "moiety/engine.h"

namespace moiety {

// The KvStore in `kv_cache_dir`: a CacheFolder with a file for each item, named by its key, and an index of
// them in memory. A file's modification time is its item's time, so the order of eviction outlives the
// engine.
//
// The folder is listed at the start, and again whenever a sixteenth of the limit has been written. Engines
// that share it find each other's items that way, and keep one limit between them.
class KvFolder final : public KvStore {
 public:
  // `on_fetched` is called on another thread when TakeFetched has something new, until the folder is
  // destroyed.
  KvFolder(const std::filesystem::path& dir, std::int64_t most_bytes, std::function<void()> on_fetched);
  // Waits for the items that are not written yet, but no longer than an IoQueue does.
  ~KvFolder() override;

  std::int64_t Now() const override;
  bool Has(const KvKey& key) const override;
  bool Touch(const KvKey& key, std::int64_t time) override;
  void Put(const KvKey& key, std::int64_t time, KvBytes bytes) override;
  std::int64_t backlog() const override;
  void Fetch(std::uint64_t ticket, const KvKey& key, std::vector<std::int64_t> sizes) override;
  std::vector<Fetched> TakeFetched() override;

  void AddTo(EngineStats& stats) const;

 private:
  struct Index;

  std::shared_ptr<Index> index_;
  bool has_warned_ = false;
  IoQueue writer_{1};  // One thread makes all changes to the folder, so they keep their order.
  IoQueue readers_{4};
};

}  // namespace moiety
