#include "engine/kv_folder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sodium.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "base/cache_folder.h"
#include "base/error.h"
#include "base/log.h"

namespace moiety {
namespace {

constexpr int kListingsPerLimit = 16;

CacheFolder::Id IdOf(const KvKey& key) {
  CacheFolder::Id id{fmt::format("{:02x}.kv", fmt::join(key, ""))};
  std::memcpy(&id.key, key.data(), sizeof(id.key));
  return id;
}

// Returns nothing for a name that IdOf does not give.
std::optional<KvKey> KeyNamed(const std::string& name) {
  KvKey key{};
  const char* end = nullptr;
  sodium_hex2bin(key.data(), key.size(), name.data(), name.size(), nullptr, nullptr, &end);
  return IdOf(key).name == name ? std::optional(key) : std::nullopt;
}

std::int64_t CalendarTime() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

// The state that the coordinator's thread shares with those that use the disk. None holds the mutex while it
// does.
struct KvFolder::Index {
  struct Item {
    std::int64_t time = 0;
    std::int64_t bytes = 0;
    std::shared_ptr<const KvBytes> unwritten;
  };

  // These three need the mutex.

  void Add(const KvKey& key, Item item) {
    Erase(key);
    by_time.emplace(item.time, key);
    (item.unwritten ? backlog : stored_bytes) += item.bytes;
    items.emplace(key, std::move(item));
  }

  void Erase(const KvKey& key) {
    const auto node = items.extract(key);
    if (node.empty()) return;
    by_time.erase({node.mapped().time, key});
    (node.mapped().unwritten ? backlog : stored_bytes) -= node.mapped().bytes;
  }

  std::optional<Item> Find(const KvKey& key) const {
    const auto found = items.find(key);
    return found == items.end() ? std::nullopt : std::optional(found->second);
  }

  // The others are tasks, and take the mutex themselves.

  // Brings the index in line with the folder.
  void List() {
    const std::vector<CacheFolder::Listed> files =
        folder.List([](const std::string& name) { return KeyNamed(name).has_value(); });
    std::map<KvKey, Item> listed;
    const std::int64_t now = CalendarTime();
    for (const auto& [name, bytes, time] : files)
      listed[KeyNamed(name).value_or(KvKey())] = {std::min(time, now), bytes};
    // The mutex is taken for one item at a time, since there may be a million.
    for (const auto& [key, item] : listed) {
      const std::lock_guard lock(mutex);
      if (const std::optional<Item> known = Find(key);
          !known || (!known->unwritten && known->time < item.time))
        Add(key, item);
    }
    for (KvKey key{};;) {
      const std::lock_guard lock(mutex);
      const auto next = items.upper_bound(key);
      if (next == items.end()) break;
      key = next->first;
      if (!next->second.unwritten && !listed.contains(key)) Erase(key);
    }
    written_since_listing = 0;
  }

  void WarnOfExcess(const std::filesystem::path& dir) const {
    const std::lock_guard lock(mutex);
    if (stored_bytes <= most_bytes) return;
    LogWarning(fmt::format("{} holds {} of pages, so the oldest are removed: kv_cache_dir_bytes is {}",
                           dir.string(), FormatBytes(stored_bytes), most_bytes));
  }

  // Evicts the oldest items until the others fit, together with any that is about to be written.
  void Trim(const std::optional<KvKey>& newcomer = {}) {
    for (std::unique_lock lock(mutex); !by_time.empty(); lock.lock()) {
      if (stored_bytes + (newcomer ? Find(*newcomer).value_or(Item()).bytes : 0) <= most_bytes) return;
      const KvKey oldest = by_time.begin()->second;
      Erase(oldest);
      lock.unlock();
      folder.Remove(IdOf(oldest).name);
    }
  }

  void Write(const KvKey& key) {
    if (written_since_listing > most_bytes / kListingsPerLimit) List();
    Trim(key);
    std::unique_lock lock(mutex);
    const Item item = Find(key).value_or(Item());
    if (!item.unwritten) return;
    lock.unlock();
    std::vector<std::span<const std::byte>> parts;
    for (const std::string& part : *item.unwritten) parts.push_back(std::as_bytes(std::span(part)));
    const bool is_written = folder.Write(IdOf(key), parts) && folder.SetTime(IdOf(key).name, item.time);
    written_since_listing += item.bytes;
    lock.lock();
    if (!is_written) return Erase(key);
    Add(key, {Find(key).value_or(item).time, item.bytes});
    bytes_written += item.bytes;
  }

  void WriteTimes() {
    std::unique_lock lock(mutex);
    for (const KvKey& key : std::exchange(touched, {})) {
      const std::optional<Item> item = Find(key);
      if (!item || item->unwritten) continue;
      lock.unlock();
      const bool exists = folder.SetTime(IdOf(key).name, item->time);
      lock.lock();
      if (!exists) Erase(key);
    }
  }

  void Read(std::uint64_t ticket, const KvKey& key, const std::vector<std::int64_t>& sizes) {
    std::unique_lock lock(mutex);
    if (!on_fetched) return;
    const Item item = Find(key).value_or(Item());
    lock.unlock();
    std::optional<KvBytes> bytes = item.unwritten ? *item.unwritten : ReadFile(key, sizes);
    lock.lock();
    if (!bytes) Erase(key);
    bytes_read += bytes ? item.bytes : 0;
    fetched.push_back({ticket, std::move(bytes)});
    if (on_fetched) on_fetched();
  }

  std::optional<KvBytes> ReadFile(const KvKey& key, const std::vector<std::int64_t>& sizes) {
    KvBytes bytes(sizes.size());
    std::vector<std::span<std::byte>> parts;
    for (std::size_t part = 0; part < sizes.size(); ++part) {
      bytes[part].resize(sizes[part]);
      parts.push_back(std::as_writable_bytes(std::span(bytes[part])));
    }
    if (folder.Read(IdOf(key), parts)) return bytes;
    folder.Remove(IdOf(key).name);
    return std::nullopt;
  }

  Index(const std::filesystem::path& dir, std::int64_t limit, std::function<void()> wake)
      : folder(dir / "moiety-kv", CacheFolder::Access::kBuffered),
        most_bytes(limit),
        on_fetched(std::move(wake)) {}

  CacheFolder folder;
  const std::int64_t most_bytes;
  std::int64_t written_since_listing = 0;  // Only the writer uses it.

  mutable std::mutex mutex;
  std::function<void()> on_fetched;  // Empty once the engine closes.
  std::map<KvKey, Item> items;
  std::set<std::pair<std::int64_t, KvKey>> by_time;
  std::vector<KvKey> touched;  // The items whose files have yet to get their new times.
  std::vector<Fetched> fetched;
  std::int64_t stored_bytes = 0;
  std::int64_t backlog = 0;
  std::int64_t bytes_written = 0;
  std::int64_t bytes_read = 0;
};

KvFolder::KvFolder(const std::filesystem::path& dir, std::int64_t most_bytes,
                   std::function<void()> on_fetched)
    : index_(std::make_shared<Index>(dir, most_bytes, std::move(on_fetched))) {
  // The first request should find what is there, but a disk that hangs must not hold up the start.
  writer_
      .Submit([index = index_, dir] {
        index->List();
        index->WarnOfExcess(dir);
        index->Trim();
      })
      .wait_for(IoQueue::kPatience);
}

KvFolder::~KvFolder() {
  const std::lock_guard lock(index_->mutex);
  index_->on_fetched = {};
}

std::int64_t KvFolder::Now() const { return CalendarTime(); }

bool KvFolder::Has(const KvKey& key) const {
  const std::lock_guard lock(index_->mutex);
  return index_->items.contains(key);
}

bool KvFolder::Touch(const KvKey& key, std::int64_t time) {
  const std::lock_guard lock(index_->mutex);
  std::optional<Index::Item> item = index_->Find(key);
  if (!item || item->time >= time) return item.has_value();
  item->time = time;
  index_->Add(key, std::move(*item));
  if (index_->touched.empty()) writer_.Submit([index = index_] { index->WriteTimes(); });
  index_->touched.push_back(key);
  return true;
}

void KvFolder::Put(const KvKey& key, std::int64_t time, KvBytes bytes) {
  std::int64_t payload = 0;
  for (const std::string& part : bytes) payload += std::ssize(part);
  const std::int64_t file_bytes = CacheFolder::FileBytes(payload);
  if (file_bytes > index_->most_bytes) {
    if (!std::exchange(has_warned_, true))
      LogWarning(fmt::format("kv_cache_dir_bytes is {}, but one page or state takes {}", index_->most_bytes,
                             file_bytes));
    return;
  }
  const std::lock_guard lock(index_->mutex);
  if (index_->items.contains(key)) return;
  index_->Add(key, {time, file_bytes, std::make_shared<KvBytes>(std::move(bytes))});
  writer_.Submit([index = index_, key] { index->Write(key); });
}

std::int64_t KvFolder::backlog() const {
  const std::lock_guard lock(index_->mutex);
  return index_->backlog;
}

void KvFolder::Fetch(std::uint64_t ticket, const KvKey& key, std::vector<std::int64_t> sizes) {
  readers_.Submit(
      [index = index_, ticket, key, sizes = std::move(sizes)] { index->Read(ticket, key, sizes); });
}

std::vector<KvStore::Fetched> KvFolder::TakeFetched() {
  const std::lock_guard lock(index_->mutex);
  return std::exchange(index_->fetched, {});
}

void KvFolder::AddTo(EngineStats& stats) const {
  const std::lock_guard lock(index_->mutex);
  stats.kv_bytes_read = index_->bytes_read;
  stats.kv_bytes_written = index_->bytes_written;
  stats.kv_bytes_on_disk = index_->stored_bytes;
}

}  // namespace moiety
