// The transport over UCX's active messages, built as a plug-in.
#include <fmt/format.h>
#include <netinet/in.h>
#include <poll.h>
#include <ucp/api/ucp.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "transfer/transport.h"

namespace headrace::transfer {
namespace {

constexpr unsigned kMessageId = 0;

struct Header {
  Message::Kind kind;
  uint64_t call;
};

// All that UCX reads until a message has left.
struct Sending {
  Header header;
  Bytes body;
};

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};

template <typename T, auto kDestroy>
using Owned = std::unique_ptr<T, Destroyer<kDestroy>>;

void check(ucs_status_t status, std::string_view what = "UCX does not start") {
  if (status != UCS_OK) throw SetupError(fmt::format("{}: {}", what, ucs_status_string(status)));
}

sockaddr_in socket_address(const Address& address) {
  return {.sin_family = AF_INET, .sin_port = htons(address.port), .sin_addr = {htonl(address.ip)}};
}

ucs_sock_addr_t view_of(const sockaddr_in& address) {
  return {reinterpret_cast<const sockaddr*>(&address), sizeof(address)};
}

// UCX listens on every TCP device that it is allowed.
Owned<ucp_context, ucp_cleanup> make_context(const std::string& interface) {
  ucp_config_t* read = nullptr;
  check(ucp_config_read(nullptr, nullptr, &read));
  const Owned<ucp_config_t, ucp_config_release> config(read);
  if (std::getenv("UCX_NET_DEVICES") == nullptr) check(ucp_config_modify(read, "NET_DEVICES", interface.c_str()));
  const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  check(ucp_init(&params, read, &context));
  return Owned<ucp_context, ucp_cleanup>(context);
}

Owned<ucp_worker, ucp_worker_destroy> make_worker(ucp_context_h context) {
  const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  check(ucp_worker_create(context, &params, &worker));
  return Owned<ucp_worker, ucp_worker_destroy>(worker);
}

// UCX calls back only within poll() and close(), and the callbacks do no more than note what has happened.
class UcxTransport final : public Transport {
 public:
  explicit UcxTransport(const std::string& interface)
      : context_(make_context(interface)), worker_(make_worker(context_.get())) {
    const ucp_am_handler_param_t handler{
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = kMessageId,
        .cb = on_message,
        .arg = this};
    check(ucp_worker_set_am_recv_handler(worker_.get(), &handler));
    check(ucp_worker_get_efd(worker_.get(), &activity_.fd));
  }

  UcxTransport(const UcxTransport&) = delete;
  UcxTransport& operator=(const UcxTransport&) = delete;

  ~UcxTransport() override {
    listener_.reset();
    while (!endpoints_.empty()) close(endpoints_.begin()->first);
    while (ucp_worker_progress(worker_.get()) > 0) {
    }
  }

  uint16_t listen(const Address& address) override {
    const sockaddr_in socket = socket_address(address);
    const ucp_listener_params_t params{
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = view_of(socket),
        .conn_handler = {on_connection, this}};
    ucp_listener_h listener = nullptr;
    check(ucp_listener_create(worker_.get(), &params, &listener),
          fmt::format("Cannot offer caches at {} (kv_port in --kv-transfer-config)", address.text()));
    listener_.reset(listener);
    ucp_listener_attr_t bound{.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    check(ucp_listener_query(listener, &bound));
    return ntohs(reinterpret_cast<const sockaddr_in&>(bound.sockaddr).sin_port);
  }

  Connection connect(const Address& address) override {
    const sockaddr_in socket = socket_address(address);
    return open({.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                 .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                 .sockaddr = view_of(socket)});
  }

  // An eager message needs nothing of its receiver, so a lost one leaves no exchange half done.
  void send(Connection connection, Message message) override {
    const auto found = endpoints_.find(connection);
    if (found == endpoints_.end()) return;
    auto sending = std::make_unique<Sending>(Sending{{message.kind, message.call}, std::move(message.body)});
    const ucp_request_param_t params{
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
        .flags = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER,
        .cb = {.send = on_sent},
        .user_data = sending.get()};
    void* request = ucp_am_send_nbx(found->second, kMessageId, &sending->header, sizeof(Header), sending->body.data(),
                                    sending->body.size(), &params);
    if (UCS_PTR_IS_ERR(request)) return lose(connection, UCS_PTR_STATUS(request));
    if (request != nullptr) std::ignore = sending.release();
  }

  void close(Connection connection) override {
    const auto entry = endpoints_.extract(connection);
    if (!entry) return;
    connections_.erase(entry.mapped());
    const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    if (void* request = ucp_ep_close_nbx(entry.mapped(), &params); UCS_PTR_IS_PTR(request)) ucp_request_free(request);
  }

  std::vector<Event> poll(std::chrono::milliseconds longest) override {
    if (ucp_worker_progress(worker_.get()) == 0 && events_.empty() && ucp_worker_arm(worker_.get()) == UCS_OK) {
      ::poll(&activity_, 1, static_cast<int>(longest.count()));
    }
    std::vector<Event> events = std::exchange(events_, {});
    for (const Event& event : events) {
      if (std::holds_alternative<Loss>(event.what)) close(event.connection);
    }
    return events;
  }

  void wake() override { ucp_worker_signal(worker_.get()); }

 private:
  Connection open(ucp_ep_params_t params) {
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {on_error, this};
    const Connection connection{opened_++};
    ucp_ep_h endpoint = nullptr;
    if (const ucs_status_t status = ucp_ep_create(worker_.get(), &params, &endpoint); status != UCS_OK) {
      lose(connection, status);
    } else {
      endpoints_.emplace(connection, endpoint);
      connections_.emplace(endpoint, connection);
    }
    return connection;
  }

  void lose(Connection connection, ucs_status_t status) {
    events_.push_back({connection, Loss{ucs_status_string(status)}});
  }

  static void on_connection(ucp_conn_request_h request, void* self) {
    static_cast<UcxTransport*>(self)->open({.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
  }

  static void on_error(void* self, ucp_ep_h endpoint, ucs_status_t status) {
    auto& transport = *static_cast<UcxTransport*>(self);
    const auto found = transport.connections_.find(endpoint);
    if (found != transport.connections_.end()) transport.lose(found->second, status);
  }

  static void on_sent(void* request, ucs_status_t /*status*/, void* sending) {
    delete static_cast<Sending*>(sending);
    ucp_request_free(request);
  }

  static ucs_status_t on_message(void* self, const void* header, size_t header_bytes, void* data, size_t bytes,
                                 const ucp_am_recv_param_t* params) {
    auto& transport = *static_cast<UcxTransport*>(self);
    const uint64_t form = params->recv_attr & (UCP_AM_RECV_ATTR_FIELD_REPLY_EP | UCP_AM_RECV_ATTR_FLAG_RNDV);
    if (form != UCP_AM_RECV_ATTR_FIELD_REPLY_EP || header_bytes != sizeof(Header)) return UCS_OK;
    const auto found = transport.connections_.find(params->reply_ep);
    if (found == transport.connections_.end()) return UCS_OK;
    Header head{};
    std::memcpy(&head, header, sizeof(head));
    const std::span body(static_cast<const std::byte*>(data), bytes);
    transport.events_.push_back({found->second, Message{head.kind, head.call, {body.begin(), body.end()}}});
    return UCS_OK;
  }

  uint64_t opened_ = 0;
  std::map<Connection, ucp_ep_h> endpoints_;
  std::map<ucp_ep_h, Connection> connections_;
  std::vector<Event> events_;
  pollfd activity_{.fd = -1, .events = POLLIN};
  Owned<ucp_context, ucp_cleanup> context_;
  Owned<ucp_worker, ucp_worker_destroy> worker_;
  Owned<ucp_listener, ucp_listener_destroy> listener_;
};

}  // namespace
}  // namespace headrace::transfer

extern "C" __attribute__((visibility("default"))) void headrace_open_transport(
    const std::string& interface, std::unique_ptr<headrace::transfer::Transport>& transport) {
  transport = std::make_unique<headrace::transfer::UcxTransport>(interface);
}
