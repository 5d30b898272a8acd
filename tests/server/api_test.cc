// What the API does when a device misbehaves, and with steps that no real back end produces on demand.
#include "server/api.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "engine/fake_backend.h"
#include "server/choice.h"
#include "server/client.h"

namespace headrace {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

constexpr size_t kBudgetBytes = 1 << 20;

// The API over a fake device, which calls `before_step` on the engine's thread.
class FakeServer {
 public:
  explicit FakeServer(std::function<void()> before_step = {})
      : engine(lone_group(make_device(std::move(before_step))), kOptions,
               [this](const std::vector<Progress>& step) { http.post([this, step] { api_.deliver(step); }); }) {
    http.start(api_);
  }
  ~FakeServer() { http.stop(); }

  std::string complete(const std::string& body) const {
    return Client(http.port()).request("POST /v1/completions", body).read_to_end();
  }

  void await_network_thread() {
    const auto reached = std::make_shared<std::promise<void>>();
    http.post([reached] { reached->set_value(); });
    reached->get_future().wait_for(std::chrono::seconds(10));
  }

  HttpServer http{"127.0.0.1", 0, {.total_bytes = kBudgetBytes}};
  Engine engine;

 private:
  static inline const BackendOptions kOptions{.max_num_seqs = 4, .max_num_batched_tokens = 8, .pages = 600};

  static std::unique_ptr<Backend> make_device(std::function<void()> before_step) {
    auto backend = std::make_unique<FakeBackend>(kOptions, 16, 1);
    backend->before_collect = std::move(before_step);
    return backend;
  }

  ServedModel model_{.names = {"fake"}, .vocabulary_size = kFakeVocabulary, .max_model_len = 2000};
  Api api_{model_, engine, http};
};

std::string padded_request(size_t bytes) { return R"({"prompt": [1]})" + std::string(bytes, ' '); }

auto is_served() { return StartsWith("HTTP/1.1 200"); }
auto is_over_budget() { return AllOf(StartsWith("HTTP/1.1 503"), HasSubstr(kOverBudgetMessage)); }

TEST(Api, BodiesJobsAndRepliesCountAgainstTheMemoryBudget) {
  FakeServer server;
  EXPECT_THAT(server.complete(padded_request(kBudgetBytes)), is_over_budget());
  EXPECT_THAT(server.complete(R"({"prompt": [1], "n": 300, "max_tokens": 1, "stream": true})"), is_over_budget());
  EXPECT_THAT(server.complete(R"({"prompt": [1], "n": 40, "max_tokens": 160, "logprobs": 0})"), is_over_budget());
  EXPECT_THAT(server.complete(padded_request(kBudgetBytes / 2)), is_served());
}

TEST(Api, AStreamThatKeepsUpOutlastsAFullBudget) {
  std::optional<MemoryBudget::Share> others;
  FakeServer server([&] {
    server.await_network_thread();
    if (others) return;
    others.emplace(server.http.budget());
    while (others->grow(1000)) {
    }
  });
  const std::string scored = R"({"prompt": [1], "n": 20, "max_tokens": 50, "logprobs": 0, "stream": true})";
  EXPECT_THAT(server.complete(scored), AllOf(HasSubstr("data: [DONE]"), Not(HasSubstr("error"))));
  others.reset();
}

TEST(Api, AFullBudgetTurnsAwayOnlyLargeRequestsAndOnlyWhileItIsFull) {
  FakeServer server;
  {
    MemoryBudget::Share others(server.http.budget());
    ASSERT_TRUE(others.grow(kBudgetBytes));
    EXPECT_THAT(server.complete(padded_request(100'000)), is_over_budget());
    EXPECT_THAT(server.complete(padded_request(0)), is_served());
  }
  for (int round = 0; round < 8; ++round) EXPECT_THAT(server.complete(padded_request(kBudgetBytes / 4)), is_served());
}

TEST(Api, AFailedDeviceFailsOpenRequestsLaterOnesAndHealth) {
  std::atomic<bool> broken = false;
  FakeServer server([&] {
    broken.wait(false);
    throw std::runtime_error("the device is gone");
  });
  const HttpServer& http = server.http;
  const Engine& engine = server.engine;

  const Client whole(http.port());
  const Client streamed(http.port());
  whole.request("POST /v1/completions", R"({"prompt": [1, 2]})");
  streamed.request("POST /v1/completions", R"({"prompt": [3], "stream": true})");
  while (engine.stats().running + engine.stats().waiting < 2) std::this_thread::yield();
  EXPECT_THAT(Client(http.port()).request("GET /health").read_to_end(), StartsWith("HTTP/1.1 200"));

  broken = true;
  broken.notify_all();
  EXPECT_THAT(whole.read_to_end(), AllOf(StartsWith("HTTP/1.1 500"), HasSubstr("the engine has failed")));
  EXPECT_THAT(streamed.read_to_end(), AllOf(HasSubstr(R"(data: {"error":)"), HasSubstr("data: [DONE]")));
  EXPECT_THAT(Client(http.port()).request("GET /health").read_to_end(), StartsWith("HTTP/1.1 503"));
  EXPECT_THAT(server.complete(R"({"prompt": [1]})"), StartsWith("HTTP/1.1 500"));
}

TEST(Choice, OnlyTheLastTokenOfAStepCanBeItsStopToken) {
  const Request request{.stop_token_ids = {9}};
  const ChoiceOutput output =
      Choice(request, 0, nullptr)
          .advance({.tokens = {{.token = 7}, {.token = 8}, {.token = 9}}, .finish = FinishReason::kStop});
  EXPECT_THAT(output.tokens, ElementsAre(7, 8, 9));
  EXPECT_EQ(std::get<Token>(output.finish->stop_reason), 9);
}

}  // namespace
}  // namespace headrace
