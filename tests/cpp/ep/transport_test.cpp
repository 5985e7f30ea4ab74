// The conformance suite of the transport's links: shared memory and UCX.

#include "transport/transport.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "ep/thread_ranks.h"
#include "transport/network_devices.h"
#include "transport/ucx_worker.h"

namespace moiety::test {
namespace {

using namespace std::chrono_literals;
using Active = std::vector<std::int32_t>;

constexpr std::int64_t kBytes = 24 << 20;

class TransportTest : public ThreadRanks {};

// One rank's transport, and its list of active ranks.
struct Member {
  explicit Member(const ep::Group& group)
      : transport(group, {.channel_bytes = kBytes}), active(group.size, 1) {}

  ep::Peers Within(std::chrono::microseconds timeout) { return {active, timeout}; }

  void Send(int channel, std::int64_t bytes, int value, std::chrono::microseconds timeout = 60s) {
    transport.Acquire(channel, Within(timeout));
    const std::span message = transport.Outbox(channel).first(bytes);
    std::memset(message.data(), value, bytes);
    transport.Publish(channel, Within(timeout),
                      [&](int, GatherList& gather_list) { gather_list.Add(message); });
  }

  void Finish(int channel, std::chrono::microseconds timeout = 60s) {
    transport.Receive(channel, Within(timeout));
    transport.Release(channel);
  }

  Transport transport;
  Active active;
};

// Returns scattered extents, from none to more than a UCX fragment holds.
std::vector<GatherList::Extent> ExtentsOf(int round, int from, int to) {
  std::mt19937 random(round * 100 + from * 10 + to);
  std::vector<GatherList::Extent> extents(round % 7 == 0 ? 700 : random() % 4);
  std::int64_t offset = 0;
  for (GatherList::Extent& extent : extents) {
    extent = {offset += random() % 3,
              static_cast<std::int64_t>(random() % (extents.size() > 3 ? 40 : 300'000))};
    offset += extent.bytes;
  }
  return extents;
}

TEST_P(TransportTest, DeliversEachPeersExtentsAtTheirOffsets) {
  std::vector<std::byte> noise(2 << 20);
  std::ranges::generate(noise,
                        [random = std::mt19937()]() mutable { return static_cast<std::byte>(random()); });
  Run(3, [&](const ep::Group& group) {
    Member member(group);
    Transport& transport = member.transport;
    EXPECT_EQ(transport.ReadsInPlace((group.rank + 1) % 3), GetParam() != std::string("ucx"));
    for (int round = 0; round < 30; ++round) {
      const int channel = round % 2;
      transport.Acquire(channel, member.Within(60s));
      std::memcpy(transport.Outbox(channel).data(), &noise[round * 3 + group.rank], 1 << 20);
      transport.Publish(channel, member.Within(60s), [&](int peer, GatherList& gather_list) {
        for (const auto& [offset, bytes] : ExtentsOf(round, group.rank, peer)) {
          gather_list.Add(transport.Outbox(channel).subspan(offset, bytes));
          if (offset < 100) gather_list.EndHead();
        }
      });
      if (round % 10 == group.rank) std::this_thread::sleep_for(3ms);  // Long enough for the others to sleep.
      transport.Receive(channel, member.Within(60s), Arrival::kHead);
      transport.Receive(channel, member.Within(60s));
      for (int peer = 0; peer < 3; ++peer) {
        for (const auto& [offset, bytes] : ExtentsOf(round, peer, group.rank)) {
          EXPECT_EQ(
              std::memcmp(&transport.Inbox(channel, peer)[offset], &noise[round * 3 + peer + offset], bytes),
              0);
        }
      }
      EXPECT_TRUE(transport.Confirm(channel, member.Within(60s)));
      transport.Release(channel);
    }
    EXPECT_EQ(member.active, Active(3, 1));
  });
}

TEST_P(TransportTest, ALargeMessageArrivesWhileItsSenderIsBusy) {
  Run(2, [&](const ep::Group& group) {
    Member member(group);
    member.Send(0, group.rank == 0 ? kBytes : 1, 5);
    if (group.rank == 1) {
      member.transport.Receive(0, member.Within(60s));
      EXPECT_EQ(member.transport.Inbox(0, 0).back(), std::byte{5});
    }
    Barrier();
    member.Finish(0);
    EXPECT_EQ(member.active, Active(2, 1));
  });
}

TEST_P(TransportTest, ASilentPeerIsClearedAndLearnsThatItWas) {
  Run(2, [&](const ep::Group& group) {
    Member member(group);
    if (group.rank == 0) {
      for (const int value : {1, 2}) {
        member.Send(0, 1, value);
        member.Finish(0, 10ms);
        EXPECT_EQ(member.active, (Active{1, 0}));
      }
    }
    Barrier();
    if (group.rank == 1) {
      // Rank 1 may still get the first message, but never the second in its place.
      member.Send(0, 1, 9);
      member.transport.Receive(0, member.Within(1h));
      EXPECT_TRUE(member.active[0] == 0 || member.transport.Inbox(0, 0)[0] == std::byte{1});
      member.transport.Release(0);
      member.Send(0, 1, 9);
      member.Finish(0, 1h);
      EXPECT_EQ(member.active, (Active{0, 1}));
    }
    Barrier();
  });
}

TEST_P(TransportTest, AMessageIsIntactOrNotConfirmed) {
  Run(2, [&](const ep::Group& group) {
    Member member(group);
    member.Send(0, 1, 1);
    member.transport.Receive(0, member.Within(60s));
    Barrier();
    if (group.rank == 0) {
      member.transport.Release(0);
      member.Send(0, 1, 2, /*timeout=*/5ms);
    }
    Barrier();
    if (group.rank == 1) {
      const bool intact = member.transport.Inbox(0, 0)[0] == std::byte{1};
      EXPECT_EQ(member.transport.Confirm(0, member.Within(60s)), intact);
      member.active[0] = 0;
      member.Finish(0);
    }
    Barrier();
  });
}

TEST_P(TransportTest, ARankThatWaitsForASilentOneIsNotTakenForSilent) {
  Run(3, [&](const ep::Group& group) {
    Member member(group);
    if (group.rank < 2) {
      // Rank 0 knows that rank 2 is gone. Rank 1 takes longer to find out than rank 0 would wait.
      if (group.rank == 0) member.active[2] = 0;
      for (int channel = 0; channel < 2; ++channel) {
        member.Send(channel, 1, 1);
        member.Finish(channel, group.rank == 0 ? 600ms : 900ms);
      }
      EXPECT_EQ(member.active, (Active{1, 1, 0}));
    }
    Barrier();
  });
}

// Rank 0 runs exchanges alone, and so is at other numbers and on the other channel.
TEST_P(TransportTest, RanksThatBothRejoinAreInStepAgain) {
  Run(2, [&](const ep::Group& group) {
    Member member(group);
    for (int round = 0; round < 3; ++round) {
      if (group.rank == 0) member.active[1] = 0;
      for (int i = 0; i <= round && group.rank == 0; ++i) {
        member.Send(i % 2, 1, 1);
        member.Finish(i % 2);
      }
      Barrier();
      member.active.assign(2, 1);
      member.transport.Rejoin(1 - group.rank);
      const int channel = group.rank == 0 ? round % 2 : 0;
      const ChannelOrder order = channel == 0 ? kPlainOrder : ChannelOrder{1, 0, 2, 3};
      EXPECT_TRUE(member.transport.Meet(channel, order, member.Within(60s)));
      member.Send(channel, 1, 10 + round);
      member.transport.Receive(channel, member.Within(60s));
      EXPECT_EQ(member.active, Active(2, 1));
      EXPECT_EQ(member.transport.Inbox(channel, 1 - group.rank)[0], std::byte(10 + round));
      member.transport.Release(channel);
      Barrier();
    }
  });
}

MOIETY_ON_EACH_TRANSPORT(TransportTest);

TEST(UcxLink, TakesNoRowsFromASenderWithoutTheRightIncarnation) {
  struct End {
    explicit End(int rank) : memory(rank, 4096), link(rank, /*epoch=*/1, memory, "lo") {}
    SharedMemoryLink memory;
    UcxLink link;
  };
  End receiver(0);
  End member(1);
  End impostor(1);
  receiver.link.Connect(1, member.memory.address(), member.link.Address());
  receiver.link.Start();
  const auto arrives = [&](End& sender, int value, std::chrono::milliseconds patience) {
    sender.link.Connect(0, receiver.memory.address(), receiver.link.Address());
    sender.link.Start();
    std::memset(sender.memory.Outbox(0), value, 8);
    sender.link.Publish(0, 1, Active{1, 1},
                        [&](int, GatherList& gather_list) { gather_list.Add(sender.memory.Outbox(0), 8); });
    return receiver.link.Wait(
        1, [&] { return receiver.link.Check(1, 0, 1) == Arrival::kWhole; }, Clock::now() + patience);
  };
  EXPECT_FALSE(arrives(impostor, 6, 500ms));
  EXPECT_EQ(*receiver.link.Inbox(1, 0), std::byte{0});
  EXPECT_TRUE(arrives(member, 7, 60s));
  EXPECT_EQ(*receiver.link.Inbox(1, 0), std::byte{7});
}

// A tap takes a real fragment, and relays it with one bit changed.
TEST(UcxLink, NoticesAChangeInAnyByteOfAMessage) {
  SharedMemoryLink sender_memory(1, 4096);
  SharedMemoryLink receiver_memory(0, 4096);
  std::vector<std::byte> fragment;
  UcxWorker tap("lo", [&](UcxWorker::Bytes message) { fragment.assign(message.begin(), message.end()); });
  UcxLink sender(1, /*epoch=*/1, sender_memory, "lo");
  sender.Connect(0, receiver_memory.address(), tap.Address());
  sender.Start();
  std::memset(sender_memory.Outbox(0), 7, 8);
  sender.Publish(0, 1, Active{1, 1}, [&](int, GatherList& list) { list.Add(sender_memory.Outbox(0), 8); });
  for (const Deadline end = Clock::now() + 60s; fragment.empty() && Clock::now() < end;) tap.Progress();
  ASSERT_FALSE(fragment.empty());

  // A byte of each field, and at last none.
  for (int changed = 0; changed < Count(fragment) + 4; changed += 4) {
    UcxLink receiver(0, /*epoch=*/1, receiver_memory, "lo");
    receiver.Connect(1, sender_memory.address(), sender.Address());
    receiver.Start();
    std::vector<std::byte> relayed = fragment;
    const bool is_intact = changed >= Count(fragment);
    if (!is_intact) relayed[changed] ^= std::byte{1};
    tap.Connect(changed, receiver.Address());
    tap.Send(changed, 0, relayed, {});
    const auto has_come = [&] {
      return receiver.IsCorrupted(1) || receiver.Check(1, 0, 1) == Arrival::kWhole;
    };
    for (const Deadline end = Clock::now() + 60s; !has_come() && Clock::now() < end;) tap.Progress();
    EXPECT_EQ(receiver.IsCorrupted(1), !is_intact) << changed;
    EXPECT_EQ(*receiver.Inbox(1, 0), is_intact ? std::byte{7} : std::byte{0}) << changed;
    tap.CutOff(changed);
  }
}

TEST(NetworkDevices, PrefersTheNearOnesOfTheRightNetwork) {
  const std::vector<NetworkDevice> devices = {{"mlx5_0:1", true, false},
                                              {"mlx5_1:1", true, true},
                                              {"docker0", false, true, 0x21, 0xF0},
                                              {"eth0", false, false, 0x11, 0xF0},
                                              {"eth1", false, true, 0x12, 0xF0},
                                              {"eth2", false, false, 0x31, 0xF0}};
  EXPECT_EQ(ChooseNetworkDevices(devices, 0x11), "mlx5_1:1,eth1");
  EXPECT_EQ(ChooseNetworkDevices(devices, 0x31), "mlx5_1:1,eth2");
  EXPECT_EQ(ChooseNetworkDevices(devices, std::nullopt), "mlx5_1:1,docker0,eth1");
  EXPECT_EQ(ChooseNetworkDevices({}, 0x11), "");
}

// Without the greeting, UCX aborts the process in about one of these rounds in thirty.
TEST(UcxWorker, APeerThatIsCutOffAtAnyMomentSurvives) {
  std::mt19937 random(0);
  for (int round = 0; round < 100; ++round) {
    const auto on_message = [](UcxWorker::Bytes message) { EXPECT_EQ(message.size(), 8U); };
    std::array workers = {UcxWorker("lo", on_message), UcxWorker("lo", on_message)};
    for (int i = 0; i < 2; ++i) workers[i].Connect(0, workers[1 - i].Address());
    for (const Deadline end = Clock::now() + 60s; std::ranges::any_of(workers, &UcxWorker::Greeting);) {
      ASSERT_LT(Clock::now(), end);
      workers[random() % 2].Progress();
    }
    for (int turn = 0; turn < 60; ++turn) {
      UcxWorker& worker = workers[random() % 2];
      if (turn == round % 14) worker.CutOff(0);
      if (random() % 4 == 0) worker.Send(0, 0, std::vector<std::byte>(8), {});
      worker.Progress();
    }
  }
}

TEST(UcxWorker, BothEndsReconnectAfterOneHasCutOffTheOther) {
  std::mt19937 random(0);
  std::array<int, 2> heard{};
  const auto into = [](int& round) { return [&round](UcxWorker::Bytes message) { round = Count(message); }; };
  std::array workers = {UcxWorker("lo", into(heard[0])), UcxWorker("lo", into(heard[1]))};
  for (int i = 0; i < 2; ++i) workers[i].Connect(0, workers[1 - i].Address());
  for (int round = 1; round < 6; ++round) {
    for (const Deadline end = Clock::now() + 60s; heard != std::array{round, round};) {
      ASSERT_LT(Clock::now(), end) << round;
      UcxWorker& worker = workers[random() % 2];
      worker.Reconnect(0);
      if (worker.Backlog(0) == 0) worker.Send(0, 0, std::vector<std::byte>(round), {});
      worker.Progress();
    }
    workers[round % 2].CutOff(0);
  }
}

}  // namespace
}  // namespace moiety::test
