// ep::Buffer: checks handles and chooses channels. The messages are in dispatch.cpp and combine.cpp.

#include <array>
#include <utility>

#include "base/random.h"
#include "ep/library/combine.h"

namespace moiety::ep {
namespace {

const std::vector<std::int32_t> kNone;

// A transport, and the operations in flight on it. UpdateMembers starts a new one.
struct Connection {
  Connection(const Group& group, const TransportOptions& options) : transport(group, options) {}
  Connection(int rank, int ranks, const TransportOptions& options) : transport(rank, ranks, options) {}

  // Comes before anything is sent. `expert_ranks` is the number of ranks that hold experts.
  void Meet(bool is_combine, int expert_ranks, const Peers& peers) {
    for (int peer = expert_ranks; peer < std::min(transport.ranks(), Count(peers.active)); ++peer) {
      if (peers.active[peer] != 0)
        Fail<InvalidArgumentError>("rank {} is active, but the experts are on the first {} ranks", peer,
                                   expert_ranks);
    }
    const ChannelOrder order = OrderAfter(dispatches, combines);
    transport.Meet(order[is_combine ? 2 : 0], order, peers);
  }

  Channel& ChannelForDispatch(std::uint64_t number) { return channels[number % 2]; }
  Channel& ChannelForCombine(std::uint64_t number) { return channels[2 + number % 2]; }

  template <class State>
  State& Own(const std::shared_ptr<State>& state) const {
    if (state == nullptr || state->connection != id) {
      Fail<InvalidArgumentError>(
          "this handle is of a failed call, of another buffer, or from before the members were updated");
    }
    return *state;
  }

  template <class State>
  static Channel& InFlight(Channel& channel, const State& state, std::string_view operation) {
    if (!channel.IsHeldBy(&state)) Fail<InvalidArgumentError>("this {} is no longer in flight", operation);
    return channel;
  }

  const std::uint64_t id = RandomBits();
  Transport transport;
  std::array<Channel, kMaxChannels> channels = {
      {{transport, 0}, {transport, 1}, {transport, 2}, {transport, 3}}};
  std::uint64_t dispatches = 0;
  std::uint64_t combines = 0;
};

TransportOptions BufferOptions(int ranks, std::int64_t max_message_bytes) {
  RequireRange("the buffer's size", max_message_bytes, 1, std::int64_t{1} << 40);
  return {.channel_bytes = max_message_bytes, .terms = fmt::format("a Buffer of {} ranks", ranks)};
}

}  // namespace

struct Buffer::Impl {
  void RequireSamePlace(const Group& other) const {
    if (other.rank != group.rank || other.size != group.size) {
      Fail<InvalidArgumentError>("the buffer is rank {} of {}, but the group is rank {} of {}", group.rank,
                                 group.size, other.rank, other.size);
    }
  }

  // Returns the transport, for a call about `peer`.
  Transport& For(int peer) const {
    RequireRange("the rank", peer, 0, group.size - 1);
    return connection->transport;
  }

  void Receive(const std::shared_ptr<DispatchState>& handle, const Received* received,
               const Peers& peers) const {
    DispatchState& state = connection->Own(handle);
    ReceiveDispatch(state, received,
                    Connection::InFlight(connection->ChannelForDispatch(state.number), state, "dispatch"),
                    peers);
  }

  Group group;
  TransportOptions options;
  std::unique_ptr<Connection> connection;
};

std::span<const std::int32_t> Dispatch::tokens_from() const { return state_ ? state_->tokens_from : kNone; }
std::span<const std::int32_t> Dispatch::expert_rows() const { return state_ ? state_->expert_rows : kNone; }

Buffer::Buffer(Group group, std::int64_t max_message_bytes) {
  TransportOptions options = BufferOptions(group.size, max_message_bytes);
  impl_ = std::make_unique<Impl>(Impl{std::move(group), std::move(options)});
  impl_->connection = std::make_unique<Connection>(impl_->group, impl_->options);
  impl_->options.survivor = true;
}

Buffer::Buffer(int rank, int ranks, std::int64_t max_message_bytes)
    : impl_(std::make_unique<Impl>(Impl{{rank, ranks}, BufferOptions(ranks, max_message_bytes)})) {
  impl_->connection = std::make_unique<Connection>(rank, ranks, impl_->options);
}

Buffer::~Buffer() = default;

int Buffer::rank() const { return impl_->group.rank; }
int Buffer::ranks() const { return impl_->group.size; }

Buffer::Path Buffer::PathTo(int peer) const {
  const Transport& transport = impl_->For(peer);
  return !transport.IsConnected(peer)   ? Path::kNone
         : transport.ReadsInPlace(peer) ? Path::kSharedMemory
                                        : Path::kUcx;
}

int Buffer::HostOf(int peer) const {
  const Transport& transport = impl_->For(peer);
  int first = 0;
  while (transport.host(first) != transport.host(peer)) ++first;
  return first;
}

void Buffer::UpdateMembers(std::optional<Group> group) {
  if (group) impl_->RequireSamePlace(*group);
  if (group) impl_->group = std::move(*group);
  impl_->connection = std::make_unique<Connection>(impl_->group, impl_->options);
}

void Buffer::Connect(int peer, const Group& group) {
  impl_->RequireSamePlace(group);
  if (impl_->For(peer).IsConnected(peer)) Fail<InvalidArgumentError>("rank {} is connected already", peer);
  impl_->For(peer).Connect(peer, group);
}

void Buffer::Disconnect(int peer) {
  if (peer == rank()) Fail<InvalidArgumentError>("rank {} cannot disconnect from itself", peer);
  impl_->For(peer).Disconnect(peer);
}

void Buffer::Rejoin(int peer) { impl_->For(peer).Rejoin(peer); }

Dispatch Buffer::StartDispatch(const DispatchShape& shape, const Tokens& tokens, const Peers& peers) {
  Connection& connection = *impl_->connection;
  const int expert_ranks = shape.expert_ranks == 0 ? ranks() : shape.expert_ranks;
  RequireRange("the number of ranks that hold experts", expert_ranks, rank() + 1, ranks());
  Dispatch dispatch;
  dispatch.state_ = std::make_shared<DispatchState>(
      DispatchState{shape, rank(), expert_ranks, connection.id, connection.dispatches});
  PrepareDispatch(tokens, *dispatch.state_);
  connection.Meet(/*is_combine=*/false, expert_ranks, peers);
  SendDispatch(tokens, dispatch.state_, connection.ChannelForDispatch(connection.dispatches), peers);
  ++connection.dispatches;
  return dispatch;
}

void Buffer::AwaitCounts(const Dispatch& dispatch, const Peers& peers) {
  impl_->Receive(dispatch.state_, nullptr, peers);
}

void Buffer::FinishDispatch(const Dispatch& dispatch, const Received& received, const Peers& peers) {
  impl_->Receive(dispatch.state_, &received, peers);
}

Buffer::Memory Buffer::NextResults(const Dispatch& dispatch, Element element, int hidden,
                                   const Peers& peers) {
  Connection& connection = *impl_->connection;
  Channel& channel = connection.ChannelForCombine(connection.combines);
  const Bytes bytes = ResultsInPlace(connection.Own(dispatch.state_), element, hidden, channel);
  connection.Meet(/*is_combine=*/true, dispatch.state_->ranks, peers);
  channel.Acquire("combine", peers);
  return {bytes, connection.transport.memory()};
}

Combine Buffer::StartCombine(const Dispatch& dispatch, const Results& results, const Peers& peers) {
  Connection& connection = *impl_->connection;
  const DispatchState& sent = connection.Own(dispatch.state_);
  if (!sent.finished) Fail<InvalidArgumentError>("a dispatch must be finished before it is combined");
  Combine combine;
  combine.state_ = std::make_shared<CombineState>(
      CombineState{.connection = connection.id, .number = connection.combines});
  PrepareCombine(sent, results, *combine.state_);
  connection.Meet(/*is_combine=*/true, sent.ranks, peers);
  SendCombine(sent, results, combine.state_, connection.ChannelForCombine(connection.combines), peers);
  ++connection.combines;
  return combine;
}

void Buffer::FinishCombine(const Combine& combine, const Peers& peers) {
  Connection& connection = *impl_->connection;
  const CombineState& state = connection.Own(combine.state_);
  ReceiveCombine(state, Connection::InFlight(connection.ChannelForCombine(state.number), state, "combine"),
                 peers);
}

}  // namespace moiety::ep
