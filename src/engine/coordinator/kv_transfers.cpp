#include "engine/coordinator/kv_transfers.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "engine/coordinator/kv_key.h"

namespace moiety {
namespace {

constexpr int kMostSaves = 4096;
// With this many items queued, running sequences hold theirs back, and catch up with later steps.
constexpr int kMostQueuedSaves = 1 << 18;
// What a restore has on its way. A rank that computes takes that much between two steps.
constexpr std::int64_t kMostRestoringBytes = 32 << 20;
constexpr int kMostRestoringItems = 256;
// After this long without an answer, computing is the surer way.
constexpr Seconds kRestoreTimeout{30};

}  // namespace

KvTransfers::KvTransfers(KvTransferConfig config, const CacheLayout& layout, bool has_prompt_form)
    : config_(std::move(config)),
      groups_(layout.groups),
      has_prompt_form_(has_prompt_form),
      root_(Chained({}, config_.terms)) {}

std::int64_t KvTransfers::ItemBytes(int group) const {
  return groups_[group].blocks * std::reduce(config_.block_bytes.begin(), config_.block_bytes.end());
}

KvKey KvTransfers::KeyOf(Sequence& sequence, int page, int group) const {
  std::vector<KvKey>& keys = sequence.page_keys;
  while (Count(keys) <= page) {
    const int end = (Count(keys) + 1) * kPageTokens;
    // The page's tokens, and how many positions so far have the prompt's form.
    std::array<std::int32_t, kPageTokens + 1> contents{};
    std::copy_n(sequence.tokens.begin() + end - kPageTokens, kPageTokens, contents.begin());
    contents.back() = has_prompt_form_ ? std::min(end, sequence.prompt_len) : 0;
    keys.push_back(Chained(keys.empty() ? Chained(root_, sequence.scope.salt) : keys.back(), contents));
  }
  return Chained(keys[page], std::array{group});
}

bool KvTransfers::Has(Sequence& sequence, int page, int group) const {
  return config_.store->Has(KeyOf(sequence, page, group));
}

void KvTransfers::Save(Sequence& sequence, const CacheManager& cache) {
  if (!Serves(sequence) || !takes_items_) return;
  int& page = sequence.cache.saved_pages;
  if (page == 0) sequence.store_time = config_.store->Now();
  for (; page < sequence.computed / kPageTokens && Count(queued_) < kMostQueuedSaves; ++page) {
    for (int group = 0; group < Count(groups_); ++group) {
      // A page is of no use without those before it, so it is evicted first.
      Saving save{sequence.replica.value(), group, KeyOf(sequence, page, group), sequence.store_time - page};
      if (config_.store->Touch(save.key, save.time)) continue;
      save.blocks = cache.BlocksToSave(sequence.cache, sequence.prompt_len, page, group);
      if (save.blocks.empty()) continue;
      save.allocations = cache.pool().allocations();
      // The next step may reuse the blocks of a state or a window, so those may exceed the usual room.
      if (groups_[group].kind != CacheKind::kFull && HasRoom(2 * kSavingBytes)) {
        Ask(std::move(save));
      } else {
        queued_.push_back(std::move(save));
      }
    }
  }
}

void KvTransfers::SaveMore(FunctionRef<const CacheManager&(int replica)> cache_of) {
  for (; !queued_.empty() && HasRoom(kSavingBytes); queued_.pop_front()) {
    Saving& save = queued_.front();
    const BlockPool& pool = cache_of(save.replica).pool();
    const auto is_reused = [&](std::int32_t block) { return pool.IsAllocatedSince(block, save.allocations); };
    if (!config_.store->Touch(save.key, save.time) && std::ranges::none_of(save.blocks, is_reused))
      Ask(std::move(save));
  }
}

bool KvTransfers::HasRoom(std::int64_t most_bytes) const {
  return saving_bytes_ + config_.store->backlog() < most_bytes && Count(saves_) < kMostSaves;
}

void KvTransfers::Ask(Saving save) {
  ++last_ticket_;
  for (int part = 0; part < parts(); ++part)
    outgoing_.push_back({save.replica, part, ReadCache{last_ticket_, save.blocks}});
  saving_bytes_ += ItemBytes(save.group);
  save.bytes.resize(parts());
  save.awaited_parts = parts();
  saves_.emplace(last_ticket_, std::move(save));
}

bool KvTransfers::Receive(int replica, int part, CacheRead read) {
  const auto found = saves_.find(read.ticket);
  if (found == saves_.end()) return true;
  Saving& save = found->second;
  if (save.replica != replica || !save.bytes[part].empty() ||
      std::ssize(read.bytes) != PartBytes(save.group, part))
    return false;
  save.bytes[part] = std::move(read.bytes);
  if (--save.awaited_parts > 0) return true;
  saving_bytes_ -= ItemBytes(save.group);
  config_.store->Put(save.key, save.time, std::move(save.bytes));
  saves_.erase(found);
  return true;
}

void KvTransfers::Restore(Sequence& sequence, std::vector<CacheManager::Unfilled> items) {
  FetchMore(restores_[sequence.replica.value()] = {&sequence, std::move(items)});
}

void KvTransfers::FetchMore(Restoring& restore) {
  for (; !restore.unasked.empty() && restore.bytes_in_flight < kMostRestoringBytes &&
         Count(restore.in_flight) < kMostRestoringItems;
       restore.unasked.pop_back()) {
    CacheManager::Unfilled& item = restore.unasked.back();
    std::vector<std::int64_t> sizes(parts());
    for (int part = 0; part < parts(); ++part) sizes[part] = PartBytes(item.group, part);
    config_.store->Fetch(++last_ticket_, KeyOf(*restore.sequence, item.page, item.group), std::move(sizes));
    restore.bytes_in_flight += ItemBytes(item.group);
    restore.in_flight[last_ticket_] = {std::move(item)};
  }
}

void KvTransfers::Fill(KvStore::Fetched fetched) {
  for (auto& [replica, restore] : restores_) {
    const auto found = restore.in_flight.find(fetched.ticket);
    if (found == restore.in_flight.end()) continue;
    restore.silence = {};
    restore.has_failed |= !fetched.bytes;
    if (!fetched.bytes) return;
    Filling& filling = found->second;
    for (std::string& bytes : *fetched.bytes) {
      outgoing_.push_back({replica, filling.awaited_parts++,
                           WriteCache{fetched.ticket, filling.item.blocks, std::move(bytes)}});
    }
  }
}

bool KvTransfers::Receive(int replica, const CacheWritten& written) {
  const auto restoring = restores_.find(replica);
  if (restoring == restores_.end()) return true;
  Restoring& restore = restoring->second;
  const auto found = restore.in_flight.find(written.ticket);
  if (found == restore.in_flight.end()) return true;
  if (found->second.awaited_parts == 0) return false;
  restore.silence = {};
  if (--found->second.awaited_parts > 0) return true;
  restore.bytes_in_flight -= ItemBytes(found->second.item.group);
  restore.in_flight.erase(found);
  return true;
}

void KvTransfers::Tick(Seconds elapsed, bool is_idle) {
  for (auto& [replica, restore] : restores_) {
    const bool awaits_store = std::ranges::any_of(
        restore.in_flight, [](const auto& each) { return each.second.awaited_parts == 0; });
    if (is_idle || awaits_store) restore.silence += elapsed;
    if (restore.silence <= kRestoreTimeout) continue;
    restore.has_failed = true;
    restore.sequence->restores_left = 0;
  }
}

std::vector<KvTransfers::Restored> KvTransfers::RestoreMore() {
  if (config_.store == nullptr) return {};
  for (KvStore::Fetched& fetched : config_.store->TakeFetched()) Fill(std::move(fetched));
  std::vector<Restored> ended;
  for (auto next = restores_.begin(); next != restores_.end();) {
    Restoring& restore = next->second;
    if (!restore.has_failed) FetchMore(restore);
    const bool has_ended = restore.has_failed || restore.in_flight.empty();
    if (has_ended) ended.push_back({restore.sequence, !restore.has_failed});
    next = has_ended ? restores_.erase(next) : std::next(next);
  }
  return ended;
}

void KvTransfers::Forget(const Sequence& sequence) {
  std::erase_if(restores_, [&](const auto& each) { return each.second.sequence == &sequence; });
}

void KvTransfers::DropReplica(int replica) {
  restores_.erase(replica);
  std::erase_if(queued_, [&](const Saving& save) { return save.replica == replica; });
  std::erase_if(outgoing_, [&](const Outgoing& each) { return each.replica == replica; });
  for (const auto& [ticket, save] : saves_)
    saving_bytes_ -= save.replica == replica ? ItemBytes(save.group) : 0;
  std::erase_if(saves_, [&](const auto& each) { return each.second.replica == replica; });
}

}  // namespace moiety
