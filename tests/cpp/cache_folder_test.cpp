#include "base/cache_folder.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <array>
#include <fstream>
#include <numeric>
#include <thread>

#include "base/file_descriptor.h"
#include "base/file_io.h"
#include "base/mapping.h"
#include "helpers.h"

namespace moiety::test {
namespace {

namespace fs = std::filesystem;

class CacheFolderTest : public testing::TestWithParam<CacheFolder::Access> {
 protected:
  // More than one piece of the checksum, and a note of more than one block.
  static constexpr std::int64_t kBytes = (2 << 20) + kDirectAlignment;

  CacheFolderTest() {
    for (std::int64_t i = 0; i < kBytes; ++i) written_.data()[i] = static_cast<std::byte>(i * i >> 7);
    std::iota(note_.begin(), note_.end(), 1);
  }

  bool Write() {
    return folder_.Write(id_, std::array{std::span<const std::byte>(written_.data(), kBytes)}, note_);
  }

  // Returns whether the entry is there. If it is, it must be whole.
  bool Read(const CacheFolder::Id& id) {
    const Mapping read = Mapping::Private(kBytes);
    const std::optional<CacheFolder::Note> note =
        folder_.Read(id, std::array{std::span(read.data(), kBytes)});
    EXPECT_TRUE(!note || (note == note_ && std::equal(read.data(), read.data() + kBytes, written_.data())));
    return note.has_value();
  }

  TemporaryFolder parent_;
  const fs::path path_ = parent_.path() / "not" / "yet";
  CacheFolder folder_{path_, GetParam()};
  const CacheFolder::Id id_{"entry", 7};
  const fs::path file_ = path_ / id_.name;
  const fs::path unfinished_ = path_ / "entry.part";
  Mapping written_ = Mapping::Private(kBytes);
  CacheFolder::Note note_ = CacheFolder::Note(600);
};

TEST_P(CacheFolderTest, GivesAnEntryBackOnlyForItsKeyAndToItsUser) {
  EXPECT_FALSE(Read(id_));
  ASSERT_TRUE(Write());
  EXPECT_TRUE(Read(id_));
  EXPECT_FALSE(Read({id_.name, 8}));
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(file_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(fs::file_size(file_), CacheFolder::FileBytes(kBytes, Count(note_)));
}

// The bytes are those of version 1. Whoever changes them must raise the version.
TEST_P(CacheFolderTest, BeginsWithItsVersion) {
  ASSERT_TRUE(Write());
  std::string start(24, ' ');
  std::ifstream(file_).read(start.data(), std::ssize(start));
  EXPECT_EQ(start, std::string("moiety\r\n\1\0\0\0\x58\2\0\0\7\0\0\0\0\0\0\0", 24));
}

TEST_P(CacheFolderTest, RefusesAnyChangedByteAndAnyOtherLength) {
  const std::int64_t size = CacheFolder::FileBytes(kBytes, Count(note_));
  // In each field of the header, in both blocks of the note, and in both pieces of the payload.
  for (const std::int64_t place :
       std::array<std::int64_t, 10>{0, 8, 12, 15, 16, 24, 32, 4200, 8192, size - 1}) {
    ASSERT_TRUE(Write());
    std::fstream file(file_);
    const int byte = file.seekg(place).get();
    file.seekp(place).put(static_cast<char>(byte ^ 0x40)).flush();
    EXPECT_FALSE(Read(id_)) << place;
  }
  for (const std::int64_t length : std::array<std::int64_t, 5>{0, 20, 4096, size - 1, size + 1}) {
    ASSERT_TRUE(Write());
    fs::resize_file(file_, length);
    EXPECT_FALSE(Read(id_)) << length;
  }
}

TEST_P(CacheFolderTest, NeitherFollowsALinkNorWaitsForAPipe) {
  ASSERT_TRUE(Write());
  const fs::path elsewhere = parent_.path() / "elsewhere";
  fs::rename(file_, elsewhere);
  for (const fs::path& link : {file_, unfinished_}) fs::create_symlink(elsewhere, link);
  const auto before = fs::last_write_time(elsewhere);
  EXPECT_FALSE(Read(id_));
  EXPECT_FALSE(Write());
  EXPECT_EQ(fs::last_write_time(elsewhere), before);
  for (const fs::path& pipe : {file_, unfinished_})
    ASSERT_TRUE(fs::remove(pipe) && mkfifo(pipe.c_str(), 0600) == 0);
  EXPECT_FALSE(Read(id_));
  EXPECT_FALSE(Write());
}

TEST_P(CacheFolderTest, RemovesOnlyItsOwnUnfinishedFilesAndOnlyIfNobodyWritesThem) {
  ASSERT_TRUE(Write());
  for (const char* name : {"entry.part", "theirs", "theirs.part"}) std::ofstream(path_ / name) << "text";
  const auto list = [&] { return folder_.List([&](const std::string& name) { return name == id_.name; }); };
  {
    const FileDescriptor writer(open(unfinished_.c_str(), O_WRONLY));
    ASSERT_EQ(flock(writer.get(), LOCK_EX), 0);
    EXPECT_FALSE(Write());
    EXPECT_EQ(list().size(), 1);
    EXPECT_TRUE(fs::exists(unfinished_));
  }
  EXPECT_EQ(list().size(), 1);
  EXPECT_FALSE(fs::exists(unfinished_));
  EXPECT_TRUE(fs::exists(path_ / "theirs") && fs::exists(path_ / "theirs.part"));
}

TEST_P(CacheFolderTest, AnEntryStaysWholeWhileOthersWriteIt) {
  ASSERT_TRUE(Write());
  const auto use = [&] {
    for (int i = 0; i < 10; ++i) {
      Write();
      EXPECT_TRUE(Read(id_));
    }
  };
  const std::array others = {std::jthread(use), std::jthread(use)};
  use();
}

INSTANTIATE_TEST_SUITE_P(Each, CacheFolderTest,
                         testing::Values(CacheFolder::Access::kBuffered, CacheFolder::Access::kDirect));

}  // namespace
}  // namespace moiety::test
