#include "base/cache_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <functional>
#include <system_error>

#include "base/arithmetic.h"
#include "base/checksum.h"
#include "base/error.h"
#include "base/file_descriptor.h"
#include "base/file_io.h"
#include "base/log.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kUnfinishedSuffix = ".part";
// A payload is read and hashed in pieces. Smaller ones leave a fast disk idle.
constexpr std::int64_t kPieceBytes = 4 << 20;
constexpr std::int64_t kNanoseconds = 1'000'000'000;
// O_NONBLOCK, so that a named pipe is not waited for.
constexpr int kOpenFlags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;

// The start of an entry's file, in little-endian order.
struct EntryHeader {
  std::array<char, 8> magic = {'m', 'o', 'i', 'e', 't', 'y', '\r', '\n'};
  std::uint32_t version = CacheFolder::kFormatVersion;
  std::uint32_t note_words = 0;
  std::uint64_t key = 0;
  std::uint64_t checksum = 0;  // Of the note and then the payload, starting from the key.
};

// Memory for the header and the note, which direct reads and writes can use.
class Head {
 public:
  explicit Head(std::int64_t note_words)
      : blocks_(CacheFolder::FileBytes(0, note_words) / kDirectAlignment) {}

  std::span<std::byte> bytes() { return std::as_writable_bytes(std::span(blocks_)); }
  std::span<std::byte> note(std::int64_t words) {
    return bytes().subspan(sizeof(EntryHeader), words * sizeof(std::uint64_t));
  }

 private:
  struct alignas(kDirectAlignment) Block {
    std::array<std::byte, kDirectAlignment> bytes;
  };

  std::vector<Block> blocks_;
};

template <class Byte>
std::int64_t TotalBytes(std::span<const std::span<Byte>> parts) {
  std::int64_t bytes = 0;
  for (const std::span<Byte> part : parts) bytes += std::ssize(part);
  return bytes;
}

// Calls transfer(offset, piece) for each piece of a payload, and returns the checksum continued over them.
template <class Byte, class Transfer>
std::uint64_t ForEachPiece(std::span<const std::span<Byte>> parts, std::int64_t offset,
                           std::uint64_t checksum, std::atomic<std::int64_t>* progress,
                           const Transfer& transfer) {
  for (std::span<Byte> rest : parts) {
    while (!rest.empty()) {
      const std::span<Byte> piece = rest.first(std::min<std::size_t>(kPieceBytes, rest.size()));
      transfer(offset, piece);
      checksum = Checksum(piece, checksum);
      offset += std::ssize(piece);
      rest = rest.subspan(piece.size());
      if (progress != nullptr) *progress += std::ssize(piece);
    }
  }
  return checksum;
}

// Returns a file's status. Throws unless it is a plain file of this user, which no other can have planted.
struct stat OwnStatus(const FileDescriptor& file) {
  struct stat status {};
  CheckCall(file.valid() && fstat(file.get(), &status) == 0);
  if (!S_ISREG(status.st_mode) || status.st_uid != geteuid()) Fail("it is not a plain file of this user");
  return status;
}

// Takes the right to write, rename or remove an unfinished file. Returns false if another process has it.
bool Claim(const FileDescriptor& file, const fs::path& path) {
  const struct stat opened = OwnStatus(file);
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  // The last holder may have renamed the file since it was opened.
  struct stat named {};
  return lstat(path.c_str(), &named) == 0 && named.st_ino == opened.st_ino;
}

void RemoveIfAbandoned(const fs::path& path) {
  try {
    const FileDescriptor file(open(path.c_str(), O_WRONLY | kOpenFlags));
    if (Claim(file, path)) unlink(path.c_str());
  } catch (const std::exception&) {
    return;  // It has been finished meanwhile, or is somebody else's.
  }
}

}  // namespace

std::int64_t CacheFolder::FileBytes(std::int64_t payload_bytes, std::int64_t note_words) {
  return RoundUp<std::int64_t>(sizeof(EntryHeader) + note_words * sizeof(std::uint64_t), kDirectAlignment) +
         payload_bytes;
}

bool CacheFolder::Write(const Id& id, std::span<const std::span<const std::byte>> payload, const Note& note,
                        std::atomic<std::int64_t>* progress) {
  const fs::path unfinished = path_ / (id.name + std::string(kUnfinishedSuffix));
  FileDescriptor file;
  bool is_claimed = false;
  try {
    fs::create_directories(path_.parent_path());
    CheckCall(mkdir(path_.c_str(), S_IRWXU) == 0 || errno == EEXIST);
    // Even the names are private. Some file systems have no modes, so a refusal is no fault.
    if (!is_private_.exchange(true)) chmod(path_.c_str(), S_IRWXU);
    file = FileDescriptor(open(unfinished.c_str(), O_WRONLY | O_CREAT | kOpenFlags, S_IRUSR | S_IWUSR));
    is_claimed = Claim(file, unfinished);
    if (!is_claimed) return false;
    if (access_ == Access::kDirect) MakeDirect(file.get());
    // A full disk fails here, before any work.
    const std::int64_t bytes = FileBytes(TotalBytes(payload), Count(note));
    CheckCall(ftruncate(file.get(), bytes) == 0);
    CheckCall(fallocate(file.get(), 0, 0, bytes) == 0 || errno != ENOSPC);

    Head head(Count(note));
    std::ranges::copy(std::as_bytes(std::span(note)), head.note(Count(note)).begin());
    const EntryHeader header{
        .note_words = static_cast<std::uint32_t>(note.size()),
        .key = id.key,
        .checksum = ForEachPiece(payload, std::ssize(head.bytes()), Checksum(head.note(Count(note)), id.key),
                                 progress, std::bind_front(WriteAt, file.get()))};
    std::memcpy(head.bytes().data(), &header, sizeof(header));
    WriteAt(file.get(), 0, head.bytes());
    CheckCall(rename(unfinished.c_str(), (path_ / id.name).c_str()) == 0);
    return true;
  } catch (const std::exception& error) {
    if (is_claimed) unlink(unfinished.c_str());
    const auto* failed_call = dynamic_cast<const std::system_error*>(&error);
    const std::string reason = failed_call != nullptr ? failed_call->code().message() : error.what();
    Warn("write: " + reason, fmt::format("cannot write to the cache in {}: {}", path_.string(), reason));
    return false;
  }
}

std::optional<CacheFolder::Note> CacheFolder::Read(const Id& id,
                                                   std::span<const std::span<std::byte>> payload,
                                                   std::atomic<std::int64_t>* progress) {
  const fs::path path = path_ / id.name;
  try {
    const FileDescriptor file(open(path.c_str(), O_RDONLY | kOpenFlags));
    if (!file.valid() && (errno == ENOENT || errno == ENOTDIR)) return std::nullopt;
    const std::int64_t file_bytes = OwnStatus(file).st_size;
    if (access_ == Access::kDirect) MakeDirect(file.get());
    const auto read = [&](std::int64_t offset, std::span<std::byte> target) {
      if (offset + std::ssize(target) > file_bytes || !ReadAt(file.get(), offset, target))
        Fail("it is cut short");
    };

    Head head(0);
    read(0, head.bytes());
    EntryHeader header;
    std::memcpy(&header, head.bytes().data(), sizeof(header));
    if (header.magic != EntryHeader().magic) Fail("its header is damaged");
    if (header.version != kFormatVersion || header.key != id.key) return std::nullopt;
    if (FileBytes(TotalBytes(payload), header.note_words) != file_bytes) Fail("it has the wrong size");
    if (FileBytes(0, header.note_words) > std::ssize(head.bytes())) {
      head = Head(header.note_words);
      read(0, head.bytes());
    }

    Note note(header.note_words);
    std::ranges::copy(head.note(Count(note)), std::as_writable_bytes(std::span(note)).begin());
    const std::uint64_t of_note = Checksum(head.note(Count(note)), id.key);
    if (ForEachPiece(payload, std::ssize(head.bytes()), of_note, progress, read) != header.checksum)
      Fail("it fails its checksum");
    return note;
  } catch (const std::exception& error) {
    Warn(std::string("read: ") + error.what(),
         fmt::format("the cached {} is not used, and is computed again: {}", path.string(), error.what()));
    return std::nullopt;
  }
}

bool CacheFolder::Has(const std::string& name) const { return access((path_ / name).c_str(), F_OK) == 0; }

bool CacheFolder::SetTime(const std::string& name, std::int64_t time_ns) const {
  const timespec time{time_ns / kNanoseconds, time_ns % kNanoseconds};
  const std::array times = {time, time};
  return utimensat(AT_FDCWD, (path_ / name).c_str(), times.data(), AT_SYMLINK_NOFOLLOW) == 0 || Has(name);
}

void CacheFolder::Remove(const std::string& name) const { unlink((path_ / name).c_str()); }

std::vector<CacheFolder::Listed> CacheFolder::List(FunctionRef<bool(const std::string& name)> ours) const {
  std::vector<Listed> entries;
  std::error_code error;
  for (fs::directory_iterator file(path_, error); file != fs::directory_iterator(); file.increment(error)) {
    const fs::path& path = file->path();
    if (path.extension() == kUnfinishedSuffix && ours(path.stem())) RemoveIfAbandoned(path);
    struct stat status {};
    if (ours(path.filename()) && lstat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) &&
        status.st_uid == geteuid()) {
      entries.push_back(
          {path.filename(), status.st_size, status.st_mtim.tv_sec * kNanoseconds + status.st_mtim.tv_nsec});
    }
  }
  return entries;
}

void CacheFolder::Warn(const std::string& kind, const std::string& message) {
  const std::lock_guard lock(mutex_);
  if (warned_.insert(kind).second) LogWarning(message);
}

}  // namespace moiety
