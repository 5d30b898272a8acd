#include "server/http_site.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <iterator>
#include <optional>
#include <tuple>
#include <vector>

#include "server/limits.h"
#include "server/random_id.h"

namespace headrace {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;
using Clock = std::chrono::steady_clock;

constexpr size_t kReadBytes = 16 << 10;
constexpr std::chrono::seconds kLingerTime{5};

std::string bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  if (!boost::beast::iequals(authorization.substr(0, kScheme.size()), kScheme)) return {};
  return std::string(authorization.substr(kScheme.size()));
}

HttpRequest read_head(const http::request_header<>& header) {
  const std::string_view target = header.target();
  const std::string_view id = header["X-Request-Id"];
  return {.method = header.method() == http::verb::head ? "GET" : header.method_string(),
          .path = std::string(target.substr(0, target.find('?'))),
          .request_id = id.empty() ? random_id() : std::string(id),
          .has_own_id = !id.empty(),
          .keys = {bearer_token(header[http::field::authorization]), header["X-Api-Key"]},
          .group = header["X-data-parallel-rank"]};
}

std::string_view fields_for(int status) {
  if (status == 401) return "WWW-Authenticate: Bearer\r\n";
  return status == 429 || status == 503 ? "Retry-After: 1\r\n" : "";
}

}  // namespace

// Takes one request at a time. It goes on reading while it answers, which is how it sees a client leave.
class HttpConnection : public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(Tcp::socket socket, HttpSite& site, bool is_spare)
      : socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        heartbeat_timer_(socket_.get_executor()),
        site_(site),
        is_spare_(is_spare) {}

  void await_request() {
    state_ = State::kReceiving;
    parser_.emplace();
    head_ = {};
    idle_since_ = Clock::now();
    close_after(is_spare_ ? kLingerTime : site_.limits.read_time);
    body_share_ = std::make_shared<MemoryBudget::Share>(site_.budget);
    parser_->header_limit(site_.limits.header_bytes);
    parser_->body_limit(site_.limits.body_bytes);
    parse();
    read();
  }

  // Since when it has waited for the header of a request, if it does.
  Clock::time_point idle_since() const {
    return state_ == State::kReceiving && !is_open_ && !is_spare_ ? idle_since_ : Clock::time_point::max();
  }

  void own(std::shared_ptr<void> work) {
    if (state_ == State::kAnswering) work_ = std::move(work);
  }

  void respond(const HttpResponse& response) {
    if (state_ != State::kAnswering) return;
    if (unsent_share_.grow(response.body.size())) return send_whole(response);
    send_whole(site_.handler->refusal(head_.path, 503, kOverBudgetMessage));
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
    set_open(false);
    if (site_.connections.erase(shared_from_this()) > 0 && is_spare_) --site_.spares;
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
    while (received_.size() > 0) {
      const bool had_header = parser_->is_header_done();
      ErrorCode error;
      received_.consume(parser_->put(received_.data(), error));
      if (error == http::error::need_more && received_.size() <= site_.limits.header_bytes) return;
      if (!had_header) head_ = read_head(parser_->get());
      if (error) return refuse_malformed(error);
      if (!had_header && parser_->is_header_done() && !pass_header()) return;
      if (!body_share_->grow(parser_->get().body().size() - body_share_->bytes()))
        return refuse(503, kOverBudgetMessage);
      if (parser_->is_done()) return dispatch();
    }
  }

  // Returns whether the body is wanted.
  bool pass_header() {
    set_open(true);
    if (const std::optional<HttpResponse> refusal = site_.handler->screen(head_)) {
      refuse(*refusal);
    } else if (is_spare_ && !parser_->is_done()) {
      refuse(503, fmt::format("the server has {} connections, which is its limit", site_.limits.connections));
    } else if (!parser_->is_done()) {
      close_after(site_.limits.read_time);
      if (boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
        queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
        write();
      }
    }
    return state_ == State::kReceiving;
  }

  void set_open(bool open) {
    if (std::exchange(is_open_, open) != open) site_.open_requests += open ? 1 : -1;
  }

  void dispatch() {
    http::request<http::string_body> message = parser_->release();
    state_ = State::kAnswering;
    timer_.cancel();
    keep_alive_ = message.keep_alive() && !is_spare_;
    chunked_ = message.version() >= 11;
    head_only_ = message.method() == http::verb::head;
    HttpRequest request = head_;
    request.body = std::move(message.body());
    request.body_share = std::move(body_share_);
    site_.handler->handle(std::move(request), Exchange(weak_from_this()));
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
  void refuse(int status, const std::string& message) { refuse(site_.handler->refusal(head_.path, status, message)); }

  void refuse(const HttpResponse& response) {
    keep_alive_ = false;
    head_only_ = parser_->get().method() == http::verb::head;
    parser_.reset();
    body_share_.reset();
    set_open(false);
    send_whole(response);
  }

  void send_whole(const HttpResponse& response) {
    queue_head(response.status, response.content_type, fmt::format("Content-Length: {}\r\n", response.body.size()));
    if (!head_only_) queued_ += response.body;
    end_response();
  }

  void queue_head(int status, std::string_view content_type, std::string_view fields) {
    keep_alive_ = keep_alive_ && !site_.draining;
    const std::string_view reason = http::obsolete_reason(static_cast<http::status>(status));
    fmt::format_to(std::back_inserter(queued_), "HTTP/1.1 {} {}\r\nContent-Type: {}\r\n{}{}", status, reason,
                   content_type, fields, fields_for(status));
    if (head_.request_id.size() <= kMaxRequestIdBytes) {
      // OpenAI's clients read the first, and Anthropic's the second.
      fmt::format_to(std::back_inserter(queued_), "X-Request-Id: {0}\r\nRequest-Id: {0}\r\n", head_.request_id);
    }
    queued_ += keep_alive_ ? "Connection: keep-alive\r\n\r\n" : "Connection: close\r\n\r\n";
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
    if (state_ == State::kReceiving) close_after(site_.limits.read_time);  // That was a 100 Continue.
    if (state_ != State::kSending) return;
    set_open(false);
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
  HttpSite& site_;
  bool is_spare_;
  Clock::time_point idle_since_;
  bool is_open_ = false;  // Counted among the open requests.
  State state_ = State::kReceiving;
  std::shared_ptr<void> work_;

  bool reading_ = false;
  std::array<char, kReadBytes> landing_{};  // Apart from `received_`, which changes while a read is pending.
  boost::beast::flat_buffer received_;
  std::optional<http::request_parser<http::string_body>> parser_;
  std::shared_ptr<MemoryBudget::Share> body_share_;

  HttpRequest head_;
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

void HttpSite::admit(Tcp::socket socket) {
  if (connections.size() - spares >= limits.connections) {
    const auto idlest = *std::ranges::min_element(connections, {}, [](const auto& each) { return each->idle_since(); });
    if (idlest->idle_since() < Clock::now() - limits.idle_grace) idlest->close();
  }
  const bool is_spare = connections.size() - spares >= limits.connections;
  const auto connection = std::make_shared<HttpConnection>(std::move(socket), *this, is_spare);
  connections.insert(connection);
  spares += is_spare ? 1 : 0;
  connection->await_request();
}

void HttpSite::close_once_sent() const {
  for (const auto& connection : std::vector(connections.begin(), connections.end())) connection->close_once_sent();
}

void HttpSite::close() const {
  for (const auto& connection : std::vector(connections.begin(), connections.end())) connection->close();
}

}  // namespace headrace
