#include "checkpoint/config.h"

#include <vector>

#include "checkpoint/test_folder.h"

namespace headrace {
namespace {

using testing::ElementsAre;

Config parse(std::string_view text) { return Config::read(TestFolder().write("config.json", text)); }

TEST(Config, ReadsTypedValues) {
  const Config config = parse(R"({"n": 3, "x": 1e-5, "on": true, "s": "silu", "ids": [1, 2], "inner": {"n": 4}})");
  EXPECT_EQ(config.integer("n", 1, 3), 3);
  EXPECT_EQ(config.positive("n"), 3.0);
  EXPECT_EQ(config.positive("x"), 1e-5);
  EXPECT_TRUE(config.get<bool>("on"));
  EXPECT_EQ(config.get<std::string>("s"), "silu");
  EXPECT_THAT(config.get<std::vector<int>>("ids"), ElementsAre(1, 2));
  EXPECT_THAT(config.get<std::vector<int>>("n"), ElementsAre(3));
  EXPECT_EQ(config.section("inner").get<int>("n"), 4);
}

TEST(Config, NullIsAbsent) {
  const Config config = parse(R"({"n": null})");
  EXPECT_EQ(config.integer("n", 1, 9, 7), 7);
  EXPECT_FALSE(config.section("n").has("anything"));
  EXPECT_NO_THROW(config.expect_absent("n"));
  EXPECT_THAT([&] { config.get<int>("n"); }, is_refused_with("config.json: n is missing"));
}

TEST(Config, ReadsAFileSavedOnWindows) { EXPECT_EQ(parse("\xEF\xBB\xBF{\r\n\"n\": 3\r\n}\r\n").get<int>("n"), 3); }

TEST(Config, NamesTheFileAndKeyOfABadValue) {
  const Config inner = parse(R"({"inner": {"text": "3", "half": 2.5, "huge": 4294967297, "zero": 0, "ids": [1, "2"]}})")
                           .section("inner");
  EXPECT_THAT([&] { inner.get<int>("text"); }, is_refused_with(R"(config.json: inner.text is "3")", "integer"));
  EXPECT_THAT([&] { inner.get<int>("half"); }, is_refused_with("inner.half is 2.5"));
  EXPECT_THAT([&] { inner.get<int>("huge"); }, is_refused_with("inner.huge is 4294967297"));
  EXPECT_THAT([&] { inner.integer("zero", 1, 8); }, is_refused_with("inner.zero is 0", "from 1 to 8"));
  EXPECT_THAT([&] { inner.positive("zero"); }, is_refused_with("inner.zero is 0", "positive"));
  EXPECT_THAT([&] { inner.get<std::vector<int>>("ids"); }, is_refused_with("inner.ids is a list"));
  EXPECT_THAT([&] { inner.section("ids"); }, is_refused_with("inner.ids", "must be an object"));
  EXPECT_THAT([&] { inner.expect("text", "4"); }, is_refused_with("inner.text", R"(supports only "4")"));
}

TEST(Config, RefusesWhatIsNotAnObject) {
  EXPECT_THAT([] { parse("[]"); }, is_refused_with("config.json must hold a JSON object"));
  EXPECT_THAT([] { parse(R"({"n": )"); }, is_refused_with("config.json is not valid JSON"));
}

TEST(Config, SurvivesDeepNesting) {
  const Config config = parse(R"({"n": )" + std::string(200'000, '[') + std::string(200'000, ']') + "}");
  EXPECT_THAT([&] { config.expect("n", 1); }, is_refused_with("n is a list"));
}

}  // namespace
}  // namespace headrace
