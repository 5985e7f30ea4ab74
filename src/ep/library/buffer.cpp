// ep::Buffer: checks handles and chooses channels. The messages are in dispatch.cpp and combine.cpp.

#include <array>
#include <utility>

#include "base/random.h"
#include "ep/library/combine.h"

namespace moiety::ep {
namespace {

const std::vector<std::int32_t> kNone;

// The transport of one set of members, and the operations in flight on it. A change of members starts a new
// connection, so nothing that an old member sends or writes can reach it.
struct Connection {
  Connection(const Group& group, const TransportOptions& options) : transport(group, options) {}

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

}  // namespace

struct Buffer::Impl {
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
  RequireRange("the buffer's size", max_message_bytes, 1, std::int64_t{1} << 40);
  impl_ = std::make_unique<Impl>(
      Impl{std::move(group), {.channel_bytes = max_message_bytes, .terms = "a Buffer"}});
  impl_->connection = std::make_unique<Connection>(impl_->group, impl_->options);
  impl_->options.survivor = true;
}

Buffer::~Buffer() = default;

int Buffer::rank() const { return impl_->group.rank; }
int Buffer::ranks() const { return impl_->group.size; }

Buffer::Path Buffer::PathTo(int peer) const {
  RequireRange("the rank", peer, 0, ranks() - 1);
  const Transport& transport = impl_->connection->transport;
  return !transport.IsConnected(peer)   ? Path::kNone
         : transport.ReadsInPlace(peer) ? Path::kSharedMemory
                                        : Path::kUcx;
}

void Buffer::UpdateMembers(std::optional<Group> group) {
  if (group && (group->rank != rank() || group->size != ranks())) {
    Fail<InvalidArgumentError>("the buffer is rank {} of {}, but the group is rank {} of {}", rank(), ranks(),
                               group->rank, group->size);
  }
  if (group) impl_->group = std::move(*group);
  impl_->connection = std::make_unique<Connection>(impl_->group, impl_->options);
}

Dispatch Buffer::StartDispatch(const DispatchShape& shape, const Tokens& tokens, const Peers& peers) {
  Connection& connection = *impl_->connection;
  Dispatch dispatch;
  dispatch.state_ = std::make_shared<DispatchState>(
      DispatchState{shape, rank(), ranks(), connection.id, connection.dispatches});
  PrepareDispatch(tokens, *dispatch.state_);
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
