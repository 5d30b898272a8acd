// What the API does when a device misbehaves, and with steps that no real back end produces on demand.
#include "server/api.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <memory>
#include <optional>
#include <stdexcept>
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
using testing::StartsWith;

TEST(Api, AFailedDeviceFailsOpenRequestsLaterOnesAndHealth) {
  std::atomic<bool> broken = false;
  const BackendOptions options{.max_num_seqs = 4, .max_num_batched_tokens = 8, .pages = 20};
  auto backend = std::make_unique<FakeBackend>(options, 4, 1);
  backend->before_collect = [&] {
    broken.wait(false);
    throw std::runtime_error("the device is gone");
  };
  const ServedModel model{.names = {"fake"}, .vocabulary_size = kFakeVocabulary, .max_model_len = 40};
  HttpServer http("127.0.0.1", 0);
  Api* listener = nullptr;
  Engine engine(std::move(backend), options,
                [&](const std::vector<Progress>& step) { http.post([&listener, step] { listener->deliver(step); }); });
  Api api(model, engine, http);
  listener = &api;
  http.start(api);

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
  EXPECT_THAT(Client(http.port()).request("POST /v1/completions", R"({"prompt": [1]})").read_to_end(),
              StartsWith("HTTP/1.1 500"));
  http.stop();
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
