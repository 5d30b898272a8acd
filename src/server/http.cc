#include "server/http.h"

#include <fmt/format.h>
#include <fmt/ostream.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <limits>
#include <thread>

#include "core/error.h"
#include "server/http_site.h"

namespace headrace {
namespace {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;

constexpr std::chrono::milliseconds kStopTime{500};
constexpr std::chrono::milliseconds kAcceptRetryTime{50};
constexpr rlim_t kReservedFiles = 192;  // For spare connections, worker processes and the device.

// Raises the limit on open files, and lowers that on connections if it is still beyond it.
HttpLimits fit_to_open_files(HttpLimits limits) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  limits.connections =
      std::min<size_t>(limits.connections, files.rlim_max - std::min(kReservedFiles, files.rlim_max / 2));
  return limits;
}

// A machine that vanishes closes nothing. The kernel probes a quiet one, and gives up on one that does not answer.
void tune(Tcp::socket& socket, std::chrono::milliseconds patience) {
  constexpr int kProbeSeconds = 15;
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.native_handle(), level, option, &value, sizeof(value));
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, kProbeSeconds);
  set(IPPROTO_TCP, TCP_KEEPINTVL, kProbeSeconds);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(patience.count()));
}

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const std::string& host, uint16_t port, const HttpLimits& limits)
      : budget_(limits.total_bytes), site_{.limits = fit_to_open_files(limits), .budget = budget_} {
    // A name means its IPv4 address, so that a server on `localhost` answers at 127.0.0.1.
    const Tcp protocol = host.contains(':') ? Tcp::v6() : Tcp::v4();
    acceptor_.open(protocol);
    acceptor_.set_option(Tcp::acceptor::reuse_address(true));
    acceptor_.bind(
        *Tcp::resolver(context_).resolve(protocol, host, std::to_string(port), Tcp::resolver::numeric_service).begin());
    acceptor_.listen(std::numeric_limits<int>::max());  // The kernel lowers it to its own ceiling.
    endpoint_ = acceptor_.local_endpoint();
  }

  const Tcp::endpoint& endpoint() const { return endpoint_; }
  HttpSite& site() { return site_; }

  void start(HttpHandler& handler) {
    site_.handler = &handler;
    accept();
    thread_ = std::thread([this] {
      context_.run();
      context_.restart();
      context_.run_for(kStopTime);
      site_.close();
    });
  }

  void stop() {
    if (!thread_.joinable()) return;
    post([this] {
      acceptor_.close();
      site_.handler->on_stop();
      site_.close_once_sent();
      context_.stop();
    });
    thread_.join();
  }

  void post(std::function<void()> task) { asio::post(context_, std::move(task)); }

 private:
  void accept() {
    if (!acceptor_.is_open()) return;
    if (!site_.has_room()) return accept_later();
    acceptor_.async_accept([this](ErrorCode error, Tcp::socket socket) {
      if (!acceptor_.is_open()) return;
      if (error) return accept_later();  // Most likely out of descriptors.
      tune(socket, site_.limits.write_time);
      site_.admit(std::move(socket));
      accept();
    });
  }

  // Clients wait in the backlog until a connection closes.
  void accept_later() {
    retry_.expires_after(kAcceptRetryTime);
    retry_.async_wait([this](ErrorCode) { accept(); });
  }

  MemoryBudget budget_;  // First, because tasks that never ran hold shares of it.
  asio::io_context context_{1};
  Tcp::acceptor acceptor_{context_};
  asio::steady_timer retry_{context_};
  Tcp::endpoint endpoint_;
  HttpSite site_;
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

MemoryBudget& HttpServer::budget() { return listener_->site().budget; }

void HttpServer::start(HttpHandler& handler) { listener_->start(handler); }

void HttpServer::drain() { listener_->site().draining = true; }

bool HttpServer::draining() const { return listener_->site().draining; }

int HttpServer::open_requests() const { return listener_->site().open_requests; }

void HttpServer::stop() { listener_->stop(); }

void HttpServer::post(std::function<void()> task) { listener_->post(std::move(task)); }

}  // namespace headrace
