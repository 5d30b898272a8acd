// The transport's limits, made small enough to reach. tests/e2e/test_api_connections.py has the rest.
#include "server/http.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/client.h"

namespace headrace {
namespace {

using namespace std::chrono_literals;
using testing::EndsWith;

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

TEST_F(HttpTest, AClientPastTheLimitWaitsForAnotherToLeave) {
  const Client silent(start({.connections = 1, .read_time = 100ms}));
  const Client next(server->port());
  next.request("GET /");
  await_request();
  EXPECT_TRUE(silent.has_input());  // The end of its connection.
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
