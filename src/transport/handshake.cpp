#include "transport/handshake.h"

#include <algorithm>
#include <cstdlib>
#include <msgpack.hpp>
#include <numeric>
#include <optional>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/host.h"
#include "base/log.h"
#include "transport/network_devices.h"

namespace moiety {
namespace {

// What a rank tells the others first.
struct Card {
  std::string terms;
  std::string note;
  std::string host;
  bool survivor = false;
  bool forces_ucx = false;
  RegionAddress region;
  MSGPACK_DEFINE(terms, note, host, survivor, forces_ucx, region.pid, region.fd, region.incarnation,
                 region.channel_bytes)
};

bool ForcesUcx() {
  const char* choice = std::getenv("MOIETY_TRANSPORT");
  const std::string_view name = choice == nullptr ? "" : choice;
  if (!name.empty() && name != "auto" && name != "ucx") {
    Fail<InvalidArgumentError>("MOIETY_TRANSPORT is {}, but it must be auto or ucx", Quoted(name));
  }
  return name == "ucx";
}

class Meeting {
 public:
  explicit Meeting(const ep::Group& group) : group_(group), present_(group.size) {
    std::iota(present_.begin(), present_.end(), 0);
  }

  const std::vector<int>& present() const { return present_; }

  // A rank that does not answer is no longer present.
  template <class T>
  std::vector<T> Gather(const T& own) {
    msgpack::sbuffer packed;
    msgpack::pack(packed, own);
    const std::vector<std::string> messages = group_.Gather({packed.data(), packed.size()}, present_);
    if (Count(messages) != group_.size || messages[group_.rank].empty()) {
      Fail("all_gather must return {} messages, this rank's among them", group_.size);
    }
    std::erase_if(present_, [&](int rank) { return messages[rank].empty(); });
    std::vector<T> values(group_.size);
    for (const int rank : present_) {
      try {
        const std::size_t most = messages[rank].size();
        const msgpack::unpack_limit limits(most, most, most, most, most, /*depth=*/4);
        msgpack::unpack(messages[rank].data(), most, nullptr, nullptr, limits)->convert(values[rank]);
      } catch (const std::exception&) {
        Fail("rank {} is out of step, or runs another version of moiety", rank);
      }
    }
    return values;
  }

  void RequireAll() const {
    for (int rank = 0; rank < group_.size; ++rank) {
      if (std::ranges::count(present_, rank) == 0) {
        Fail<RankError>("rank {} did not join in time; {} of {} ranks did", rank, present_.size(),
                        group_.size);
      }
    }
  }

 private:
  const ep::Group& group_;
  std::vector<int> present_;
};

// By rank: '1' where this rank has mapped the peer's region.
std::string AttachNeighbours(int rank, const std::vector<int>& present, const std::vector<Card>& cards,
                             SharedMemoryLink& link) {
  std::string attached(cards.size(), '0');
  attached[rank] = '1';
  std::string problem;
  for (const int peer : present) {
    if (peer == rank || cards[peer].host != cards[rank].host || cards[peer].forces_ucx ||
        cards[rank].forces_ucx)
      continue;
    try {
      if (!link.sharing_error().empty()) throw Error(link.sharing_error());
      if (cards[peer].region.fd < 0) continue;  // That rank gives the warning.
      link.Attach(peer, cards[peer].region);
      attached[peer] = '1';
    } catch (const Error& error) {
      problem =
          fmt::format("rank {} cannot share memory with rank {} ({}); using UCX", rank, peer, error.what());
    }
  }
  if (!problem.empty()) LogWarning(problem);
  return attached;
}

std::string DevicesFor(const ep::Group& group, const std::vector<int>& present,
                       const std::vector<Card>& cards) {
  if (std::ranges::all_of(present, [&](int peer) { return cards[peer].host == cards[group.rank].host; }))
    return "lo";
  return ChooseNetworkDevices(ListNetworkDevices(), LocalAddressToward(group.meeting_host));
}

// Runs one rank's part of a step that can fail, so that all ranks fail together and none is left waiting.
template <class Step>
std::vector<std::string> Together(Meeting& meeting, const Step& step) {
  std::pair<std::string, std::string> result_and_error;
  try {
    result_and_error.first = step();
  } catch (const Error& error) {
    result_and_error.second = error.what();
  }
  std::vector<std::string> results;
  for (auto& [result, error] : meeting.Gather(result_and_error)) {
    if (!error.empty()) throw HandshakeError(Count(results), error);
    results.push_back(std::move(result));
  }
  return results;
}

void ConnectByUcx(const ep::Group& group, const TransportOptions& options, const std::vector<Card>& cards,
                  Meeting& meeting, Links& links) {
  const auto is_remote = [&](int peer) { return links.by_rank[peer] == nullptr; };
  const std::vector<std::string> addresses = Together(meeting, [&] {
    if (std::ranges::none_of(meeting.present(), is_remote)) return std::string();
    links.remote = std::make_unique<UcxLink>(group.rank, options.epoch, *links.local,
                                             DevicesFor(group, meeting.present(), cards));
    return links.remote->Address();
  });
  Together(meeting, [&] {
    for (const int peer : meeting.present()) {
      if (!is_remote(peer)) continue;
      links.remote->Connect(peer, cards[peer].region, addresses[peer]);
      links.by_rank[peer] = links.remote.get();
    }
    if (links.remote) links.remote->Start();
    return std::string();
  });
}

}  // namespace

Links Handshake(const ep::Group& group, const TransportOptions& options) {
  if (group.size < 1 || group.size > ep::kMaxRanks || group.rank < 0 || group.rank >= group.size) {
    Fail<InvalidArgumentError>("rank {} of {} is impossible: a group has 1 to {} ranks, numbered from 0",
                               group.rank, group.size, ep::kMaxRanks);
  }
  if (group.size > 1 && !group.all_gather) Fail<InvalidArgumentError>("the group has no all_gather");
  Links links{std::make_unique<SharedMemoryLink>(group.rank, options.channel_bytes)};
  Meeting meeting(group);
  const std::string terms = fmt::format("{} (moiety {})", options.terms, MOIETY_VERSION);
  const std::vector<Card> cards = meeting.Gather(
      Card{terms, options.note, HostIdentity(), options.survivor, ForcesUcx(), links.local->address()});
  const bool needs_all = std::ranges::none_of(cards, &Card::survivor);
  if (needs_all) meeting.RequireAll();
  for (const int peer : meeting.present()) {
    if (cards[peer].terms == terms) continue;
    Fail<InvalidArgumentError>("the ranks disagree: rank {} has {}, and rank {} has {}", group.rank,
                               Quoted(terms), peer, Quoted(cards[peer].terms));
  }

  const std::vector<std::string> attached =
      meeting.Gather(AttachNeighbours(group.rank, meeting.present(), cards, *links.local));
  const auto shares = [&](int a, int b) { return b < Count(attached[a]) && attached[a][b] == '1'; };
  links.by_rank.resize(group.size);
  bool any_remote = false;
  for (int peer = 0; peer < group.size; ++peer) {
    links.channel_bytes.push_back(cards[peer].region.channel_bytes);
    links.notes.push_back(cards[peer].note);
    if (shares(group.rank, peer) && shares(peer, group.rank)) {
      links.by_rank[peer] = links.local.get();
    } else {
      links.local->Detach(peer);
    }
    for (const int other : meeting.present()) any_remote |= !attached[peer].empty() && !shares(peer, other);
  }
  if (any_remote) ConnectByUcx(group, options, cards, meeting, links);
  if (needs_all) meeting.RequireAll();
  return links;
}

}  // namespace moiety
