#include "transport/handshake.h"

#include <algorithm>
#include <cstdlib>
#include <msgpack.hpp>
#include <optional>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/host.h"
#include "base/log.h"
#include "transport/network_devices.h"

namespace moiety {
namespace {

// The first message of a handshake, in which a rank describes itself to the others.
struct PeerInfo {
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

// The ranks that are still present in a handshake, and a typed all-gather among them.
class Participants {
 public:
  Participants(const ep::Group& group, const std::vector<int>& members)
      : group_(group), members_(members), present_(members) {}

  const std::vector<int>& present() const { return present_; }

  // Returns every rank's value, by rank. A rank that does not answer is no longer present.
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
    for (const int rank : members_) {
      if (std::ranges::count(present_, rank) == 0) {
        Fail<RankError>("rank {} did not join in time; {} of {} ranks did", rank, present_.size(),
                        members_.size());
      }
    }
  }

  // Returns whether the handshake is for the whole group, so that no rank is left to connect later.
  bool is_whole_group() const { return Count(members_) == group_.size; }

 private:
  const ep::Group& group_;
  const std::vector<int>& members_;
  std::vector<int> present_;
};

// Maps the regions of the peers on this host. Returns a character per rank: '1' where its region is mapped.
std::string AttachNeighbours(int rank, const std::vector<int>& present, const std::vector<PeerInfo>& infos,
                             SharedMemoryLink& link) {
  std::string attached(infos.size(), '0');
  attached[rank] = '1';
  std::string problem;
  for (const int peer : present) {
    if (peer == rank || infos[peer].host != infos[rank].host || infos[peer].forces_ucx ||
        infos[rank].forces_ucx)
      continue;
    try {
      if (!link.sharing_error().empty()) throw Error(link.sharing_error());
      if (infos[peer].region.fd < 0) continue;  // That rank gives the warning.
      link.Attach(peer, infos[peer].region);
      attached[peer] = '1';
    } catch (const Error& error) {
      problem =
          fmt::format("rank {} cannot share memory with rank {} ({}); using UCX", rank, peer, error.what());
    }
  }
  if (!problem.empty()) LogWarning(problem);
  return attached;
}

std::string DevicesFor(const ep::Group& group, const Participants& participants,
                       const std::vector<PeerInfo>& infos) {
  const auto is_here = [&](int peer) { return infos[peer].host == infos[group.rank].host; };
  if (participants.is_whole_group() && std::ranges::all_of(participants.present(), is_here)) return "lo";
  return ChooseNetworkDevices(ListNetworkDevices(), LocalAddressToward(group.meeting_host));
}

// Runs one rank's part of a step that can fail, so that all ranks fail together and none is left waiting.
template <class Step>
std::vector<std::string> RunOnAllRanks(Participants& participants, const Step& step) {
  std::pair<std::string, std::string> result_and_error;
  try {
    result_and_error.first = step();
  } catch (const Error& error) {
    result_and_error.second = error.what();
  }
  std::vector<std::string> results;
  for (auto& [result, error] : participants.Gather(result_and_error)) {
    if (!error.empty()) throw HandshakeError(Count(results), error);
    results.push_back(std::move(result));
  }
  return results;
}

void ConnectByUcx(const ep::Group& group, const TransportOptions& options, const std::vector<PeerInfo>& infos,
                  Participants& participants, Links& links) {
  const auto is_remote = [&](int peer) { return links.by_rank[peer] == nullptr; };
  const std::vector<std::string> addresses = RunOnAllRanks(participants, [&] {
    if (std::ranges::none_of(participants.present(), is_remote)) return std::string();
    if (!links.remote) {
      links.remote = std::make_unique<UcxLink>(group.rank, options.epoch, *links.local,
                                               DevicesFor(group, participants, infos));
    }
    return links.remote->Address();
  });
  RunOnAllRanks(participants, [&] {
    for (const int peer : participants.present()) {
      if (!is_remote(peer)) continue;
      links.remote->Connect(peer, infos[peer].region, addresses[peer]);
      links.by_rank[peer] = links.remote.get();
    }
    if (links.remote) links.remote->Start();
    return std::string();
  });
}

}  // namespace

Links::Links(int rank, int ranks, const TransportOptions& options) {
  if (ranks < 1 || ranks > ep::kMaxRanks || rank < 0 || rank >= ranks) {
    Fail<InvalidArgumentError>("rank {} of {} is impossible: a group has 1 to {} ranks, numbered from 0",
                               rank, ranks, ep::kMaxRanks);
  }
  local = std::make_unique<SharedMemoryLink>(rank, options.channel_bytes);
  by_rank.resize(ranks);
  facts.resize(ranks);
  by_rank[rank] = local.get();
  facts[rank] = {local->address().channel_bytes, options.note, HostIdentity()};
}

void Links::Disconnect(int peer) {
  local->Post(peer, {}, {});
  local->Detach(peer);
  if (remote) remote->Disconnect(peer);
  by_rank[peer] = nullptr;
  facts[peer] = {};
}

void Handshake(const ep::Group& group, const std::vector<int>& members, const TransportOptions& options,
               Links& links) {
  if (group.size > 1 && !group.all_gather) Fail<InvalidArgumentError>("the group has no all_gather");
  Participants participants(group, members);
  const std::string terms = fmt::format("{} (moiety {})", options.terms, MOIETY_VERSION);
  const std::vector<PeerInfo> infos =
      participants.Gather(PeerInfo{terms, options.note, links.facts[group.rank].host, options.survivor,
                                   ForcesUcx(), links.local->address()});
  const bool needs_all = std::ranges::none_of(infos, &PeerInfo::survivor);
  if (needs_all) participants.RequireAll();
  for (const int peer : participants.present()) {
    if (infos[peer].terms == terms) continue;
    Fail<InvalidArgumentError>("the ranks disagree: rank {} has {}, and rank {} has {}", group.rank,
                               Quoted(terms), peer, Quoted(infos[peer].terms));
  }

  const std::vector<std::string> attached =
      participants.Gather(AttachNeighbours(group.rank, participants.present(), infos, *links.local));
  const auto shares = [&](int a, int b) { return b < Count(attached[a]) && attached[a][b] == '1'; };
  bool any_remote = false;
  for (const int peer : members) {
    links.facts[peer] = {infos[peer].region.channel_bytes, infos[peer].note, infos[peer].host};
    if (shares(group.rank, peer) && shares(peer, group.rank)) {
      links.by_rank[peer] = links.local.get();
    } else {
      links.local->Detach(peer);
    }
    for (const int other : participants.present())
      any_remote |= !attached[peer].empty() && !shares(peer, other);
  }
  if (any_remote) ConnectByUcx(group, options, infos, participants, links);
  if (needs_all) participants.RequireAll();
}

}  // namespace moiety
