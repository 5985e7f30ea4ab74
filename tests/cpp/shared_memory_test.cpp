#include "transport/shared_memory.h"

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <cstring>

namespace moiety::test {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kChannels[] = {100};

class Group {
 public:
  explicit Group(int ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      members_.push_back(
          {regions_.emplace_back(SharedMemoryTransport::CreateRegion(kChannels)).get(), 100U + rank});
    }
  }

  SharedMemoryTransport Join(int rank, std::uint32_t epoch = 1) const {
    return {rank, members_, epoch, kChannels};
  }

 private:
  std::vector<FileDescriptor> regions_;
  std::vector<SharedMemoryTransport::Member> members_;
};

Deadline Soon() { return Clock::now() + 20ms; }

bool ExchangeRounds(Transport& transport) {
  for (int round = 0; round < 500; ++round) {
    const Deadline deadline = Clock::now() + 60s;
    if (!transport.Acquire(0, deadline).ok()) return false;
    std::memset(transport.Outbox(0).address(), (round + transport.rank()) % 256, 100);
    transport.Publish(0);
    // Now and then long enough for the others to fall asleep.
    if (round % 100 == transport.rank()) std::this_thread::sleep_for(5ms);
    if (!transport.Receive(0, deadline).ok()) return false;
    for (int peer = 0; peer < transport.ranks(); ++peer) {
      if (transport.Inbox(0, peer).address()[99] != static_cast<std::byte>(round + peer)) return false;
    }
    if (!transport.Release(0).ok()) return false;
  }
  return true;
}

TEST(SharedMemory, KeepsProcessesInStep) {
  const Group group(5);
  std::vector<pid_t> children;
  for (int rank = 0; rank < 5; ++rank) {
    if (children.emplace_back(fork()) != 0) continue;
    SharedMemoryTransport transport = group.Join(rank);
    _exit(ExchangeRounds(transport) ? 0 : 1);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

TEST(SharedMemory, ASilentPeerIsAStatusAndItsUnreadMessageIsKept) {
  const Group group(2);
  SharedMemoryTransport transport = group.Join(0);
  ASSERT_TRUE(transport.Acquire(0, Soon()).ok());
  transport.Publish(0);
  EXPECT_EQ(transport.Receive(0, Soon()).Describe(), "rank 1 did not answer in time");
  EXPECT_FALSE(transport.Release(0).ok());
  EXPECT_EQ(transport.Acquire(0, Soon()).Describe(), "rank 1 did not answer in time");
}

TEST(SharedMemory, RefusesAMessageFromAnotherEpoch) {
  const Group group(2);
  SharedMemoryTransport current = group.Join(0, /*epoch=*/2);
  group.Join(1, /*epoch=*/1).Publish(0);
  current.Publish(0);
  EXPECT_EQ(current.Receive(0, Soon()).Describe(), "rank 1 sent a bad message");
}

TEST(SharedMemory, NoticesAMessageThatChangedWhileItWasRead) {
  const Group group(2);
  SharedMemoryTransport reader = group.Join(0);
  SharedMemoryTransport writer = group.Join(1);
  reader.Publish(0);
  writer.Publish(0);
  ASSERT_TRUE(reader.Receive(0, Soon()).ok());
  writer.Publish(0);
  EXPECT_EQ(reader.Release(0).Describe(), "rank 1 sent a bad message");
}

}  // namespace
}  // namespace moiety::test
