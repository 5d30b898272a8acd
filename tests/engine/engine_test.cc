#include "engine/engine.h"

#include <gtest/gtest.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <latch>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "engine/fake_backend.h"
#include "engine/transcripts.h"

namespace headrace {
namespace {

using namespace std::chrono_literals;

class EngineTest : public testing::Test {
 protected:
  Engine& start(std::function<void()> before_collect = {}) {
    const BackendOptions options{.max_num_seqs = 4, .max_num_batched_tokens = 8, .pages = 20};
    auto backend = std::make_unique<FakeBackend>(options, 4, 1);
    backend->before_collect = std::move(before_collect);
    return engine_.emplace(lone_group(std::move(backend)), options, [this](const std::vector<Progress>& news) {
      const std::scoped_lock lock(mutex_);
      transcripts_.record(news);
      heard_.notify_all();
    });
  }

  void stop() { engine_.reset(); }

  std::optional<FinishReason> await_finish(SequenceId id) {
    std::unique_lock lock(mutex_);
    heard_.wait_for(lock, 60s, [&] { return transcripts_.reply(id).finish.has_value(); });
    return transcripts_.reply(id).finish;
  }

  void await_baseline(SequenceId id, const Generation& generation) {
    await_finish(id);
    const std::scoped_lock lock(mutex_);
    transcripts_.expect_baseline(id, generation);
  }

  // For start(): the first step hangs until `resume` is counted down.
  std::function<void()> hang_once() {
    return [this, first = true]() mutable {
      if (std::exchange(first, false)) hanging.count_down();
      resume.wait();
    };
  }

  std::latch hanging{1};
  std::latch resume{1};

 private:
  std::mutex mutex_;
  std::condition_variable heard_;
  Transcripts transcripts_;
  std::optional<Engine> engine_;
};

TEST_F(EngineTest, DoesNotSleepWhileItsOnlySequenceAwaitsASlowMask) {
  Generation generation = make_generation(3, 4);
  generation.constraint = std::make_shared<FakeConstraint>(
      FakeConstraint::Rule{.restricted = 4, .before_masks = [] { std::this_thread::sleep_for(60ms); }});
  await_baseline(start().submit(generation), generation);
}

TEST_F(EngineTest, ServesManyThreadsThatSubmitCancelAndMeasure) {
  Engine& engine = start();
  const auto client = [&](int first_seed) {
    for (int seed = first_seed; seed < first_seed + 20; ++seed) {
      const Generation generation = make_generation(1 + seed % 13, 30, seed);
      const SequenceId unwanted = engine.submit(generation);
      const SequenceId id = engine.submit(generation);
      engine.cancel(unwanted);
      if (seed % 10 == 0) {
        EXPECT_GT(engine.measure_limits().read_bytes_per_second, 0);
      }
      await_baseline(id, generation);
      engine.cancel(id);
    }
  };
  std::vector<std::jthread> clients(6);
  for (int index = 0; index < 6; ++index) clients[index] = std::jthread(client, 20 * index);
}

TEST_F(EngineTest, CountsATokenBeforeItIsHeardOf) {
  Engine& engine = start();
  await_finish(engine.submit(make_generation(11, 5)));
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.prompt_tokens, 11);
  EXPECT_EQ(stats.generated_tokens, 5);
  EXPECT_EQ(stats.running + stats.waiting + stats.pages_in_use, 0);
  EXPECT_EQ(stats.step_seconds, 0);
}

TEST_F(EngineTest, AnswersWhileAStepHangsAndShowsThatItDoes) {
  Engine& engine = start(hang_once());
  const Generation generation = make_generation(3, 5);
  const SequenceId first = engine.submit(generation);
  hanging.wait();
  const SequenceId second = engine.submit(generation);
  std::this_thread::sleep_for(2ms);
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.running, 1);
  EXPECT_EQ(stats.waiting, 1);
  EXPECT_GE(stats.step_seconds, 0.002);
  engine.cancel(first);
  resume.count_down();
  await_baseline(second, generation);
  EXPECT_LE(engine.stats().generated_tokens, 1 + 5) << "the cancelled sequence went on";
}

TEST_F(EngineTest, ADeviceFailureFailsOpenAndLaterSequences) {
  Engine& engine = start([] { throw std::runtime_error("the device fell off the bus"); });
  EXPECT_EQ(await_finish(engine.submit(make_generation(3, 5))), FinishReason::kFailed);
  EXPECT_TRUE(engine.stats().failed);
  EXPECT_EQ(await_finish(engine.submit(make_generation(3, 5))), FinishReason::kFailed);
  EXPECT_THROW(engine.measure_limits(), std::runtime_error);
}

TEST_F(EngineTest, StoppingEndsEverySequence) {
  Engine& engine = start([] { std::this_thread::sleep_for(20ms); });
  std::vector<SequenceId> ids(10);
  for (SequenceId& id : ids) id = engine.submit(make_generation(3, 70));
  stop();
  for (const SequenceId id : ids) EXPECT_TRUE(await_finish(id));
  EXPECT_EQ(await_finish(ids.back()), FinishReason::kFailed);
}

}  // namespace
}  // namespace headrace
