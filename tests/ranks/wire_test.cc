#include <gmock/gmock.h>

#include <array>
#include <limits>

#include "ranks/assignment.h"
#include "ranks/commands.h"

namespace headrace::ranks {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

constexpr std::array<Token, 3> kTokens = {7, 8, 9};
constexpr std::array kPages = {Page{4}, Page{1}, Page{6}};

// A binding and a step, whose lists are gone by the time that it is read.
Bytes message() {
  const std::vector<Token> tokens(kTokens.begin(), kTokens.end());
  const std::vector<Page> pages(kPages.begin(), kPages.end());
  const std::vector<Snapshot> snapshots = {{.position = 2, .state = std::span(pages).last(1)}};
  const std::vector<Row> rows = {
      {.lane = Lane{3}, .phase = Phase::kDecode, .top_logprobs = 0, .drafts = 1, .guess = {40, 2, {5, 6}}},
      {.tokens = tokens, .kv_pages = pages, .snapshots = snapshots, .top_scored_logprobs = 20}};
  const Sampling sampling{.distribution = {.seed = ~uint64_t{0}}, .biased = {{11, -0.5F}}, .stop_tokens = {2}};
  Writer writer;
  writer.write(Command(Bind{Lane{3}, sampling, tokens, {}}));
  writer.write(Command(Launch{rows, StepSize::of(rows)}));
  return *writer.take();
}

TEST(Wire, CommandsArriveInOrderWithAllThatTheyPointTo) {
  const Bytes bytes = message();
  Reader reader(bytes);
  const auto bind = std::get<Bind>(reader.next<Command>());
  const auto launch = std::get<Launch>(reader.next<Command>());
  EXPECT_TRUE(reader.done());

  EXPECT_EQ(bind.lane, Lane{3});
  EXPECT_EQ(bind.sampling.distribution.seed, ~uint64_t{0});
  EXPECT_THAT(bind.sampling.biased, ElementsAre(FieldsAre(11, -0.5F)));
  EXPECT_THAT(bind.sampling.stop_tokens, ElementsAre(2));
  EXPECT_TRUE(std::ranges::equal(bind.prompt, kTokens));
  EXPECT_TRUE(bind.output.empty());

  ASSERT_EQ(launch.step.size(), 2);
  const Row& decoding = launch.step[0];
  EXPECT_EQ(decoding.phase, Phase::kDecode);
  EXPECT_EQ(decoding.top_logprobs, 0);
  EXPECT_TRUE(decoding.guess.holds(5, 40));
  const Row& prefill = launch.step[1];
  EXPECT_EQ(prefill.top_logprobs, std::nullopt);
  EXPECT_EQ(prefill.top_scored_logprobs, 20);
  EXPECT_TRUE(std::ranges::equal(prefill.tokens, kTokens));
  EXPECT_TRUE(std::ranges::equal(prefill.kv_pages, kPages));
  ASSERT_EQ(prefill.snapshots.size(), 1);
  EXPECT_TRUE(std::ranges::equal(prefill.snapshots[0].state, std::span(kPages).last(1)));
  EXPECT_EQ(launch.agreed.tokens, 5);
}

TEST(Wire, AnAssignmentLeavesOutWhatIsEachRanksOwn) {
  const Assignment sent{.source = {.folder = "a folder/水车", .options = {.drafter = DrafterSource{.max_drafts = 2}}},
                        .device = Device::kCuda,
                        .options = {.pages = 12, .poison = Poison::kZero, .index_on_host = 5}};
  const auto got = decode<Assignment>(*encode(sent));
  EXPECT_EQ(got.source.folder, sent.source.folder);
  EXPECT_THAT(got.source.options.drafter, testing::Optional(testing::Field(&DrafterSource::max_drafts, 2)));
  EXPECT_EQ(got.device, Device::kCuda);
  EXPECT_EQ(got.options.pages, 12);
  EXPECT_EQ(got.options.max_model_len, std::nullopt);
  EXPECT_EQ(got.options.poison, Poison::kZero);
  EXPECT_EQ(got.options.index_on_host, 0);
}

TEST(Wire, AMessageThatEndsAnywhereTooSoonIsRefused) {
  const Bytes whole = message();
  for (auto end = whole.begin(); end != whole.end(); ++end) {
    const Bytes part(whole.begin(), end);
    Reader reader(part);
    EXPECT_THROW((reader.next<Command>(), reader.next<Command>()), std::runtime_error) << part.size();
  }
}

TEST(Wire, AnUnknownCommandAndAnImpossibleLengthAreRefused) {
  const Bytes unknown = *encode(static_cast<uint8_t>(std::variant_size_v<Command>));
  EXPECT_THROW(Reader(unknown).next<Command>(), std::runtime_error);
  for (const uint64_t length : {uint64_t{1}, uint64_t{1} << 62, std::numeric_limits<uint64_t>::max()}) {
    const Bytes list = *encode(length);
    EXPECT_THROW(decode<std::vector<Token>>(list), std::runtime_error);
    EXPECT_THROW(Reader(list).next<Step>(), std::runtime_error);
  }
}

}  // namespace
}  // namespace headrace::ranks
