#include "cli/local_client.h"

#include <fmt/format.h>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>

#include "core/error.h"
#include "core/json.h"

namespace headrace {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Clock = std::chrono::steady_clock;

constexpr size_t kReadBytes = size_t{64} << 10;
constexpr std::chrono::milliseconds kInterruptDelay{50};

[[noreturn]] void report_failure(const SortedJson& answer) {
  throw RequestError("", fmt::format("the request failed: {}", answer.at("error").at("message").get<std::string>()));
}

std::string delta_text(const SortedJson& choice, const char* name) {
  const auto delta = choice.find("delta");
  return delta != choice.end() && delta->contains(name) && delta->at(name).is_string()
             ? delta->at(name).get<std::string>()
             : "";
}

class Client {
 public:
  Client(const LocalRoute& route, const std::function<bool(const StreamEvent&)>& on_event)
      : route_(route), server_(asio::ip::address_v4::loopback(), route.port), on_event_(&on_event) {}

  void run(const std::vector<std::string>& bodies, const std::atomic<bool>* interrupted) {
    for (size_t stream = 0; stream < bodies.size(); ++stream) {
      asio::co_spawn(context_, follow(stream, bodies[stream]), [](const std::exception_ptr& failure) {
        if (failure) std::rethrow_exception(failure);
      });
    }
    start_ = Clock::now();
    while (!context_.stopped() && (interrupted == nullptr || !*interrupted)) context_.run_for(kInterruptDelay);
  }

 private:
  asio::awaitable<void> follow(size_t stream, std::string_view body) {
    asio::ip::tcp::socket socket(context_);
    co_await socket.async_connect(server_, asio::use_awaitable);
    socket.set_option(asio::ip::tcp::no_delay(true));
    const std::string request = fmt::format(
        "POST {} HTTP/1.1\r\nHost: 127.0.0.1:{}\r\nContent-Type: application/json\r\n"
        "Authorization: Bearer {}\r\nContent-Length: {}\r\n\r\n{}",
        route_.path, server_.port(), route_.api_key, body.size(), body);
    co_await asio::async_write(socket, asio::buffer(request), asio::use_awaitable);

    boost::beast::flat_buffer buffer;
    http::response_parser<http::string_body> parser;
    parser.body_limit(std::numeric_limits<uint64_t>::max());
    parser.eager(true);
    while (!parser.is_done()) {
      // Not http::async_read_some, which an eager parser keeps reading to the end of the body.
      buffer.commit(co_await socket.async_read_some(buffer.prepare(kReadBytes), asio::use_awaitable));
      boost::system::error_code error;
      buffer.consume(parser.put(buffer.data(), error));
      if (error && error != http::error::need_more) throw boost::system::system_error(error);
      if (parser.get().result() == http::status::ok) take_events(stream, parser.get().body());
    }
    if (parser.get().result() != http::status::ok) report_failure(SortedJson::parse(parser.get().body()));
  }

  // Reports the whole server-sent events in `received`, and removes them.
  void take_events(size_t stream, std::string& received) {
    constexpr std::string_view kData = "data: ";
    const Clock::duration elapsed = Clock::now() - start_;
    std::string_view rest = received;
    for (size_t end = rest.find("\n\n"); end != std::string_view::npos; end = rest.find("\n\n")) {
      const std::string_view event = rest.substr(0, end);
      rest.remove_prefix(end + 2);
      if (!event.starts_with("data: {") || context_.stopped()) continue;

      const SortedJson chunk = SortedJson::parse(event.substr(kData.size()));
      if (chunk.contains("error")) report_failure(chunk);
      if (chunk.at("choices").empty()) continue;
      const SortedJson& choice = chunk["choices"][0];
      const bool goes_on = (*on_event_)({.stream = stream,
                                         .elapsed = elapsed,
                                         .tokens = chunk.at("usage").at("completion_tokens").get<int>(),
                                         .is_last = !choice.at("finish_reason").is_null(),
                                         .is_cut = choice["finish_reason"] == "length",
                                         .reasoning = delta_text(choice, "reasoning"),
                                         .content = delta_text(choice, "content")});
      if (!goes_on) context_.stop();
    }
    received.erase(0, received.size() - rest.size());
  }

  asio::io_context context_{1};
  LocalRoute route_;
  asio::ip::tcp::endpoint server_;
  const std::function<bool(const StreamEvent&)>* on_event_;
  Clock::time_point start_;
};

}  // namespace

void stream_completions(const LocalRoute& route, const std::vector<std::string>& bodies,
                        const std::function<bool(const StreamEvent&)>& on_event, const std::atomic<bool>* interrupted) {
  try {
    Client(route, on_event).run(bodies, interrupted);
  } catch (const boost::system::system_error& error) {
    throw SetupError(fmt::format("the connection to the model failed: {}", error.code().message()));
  }
}

}  // namespace headrace
