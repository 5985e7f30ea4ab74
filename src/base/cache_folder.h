#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/file_descriptor.h"
#include "base/function_ref.h"

namespace moiety {

// A folder of entries that can be computed again, private to the user. An entry is a file that is read back
// exactly as it was written, or not at all. No fault of the disk is an error: each kind is logged once.
//
// A file has a header, a note of 64-bit words, zeros up to a multiple of kDirectAlignment, and the payload.
// It is written under another name and then renamed, but not synced, since its checksum finds a torn one.
//
// Thread-safe, and any number of processes may share a folder.
class CacheFolder {
 public:
  static constexpr std::uint32_t kFormatVersion = 1;

  // kDirect bypasses the page cache, and needs payloads that are aligned to kDirectAlignment.
  enum class Access { kBuffered, kDirect };
  using Note = std::vector<std::uint64_t>;

  // An entry's file name, and a digest of everything that decides its bytes.
  struct Id {
    std::string name;
    std::uint64_t key = 0;
  };

  // What a listing says of an entry.
  struct Listed {
    std::string name;
    std::int64_t bytes = 0;
    std::int64_t time_ns = 0;
  };

  // The read of an entry, in pieces that several threads can read at once.
  class Reading {
   public:
    // The payload's parts must have the sizes that they were written with. `progress` counts their bytes.
    Reading(CacheFolder& folder, Id id, std::span<const std::span<std::byte>> payload,
            std::atomic<std::int64_t>* progress = nullptr);

    int pieces() const { return static_cast<int>(pieces_.size()); }
    void ReadPiece(int piece);
    // Returns the note, once all pieces have been read. There is none, and the payload may hold anything, if
    // the entry is missing, damaged or has another key.
    const std::optional<Note>& note() const { return note_; }

   private:
    // Opens the file and reads its head. Leaves `file_` closed if the entry is missing or has another key.
    void Open();
    // Runs a part of the work. If that throws, warns, and gives up the rest.
    void Try(FunctionRef<void()> work);

    CacheFolder& folder_;
    Id id_;
    std::atomic<std::int64_t>* progress_;
    std::vector<std::span<std::byte>> pieces_;
    std::vector<std::uint64_t> checksums_;  // By piece.
    std::atomic<int> unread_;
    std::atomic<bool> has_failed_{false};

    std::once_flag opened_;
    FileDescriptor file_;
    std::vector<std::int64_t> offsets_;  // By piece.
    std::uint64_t expected_checksum_ = 0;
    std::optional<Note> note_;
  };

  // The folder is made when it is written to, also after it has been deleted.
  CacheFolder(std::filesystem::path path, Access access) : path_(std::move(path)), access_(access) {}

  // Returns the size of the file that has such a payload and note.
  static std::int64_t FileBytes(std::int64_t payload_bytes, std::int64_t note_words = 0);

  // Returns whether the entry has been stored. `progress` counts the bytes.
  bool Write(const Id& id, std::span<const std::span<const std::byte>> payload, const Note& note = {},
             std::atomic<std::int64_t>* progress = nullptr);
  // Does a whole Reading on this thread, and returns its note.
  std::optional<Note> Read(const Id& id, std::span<const std::span<std::byte>> payload);

  bool Has(const std::string& name) const;
  // Sets the time of an entry. Returns false if it is missing.
  bool SetTime(const std::string& name, std::int64_t time_ns) const;
  void Remove(const std::string& name) const;
  // Lists the entries whose names are `ours`, and removes those that a killed process has left unfinished.
  std::vector<Listed> List(FunctionRef<bool(const std::string& name)> ours) const;

 private:
  void Warn(const std::string& kind, const std::string& message);

  std::filesystem::path path_;
  Access access_;
  std::atomic<bool> is_private_{false};
  std::mutex mutex_;
  std::set<std::string> warned_;
};

}  // namespace moiety
