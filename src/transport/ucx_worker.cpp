#include "transport/ucx_worker.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/futex.h"

namespace moiety {
namespace {

constexpr unsigned kMessageId = 1;
constexpr int kGreetingTag = -1;

ucs_status_t OnMessage(void* handler, const void*, std::size_t, void* data, std::size_t size,
                       const ucp_am_recv_param_t* details) {
  const bool is_greeting = size == 0;
  if (!is_greeting && (details->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
    (*static_cast<UcxWorker::Handler*>(handler))({static_cast<const std::byte*>(data), size});
  }
  return UCS_OK;
}

// UCX reports only some losses, and late. Deadlines notice them all, so the report serves only Reconnect.
void OnPeerError(void* has_failed, ucp_ep_h, ucs_status_t) { *static_cast<bool*>(has_failed) = true; }

}  // namespace

UcxWorker::UcxWorker(const std::string& devices, Handler on_message) : on_message_(std::move(on_message)) {
  CreateContext(devices);
  const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  Check(ucx_.worker_create(context_.get(), &params, &worker), "create a worker");
  worker_.reset(worker, ucx_.worker_destroy);

  const ucp_am_handler_param_t handler{
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                    UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .id = kMessageId,
      .flags = UCP_AM_FLAG_WHOLE_MSG,
      .cb = OnMessage,
      .arg = &on_message_};
  Check(ucx_.worker_set_am_recv_handler(worker, &handler), "set a message handler");
  Check(ucx_.worker_get_efd(worker, &event_fd_), "give an event descriptor");
}

void UcxWorker::CreateContext(const std::string& devices) {
  ucp_config_t* config = nullptr;
  Check(ucx_.config_read(nullptr, nullptr, &config), "read its settings");
  const std::shared_ptr<ucp_config_t> owner(config, ucx_.config_release);
  const auto set = [&](const char* name, const char* value) {
    Check(ucx_.config_modify(config, name, value), "take a setting");
  };
  set("RNDV_THRESH", "inf");
  set("ZCOPY_THRESH", "inf");
  // UCX's own shared-memory transport does not survive a peer's death.
  if (std::getenv("UCX_TLS") == nullptr) set("TLS", "^sm");
  if (std::getenv("UCX_NET_DEVICES") == nullptr && !devices.empty()) set("NET_DEVICES", devices.c_str());

  const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES,
                            .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  Check(ucx_.init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context), "start");
  context_.reset(context, ucx_.cleanup);
}

UcxWorker::~UcxWorker() {
  for (const auto& entry : peers_) CutOff(entry.first);
}

void UcxWorker::Check(ucs_status_t status, const char* action) const {
  if (status != UCS_OK) {
    Fail("UCX cannot {}: {}; UCX_NET_DEVICES and UCX_TLS choose what it uses", action,
         ucx_.status_string(status));
  }
}

std::string UcxWorker::Address() const {
  ucp_address_t* address = nullptr;
  std::size_t size = 0;
  Check(ucx_.worker_get_address(worker_.get(), &address, &size), "give its address");
  std::string bytes(reinterpret_cast<const char*>(address), size);
  ucx_.worker_release_address(worker_.get(), address);
  return bytes;
}

void UcxWorker::Connect(int peer, const std::string& address) {
  peers_[peer].address = address;
  Check(Open(peer), fmt::format("reach rank {}", peer).c_str());
}

void UcxWorker::Reconnect(int peer) {
  const Peer& target = peers_.at(peer);
  if (target.endpoint != nullptr && !target.has_failed) return;
  CutOff(peer);
  Open(peer);
}

ucs_status_t UcxWorker::Open(int peer) {
  Peer& target = peers_.at(peer);
  target.has_failed = false;
  const ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                             UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                             UCP_EP_PARAM_FIELD_ERR_HANDLER,
                               .address = reinterpret_cast<const ucp_address_t*>(target.address.data()),
                               .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                               .err_handler = {OnPeerError, &target.has_failed}};
  ucp_ep_h endpoint = nullptr;
  const ucs_status_t status = ucx_.ep_create(worker_.get(), &params, &endpoint);
  if (status == UCS_OK) target.endpoint = endpoint;
  Send(peer, kGreetingTag, {}, {});
  return status;
}

bool UcxWorker::Greeting() const {
  return std::ranges::any_of(peers_, [&](const auto& entry) { return Sending(entry.first, kGreetingTag); });
}

void UcxWorker::Send(int peer, int tag, std::vector<std::byte> prefix, std::span<const Bytes> pieces) {
  Peer& target = peers_.at(peer);
  if (target.endpoint == nullptr) return;
  Outgoing message{tag, std::move(prefix)};
  message.pieces.push_back({message.prefix.data(), message.prefix.size()});
  for (const Bytes piece : pieces)
    message.pieces.push_back({const_cast<std::byte*>(piece.data()), piece.size()});

  const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_DATATYPE,
                                   .flags = UCP_AM_SEND_FLAG_EAGER,
                                   .datatype = UCP_DATATYPE_IOV};
  message.request = ucx_.am_send_nbx(target.endpoint, kMessageId, nullptr, 0, message.pieces.data(),
                                     message.pieces.size(), &params);
  // Without a request, the message has been sent already, or never will be.
  if (UCS_PTR_IS_PTR(message.request)) target.outgoing.push_back(std::move(message));
}

void UcxWorker::Reap(Peer& peer) const {
  for (; !peer.outgoing.empty(); peer.outgoing.pop_front()) {
    if (ucx_.request_check_status(peer.outgoing.front().request) == UCS_INPROGRESS) return;
    ucx_.request_free(peer.outgoing.front().request);
  }
}

bool UcxWorker::Sending(int peer, int tag) const {
  return std::ranges::any_of(peers_.at(peer).outgoing, [&](const Outgoing& message) {
    return message.tag == tag && ucx_.request_check_status(message.request) == UCS_INPROGRESS;
  });
}

int UcxWorker::Backlog(int peer) const { return Count(peers_.at(peer).outgoing); }

// A forced close completes the pending sends, even to a peer that is frozen or behind a cut link.
void UcxWorker::CutOff(int peer) {
  Peer& target = peers_.at(peer);
  if (target.endpoint == nullptr) return;
  const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
  void* request = ucx_.ep_close_nbx(std::exchange(target.endpoint, nullptr), &params);
  if (UCS_PTR_IS_PTR(request)) target.outgoing.push_back({.request = request});
  const Deadline deadline = Clock::now() + std::chrono::seconds(1);
  while (!target.outgoing.empty() && Clock::now() < deadline) Progress();
}

bool UcxWorker::Progress() {
  const bool busy = ucx_.worker_progress(worker_.get()) != 0;
  for (auto& entry : peers_) Reap(entry.second);
  return busy;
}

bool UcxWorker::Arm() { return ucx_.worker_arm(worker_.get()) != UCS_ERR_BUSY; }

}  // namespace moiety
