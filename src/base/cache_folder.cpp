#include "base/cache_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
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
// A payload is hashed in pieces of this size, so it is part of the format.
constexpr std::int64_t kPieceBytes = 2 << 20;
constexpr std::int64_t kNanoseconds = 1'000'000'000;
// O_NONBLOCK, so that a named pipe is not waited for.
constexpr int kOpenFlags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;

// The start of an entry's file, in little-endian order.
struct EntryHeader {
  std::array<char, 8> magic = {'m', 'o', 'i', 'e', 't', 'y', '\r', '\n'};
  std::uint32_t version = CacheFolder::kFormatVersion;
  std::uint32_t note_words = 0;
  std::uint64_t key = 0;
  std::uint64_t checksum = 0;  // Of the key, the note, and the checksums of the payload's pieces.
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
std::vector<std::span<Byte>> PiecesOf(std::span<const std::span<Byte>> parts) {
  std::vector<std::span<Byte>> pieces;
  for (const std::span<Byte> part : parts) {
    for (std::int64_t first = 0; first < std::ssize(part); first += kPieceBytes)
      pieces.push_back(part.subspan(first, std::min(kPieceBytes, std::ssize(part) - first)));
  }
  return pieces;
}

// Returns the offset of each piece in the file, and then the file's size.
template <class Byte>
std::vector<std::int64_t> OffsetsOf(const std::vector<std::span<Byte>>& pieces, std::int64_t note_words) {
  std::vector<std::int64_t> offsets = {CacheFolder::FileBytes(0, note_words)};
  for (const std::span<Byte> piece : pieces) offsets.push_back(offsets.back() + std::ssize(piece));
  return offsets;
}

std::uint64_t EntryChecksum(std::uint64_t key, const CacheFolder::Note& note,
                            std::span<const std::uint64_t> of_pieces) {
  return Checksum(std::as_bytes(of_pieces), Checksum(std::as_bytes(std::span(note)), key));
}

void ReadWhole(const FileDescriptor& file, std::int64_t offset, std::span<std::byte> target) {
  if (!ReadAt(file.get(), offset, target)) Fail("it is cut short");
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
    const std::vector pieces = PiecesOf(payload);
    const std::vector offsets = OffsetsOf(pieces, Count(note));
    CheckCall(ftruncate(file.get(), offsets.back()) == 0);
    CheckCall(fallocate(file.get(), 0, 0, offsets.back()) == 0 || errno != ENOSPC);

    std::vector<std::uint64_t> checksums(pieces.size());
    for (int i = 0; i < Count(pieces); ++i) {
      WriteAt(file.get(), offsets[i], pieces[i]);
      checksums[i] = Checksum(pieces[i]);
      if (progress != nullptr) *progress += std::ssize(pieces[i]);
    }
    Head head(Count(note));
    std::ranges::copy(std::as_bytes(std::span(note)), head.note(Count(note)).begin());
    const EntryHeader header{.note_words = static_cast<std::uint32_t>(note.size()),
                             .key = id.key,
                             .checksum = EntryChecksum(id.key, note, checksums)};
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

CacheFolder::Reading::Reading(CacheFolder& folder, Id id, std::span<const std::span<std::byte>> payload,
                              std::atomic<std::int64_t>* progress)
    : folder_(folder),
      id_(std::move(id)),
      progress_(progress),
      pieces_(PiecesOf(payload)),
      checksums_(pieces_.size()),
      unread_(pieces()) {}

void CacheFolder::Reading::Open() {
  FileDescriptor file(open((folder_.path_ / id_.name).c_str(), O_RDONLY | kOpenFlags));
  if (!file.valid() && (errno == ENOENT || errno == ENOTDIR)) return;
  const std::int64_t file_bytes = OwnStatus(file).st_size;
  if (folder_.access_ == Access::kDirect) MakeDirect(file.get());

  Head head(0);
  if (file_bytes < std::ssize(head.bytes())) Fail("it is cut short");
  ReadWhole(file, 0, head.bytes());
  EntryHeader header;
  std::memcpy(&header, head.bytes().data(), sizeof(header));
  if (header.magic != EntryHeader().magic) Fail("its header is damaged");
  if (header.version != kFormatVersion || header.key != id_.key) return;
  offsets_ = OffsetsOf(pieces_, header.note_words);
  if (offsets_.back() != file_bytes) Fail("it has the wrong size");
  if (offsets_.front() > std::ssize(head.bytes())) {
    head = Head(header.note_words);
    ReadWhole(file, 0, head.bytes());
  }
  Note& note = note_.emplace(header.note_words);
  std::ranges::copy(head.note(Count(note)), std::as_writable_bytes(std::span(note)).begin());
  expected_checksum_ = header.checksum;
  file_ = std::move(file);
}

void CacheFolder::Reading::ReadPiece(int piece) {
  std::call_once(opened_, [&] { Try([&] { Open(); }); });
  Try([&] {
    if (!file_.valid()) return;
    ReadWhole(file_, offsets_[piece], pieces_[piece]);
    checksums_[piece] = Checksum(pieces_[piece]);
    if (progress_ != nullptr) *progress_ += std::ssize(pieces_[piece]);
  });
  if (--unread_ > 0) return;
  Try([&] {
    if (note_ && EntryChecksum(id_.key, *note_, checksums_) != expected_checksum_)
      Fail("it fails its checksum");
  });
  if (has_failed_) note_.reset();
  file_ = {};
}

void CacheFolder::Reading::Try(FunctionRef<void()> work) {
  try {
    if (!has_failed_) work();
  } catch (const std::exception& error) {
    has_failed_ = true;
    folder_.Warn(std::string("read: ") + error.what(),
                 fmt::format("the cached {} is not used, and is computed again: {}",
                             (folder_.path_ / id_.name).string(), error.what()));
  }
}

std::optional<CacheFolder::Note> CacheFolder::Read(const Id& id,
                                                   std::span<const std::span<std::byte>> payload) {
  Reading reading(*this, id, payload);
  for (int piece = 0; piece < reading.pieces(); ++piece) reading.ReadPiece(piece);
  return reading.note();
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
