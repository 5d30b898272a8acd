// The transport's limits, made small enough to reach. tests/e2e/test_api_connections.py has the rest.
#include "server/http.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "server/client.h"

namespace headrace {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;
using testing::StartsWith;

// Gives the test the first request's exchange, and tells it when the connection lets go of that request.
class HttpTest : public testing::Test, public HttpHandler {
 protected:
  void TearDown() override { server->stop(); }

  uint16_t start(const HttpLimits& limits) {
    server.emplace("127.0.0.1", 0, limits).start(*this);
    return server->port();
  }

  void handle(HttpRequest /*request*/, Exchange exchange) override {
    exchange.own(std::shared_ptr<void>(nullptr, [this](void*) { release_.set_value(); }));
    exchange.begin_stream(heartbeat);
    arrival_.set_value(std::move(exchange));
  }

  HttpResponse refusal(std::string_view /*path*/, int status, const std::string& message) const override {
    return {status, message};
  }
  void on_stop() override {}

  Exchange await_request() { return arrival_.get_future().get(); }
  bool released_within(std::chrono::seconds time) { return released_.wait_for(time) == std::future_status::ready; }

  // Far more than the kernel's buffers hold.
  void flood(const Exchange& exchange) {
    server->post([exchange] {
      for (int count = 0; count < 32; ++count) exchange.stream(std::string(1 << 20, 'x'));
    });
  }

  std::optional<HttpServer> server;
  std::string_view heartbeat;

 private:
  std::promise<Exchange> arrival_;
  std::promise<void> release_;
  std::future<void> released_ = release_.get_future();
};

TEST_F(HttpTest, DropsAStreamThatFallsTooFarBehind) {
  const Client client(start({.unsent_bytes = 1 << 20, .write_time = 1h}));
  client.request("GET /");
  flood(await_request());
  EXPECT_TRUE(released_within(30s));
}

TEST_F(HttpTest, DropsAStreamWhoseBacklogOutgrowsTheBudget) {
  const Client client(start({.total_bytes = 1 << 20, .write_time = 1h}));
  client.request("GET /");
  flood(await_request());
  EXPECT_TRUE(released_within(30s));
}

TEST_F(HttpTest, AtTheLimitTheIdlestConnectionMakesWay) {
  const Client first(start({.connections = 2, .idle_grace = 0ms}));
  const Client second(server->port());
  const Client third(server->port());
  third.request("POST /", "{}");
  await_request();
  EXPECT_EQ(first.read_to_end(), "");
  EXPECT_FALSE(second.has_input());
}

TEST_F(HttpTest, PastTheLimitOfBusyConnectionsAClientIsRefused) {
  const Client busy(start({.connections = 1, .idle_grace = 0ms}));
  busy.request("POST /", "{}");
  await_request();
  for (int count = 0; count < 100; ++count) {
    EXPECT_THAT(Client(server->port()).request("POST /", "{}").read_to_end(),
                AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("Retry-After: 1")));
  }
  EXPECT_FALSE(released_within(0s));
}

TEST_F(HttpTest, PastTheLimitARequestWithoutABodyIsStillAnswered) {
  const Client fresh(start({.connections = 1, .idle_grace = 1h}));
  const Client probe(server->port());
  probe.request("GET /health");
  await_request();
  EXPECT_FALSE(fresh.has_input());
}

TEST_F(HttpTest, DropsAClientThatTricklesItsBody) {
  const Client client(start({.read_time = 200ms}));
  client.send("POST / HTTP/1.1\r\nContent-Length: 9999\r\n\r\n");
  for (int count = 0; count < 500 && !client.has_input(); ++count) {
    client.send(" ");
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_TRUE(client.has_input());  // The end of its connection.
}

TEST_F(HttpTest, DropsAClientThatReadsNothing) {
  const Client client(start({.write_time = 20ms}));
  client.request("GET /");
  flood(await_request());
  EXPECT_TRUE(released_within(30s));
}

TEST_F(HttpTest, DropsAClientThatNeverFinishesItsRequest) {
  const Client client(start({.read_time = 20ms}));
  EXPECT_EQ(client.send("GET / HT").read_to_end(), "");
}

TEST_F(HttpTest, NoTimeLimitRunsWhileTheClientWaitsForTheServer) {
  const Client client(start({.read_time = 300ms, .write_time = 300ms}));
  client.request("GET /");
  const Exchange exchange = await_request();
  EXPECT_FALSE(released_within(1s));
  server->post([exchange] {
    exchange.stream("late");
    exchange.end_stream();
  });
  EXPECT_THAT(client.read_to_end(), EndsWith("4\r\nlate\r\n0\r\n\r\n"));
  EXPECT_TRUE(released_within(30s));
}

TEST_F(HttpTest, AStreamHasAHeartbeatUntilItEnds) {
  heartbeat = "beat";
  const Client client(start({.heartbeat_time = 10ms}));
  client.request("GET /");
  const Exchange exchange = await_request();
  EXPECT_FALSE(released_within(1s));
  server->post([exchange] { exchange.end_stream(); });
  EXPECT_THAT(client.read_to_end(), EndsWith("4\r\nbeat\r\n4\r\nbeat\r\n0\r\n\r\n"));
}

TEST_F(HttpTest, SeesAClientLeaveThoughNothingIsWrittenToIt) {
  std::optional<Client> client(start({}));
  client->request("GET /");
  await_request();
  client.reset();
  EXPECT_TRUE(released_within(30s));
}

}  // namespace
}  // namespace headrace
