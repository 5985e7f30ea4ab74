#pragma once

#include <functional>
#include <map>
#include <utility>

#include "engine/coordinator/kv_store.h"

namespace moiety::test {

// A KvStore that is slow, loses items, and now and then hangs.
class SimulatedStore final : public KvStore {
 public:
  // `below` returns a random number from 0 up to its argument.
  SimulatedStore(const int& now, std::function<int(int)> below) : now_(now), below_(std::move(below)) {}

  std::int64_t Now() const override { return now_; }
  bool Has(const KvKey& key) const override { return items_.contains(key); }
  bool Touch(const KvKey& key, std::int64_t) override { return Has(key); }
  void Put(const KvKey& key, std::int64_t, KvBytes bytes) override { items_.emplace(key, std::move(bytes)); }
  std::int64_t backlog() const override { return now_ % 50 < 15 ? std::int64_t{1} << 40 : 0; }

  void Fetch(std::uint64_t ticket, const KvKey& key, std::vector<std::int64_t>) override {
    if (below_(2000) == 0) return;
    if (below_(20) == 0) lost += static_cast<int>(items_.erase(key));
    const auto item = items_.find(key);
    reads_.emplace(now_ + below_(4),
                   Fetched{ticket, item == items_.end() ? std::nullopt : std::optional(item->second)});
  }

  std::vector<Fetched> TakeFetched() override {
    std::vector<Fetched> due;
    for (; !reads_.empty() && reads_.begin()->first <= now_; reads_.erase(reads_.begin()))
      due.push_back(std::move(reads_.begin()->second));
    return due;
  }

  int lost = 0;

 private:
  const int& now_;
  std::function<int(int)> below_;
  std::map<KvKey, KvBytes> items_;
  std::multimap<int, Fetched> reads_;  // By the time when they are done.
};

}  // namespace moiety::test
