#include "server/http.h"

#include <fmt/format.h>
#include <fmt/ostream.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <iterator>
#include <limits>
#include <optional>
#include <thread>
#include <tuple>
#include <unordered_set>
#include <vector>

#include "core/error.h"

namespace headrace {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;

constexpr size_t kReadBytes = 16 << 10;
constexpr std::chrono::seconds kLingerTime{5};
constexpr std::chrono::milliseconds kStopTime{500};
constexpr std::chrono::milliseconds kAcceptRetryTime{50};

// What the connections of one server have in common.
struct Site {
  HttpLimits limits;
  MemoryBudget& budget;
  HttpHandler* handler = nullptr;
  std::unordered_set<std::shared_ptr<HttpConnection>> connections;
};

void raise_open_file_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

// Takes one request at a time. It goes on reading while it answers, which is how it sees a client leave.
class HttpConnection : public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(Tcp::socket socket, Site& site)
      : socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        heartbeat_timer_(socket_.get_executor()),
        site_(site) {}

  void await_request() {
    state_ = State::kReceiving;
    parser_.emplace();
    path_.clear();
    body_share_ = std::make_shared<MemoryBudget::Share>(site_.budget);
    parser_->header_limit(site_.limits.header_bytes);
    parser_->body_limit(site_.limits.body_bytes);
    parse();
    read();
  }

  void own(std::shared_ptr<void> work) {
    if (state_ == State::kAnswering) work_ = std::move(work);
  }

  void respond(const HttpResponse& response) {
    if (state_ != State::kAnswering) return;
    if (unsent_share_.grow(response.body.size())) return send_whole(response);
    send_whole(site_.handler->refusal(path_, 503, kOverBudgetMessage));
  }

  void begin_stream(std::string_view heartbeat) {
    if (state_ != State::kAnswering) return;
    keep_alive_ = keep_alive_ && chunked_;
    queue_head(200, "text/event-stream; charset=utf-8",
               chunked_ ? "Cache-Control: no-cache\r\nTransfer-Encoding: chunked\r\n" : "Cache-Control: no-cache\r\n");
    write();
    heartbeat_ = heartbeat;
    beat_later();
  }

  void stream(std::string_view events) {
    if (state_ != State::kAnswering || events.empty()) return;
    if (queued_.size() > site_.limits.unsent_bytes || !unsent_share_.grow(events.size())) return close();
    if (chunked_) {
      fmt::format_to(std::back_inserter(queued_), "{:x}\r\n{}\r\n", events.size(), events);
    } else {
      queued_ += events;
    }
    write();
  }

  void end_stream() {
    if (state_ != State::kAnswering) return;
    if (chunked_) queued_ += "0\r\n\r\n";
    end_response();
  }

  void close_once_sent() {
    keep_alive_ = false;
    if (state_ != State::kSending) close();
  }

  void close() {
    state_ = State::kClosed;
    ErrorCode ignored;
    std::ignore = socket_.close(ignored);
    timer_.cancel();
    heartbeat_timer_.cancel();
    work_.reset();
    site_.connections.erase(shared_from_this());
  }

 private:
  enum class State : uint8_t {
    kReceiving,
    kAnswering,  // The handler has the request.
    kSending,    // The response has ended, and some of it is still here.
    kLingering,  // Input is thrown away: closing on unread bytes would reset the response before the client reads it.
    kClosed,
  };

  void read() {
    const bool enough_ahead = state_ != State::kReceiving && received_.size() > site_.limits.header_bytes;
    if (reading_ || enough_ahead || state_ == State::kClosed) return;
    reading_ = true;
    socket_.async_read_some(asio::buffer(landing_), [self = shared_from_this()](ErrorCode error, size_t size) {
      self->reading_ = false;
      if (error || self->state_ == State::kClosed) return self->close();
      self->on_read(size);
    });
  }

  void on_read(size_t size) {
    if (state_ != State::kLingering)
      received_.commit(asio::buffer_copy(received_.prepare(size), asio::buffer(landing_)));
    if (state_ == State::kReceiving) parse();
    read();
  }

  void parse() {
    close_after(site_.limits.read_time);
    while (received_.size() > 0) {
      const bool had_header = parser_->is_header_done();
      ErrorCode error;
      received_.consume(parser_->put(received_.data(), error));
      if (const std::string_view target = parser_->get().target(); !had_header)
        path_ = target.substr(0, target.find('?'));
      if (error == http::error::need_more && received_.size() <= site_.limits.header_bytes) return;
      if (error) return refuse_malformed(error);
      if (!body_share_->grow(parser_->get().body().size() - body_share_->bytes()))
        return refuse(503, kOverBudgetMessage);
      if (parser_->is_done()) return dispatch();
      if (!had_header && parser_->is_header_done() &&
          boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
        queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
        write();
      }
    }
  }

  void dispatch() {
    http::request<http::string_body> message = parser_->release();
    state_ = State::kAnswering;
    timer_.cancel();
    keep_alive_ = message.keep_alive();
    chunked_ = message.version() >= 11;
    head_only_ = message.method() == http::verb::head;
    site_.handler->handle({.method = head_only_ ? "GET" : message.method_string(),
                           .path = path_,
                           .request_id = message["X-Request-Id"],
                           .body = std::move(message.body()),
                           .body_share = std::move(body_share_)},
                          Exchange(weak_from_this()));
  }

  void refuse_malformed(ErrorCode error) {
    const auto too_large = [&](int status, std::string_view part, size_t limit) {
      refuse(status, fmt::format("the request's {} is over {} bytes", part, limit));
    };
    if (error == http::error::body_limit) return too_large(413, "body", site_.limits.body_bytes);
    if (error == http::error::header_limit) return too_large(431, "header", site_.limits.header_bytes);
    refuse(400, fmt::format("the request is not valid HTTP: {}", error.message()));
  }

  // Gives up on a request that has not fully arrived.
  void refuse(int status, const std::string& message) {
    keep_alive_ = head_only_ = false;
    parser_.reset();
    body_share_.reset();
    send_whole(site_.handler->refusal(path_, status, message));
  }

  void send_whole(const HttpResponse& response) {
    queue_head(response.status, response.content_type, fmt::format("Content-Length: {}\r\n", response.body.size()));
    if (!head_only_) queued_ += response.body;
    end_response();
  }

  void queue_head(int status, std::string_view content_type, std::string_view fields) {
    const std::string_view reason = http::obsolete_reason(static_cast<http::status>(status));
    fmt::format_to(std::back_inserter(queued_), "HTTP/1.1 {} {}\r\nContent-Type: {}\r\n{}Connection: {}\r\n\r\n",
                   status, reason, content_type, fields, keep_alive_ ? "keep-alive" : "close");
  }

  void end_response() {
    state_ = State::kSending;
    heartbeat_.clear();
    heartbeat_timer_.cancel();
    work_.reset();
    // The write may be empty. Its completion still starts the next request, outside the handler's call.
    write();
  }

  void write() {
    if (writing_) return;
    if (sent_ == sending_.size()) {
      sending_ = std::exchange(queued_, {});
      sent_ = 0;
      unsent_share_.release(unsent_share_.bytes() - std::min(unsent_share_.bytes(), sending_.size()));
    }
    writing_ = true;
    close_after(site_.limits.write_time);
    socket_.async_write_some(asio::buffer(sending_) + sent_, [self = shared_from_this()](ErrorCode error, size_t size) {
      self->writing_ = false;
      if (error || self->state_ == State::kClosed) return self->close();
      self->on_write(size);
    });
  }

  void on_write(size_t size) {
    sent_ += size;
    if (sent_ < sending_.size() || !queued_.empty()) return write();
    std::string().swap(sending_);
    unsent_share_.release(unsent_share_.bytes());
    sent_ = 0;
    if (state_ == State::kAnswering) timer_.cancel();
    if (state_ != State::kSending) return;
    if (keep_alive_) return await_request();
    linger();
  }

  void linger() {
    state_ = State::kLingering;
    ErrorCode ignored;
    std::ignore = socket_.shutdown(Tcp::socket::shutdown_send, ignored);
    received_.clear();
    close_after(kLingerTime);
    read();
  }

  void beat_later() {
    if (heartbeat_.empty() || state_ != State::kAnswering) return;
    heartbeat_timer_.expires_after(site_.limits.heartbeat_time);
    heartbeat_timer_.async_wait([self = shared_from_this()](ErrorCode cancelled) {
      if (cancelled) return;
      self->stream(self->heartbeat_);
      self->beat_later();
    });
  }

  void close_after(std::chrono::milliseconds time) {
    timer_.expires_after(time);
    timer_.async_wait([self = shared_from_this()](ErrorCode cancelled) {
      if (!cancelled) self->close();
    });
  }

  Tcp::socket socket_;
  asio::steady_timer timer_;
  asio::steady_timer heartbeat_timer_;
  Site& site_;
  State state_ = State::kReceiving;
  std::shared_ptr<void> work_;

  bool reading_ = false;
  std::array<char, kReadBytes> landing_{};  // Apart from `received_`, which changes while a read is pending.
  boost::beast::flat_buffer received_;
  std::optional<http::request_parser<http::string_body>> parser_;
  std::shared_ptr<MemoryBudget::Share> body_share_;

  std::string path_;
  std::string heartbeat_;
  bool keep_alive_ = false;
  bool chunked_ = false;  // An HTTP/1.0 client's stream ends with the connection.
  bool head_only_ = false;

  bool writing_ = false;
  std::string sending_;
  size_t sent_ = 0;
  std::string queued_;
  MemoryBudget::Share unsent_share_{site_.budget};
};

void Exchange::own(std::shared_ptr<void> work) const {
  if (const auto connection = connection_.lock()) connection->own(std::move(work));
}

void Exchange::respond(const HttpResponse& response) const {
  if (const auto connection = connection_.lock()) connection->respond(response);
}

void Exchange::begin_stream(std::string_view heartbeat) const {
  if (const auto connection = connection_.lock()) connection->begin_stream(heartbeat);
}

void Exchange::stream(std::string_view events) const {
  if (const auto connection = connection_.lock()) connection->stream(events);
}

void Exchange::end_stream() const {
  if (const auto connection = connection_.lock()) connection->end_stream();
}

class HttpServer::Listener {
 public:
  Listener(const std::string& host, uint16_t port, const HttpLimits& limits)
      : budget_(limits.total_bytes), site_{.limits = limits, .budget = budget_} {
    raise_open_file_limit();
    // A name means its IPv4 address, so that a server on `localhost` answers at 127.0.0.1.
    const Tcp protocol = host.find(':') == std::string::npos ? Tcp::v4() : Tcp::v6();
    acceptor_.open(protocol);
    acceptor_.set_option(Tcp::acceptor::reuse_address(true));
    acceptor_.bind(
        *Tcp::resolver(context_).resolve(protocol, host, std::to_string(port), Tcp::resolver::numeric_service).begin());
    acceptor_.listen(std::numeric_limits<int>::max());  // The kernel lowers it to its own ceiling.
    endpoint_ = acceptor_.local_endpoint();
  }

  const Tcp::endpoint& endpoint() const { return endpoint_; }
  MemoryBudget& budget() { return budget_; }

  void start(HttpHandler& handler) {
    site_.handler = &handler;
    accept();
    thread_ = std::thread([this] {
      context_.run();
      context_.restart();
      context_.run_for(kStopTime);
      for_each_connection(&HttpConnection::close);
    });
  }

  void stop() {
    if (!thread_.joinable()) return;
    post([this] {
      acceptor_.close();
      site_.handler->on_stop();
      for_each_connection(&HttpConnection::close_once_sent);
      context_.stop();
    });
    thread_.join();
  }

  void post(std::function<void()> task) { asio::post(context_, std::move(task)); }

 private:
  void accept() {
    if (!acceptor_.is_open()) return;
    if (site_.connections.size() >= site_.limits.connections) return accept_later();
    acceptor_.async_accept([this](ErrorCode error, Tcp::socket socket) {
      if (!acceptor_.is_open()) return;
      if (error) return accept_later();  // Most likely out of descriptors.
      std::ignore = socket.set_option(Tcp::no_delay(true), error);
      const auto connection = std::make_shared<HttpConnection>(std::move(socket), site_);
      site_.connections.insert(connection);
      connection->await_request();
      accept();
    });
  }

  // Clients wait in the backlog until a connection closes.
  void accept_later() {
    retry_.expires_after(kAcceptRetryTime);
    retry_.async_wait([this](ErrorCode) { accept(); });
  }

  void for_each_connection(void (HttpConnection::*action)()) const {
    const std::vector connections(site_.connections.begin(), site_.connections.end());
    for (const std::shared_ptr<HttpConnection>& connection : connections) ((*connection).*action)();
  }

  MemoryBudget budget_;  // First, because tasks that never ran hold shares of it.
  asio::io_context context_{1};
  Tcp::acceptor acceptor_{context_};
  asio::steady_timer retry_{context_};
  Tcp::endpoint endpoint_;
  Site site_;
  std::thread thread_;
};

HttpServer::HttpServer(const std::string& host, uint16_t port, const HttpLimits& limits) {
  try {
    listener_ = std::make_unique<Listener>(host, port, limits);
  } catch (const boost::system::system_error& error) {
    throw SetupError(fmt::format("cannot listen on {}, port {}: {}; choose another --host or --port", host, port,
                                 error.code().message()));
  }
}

HttpServer::~HttpServer() { stop(); }

uint16_t HttpServer::port() const { return listener_->endpoint().port(); }

std::string HttpServer::address() const { return fmt::to_string(fmt::streamed(listener_->endpoint())); }

MemoryBudget& HttpServer::budget() { return listener_->budget(); }

void HttpServer::start(HttpHandler& handler) { listener_->start(handler); }

void HttpServer::stop() { listener_->stop(); }

void HttpServer::post(std::function<void()> task) { listener_->post(std::move(task)); }

}  // namespace headrace
