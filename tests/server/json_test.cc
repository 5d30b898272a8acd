// The reader and the writer, against nlohmann's own parser and printer.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <random>
#include <string>

#include "core/error.h"
#include "server/field.h"
#include "server/json_writer.h"

namespace headrace {
namespace {

std::string written(const auto& value) {
  std::string out;
  JsonWriter(out).value(value);
  return out;
}

// Few distinct keys, so that many repeat.
std::string random_object(std::mt19937& random, int depth) {
  std::string text = "{";
  for (uint32_t members = random() % 7; members > 0; --members) {
    const auto inner = [&] { return depth > 0 ? random_object(random, depth - 1) : std::to_string(random()); };
    const std::string values[] = {"null", "-1.0", R"("\u00e9")", "[]", inner(), "[true," + inner() + ",-3]"};
    text += "\"" + std::to_string(random() % 5) + "\":" + values[random() % 6] + (members > 1 ? "," : "");
  }
  return text + "}";
}

TEST(ParseJsonObject, BuildsTheLibrarysTreeInTheSameOrder) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const std::string text = random_object(random, 2);
    ASSERT_EQ(parse_json_object(text, "body")->dump(), Json::parse(text).dump()) << text;
  }
}

TEST(ParseJsonObject, AgreesWithTheLibraryOnDamagedText) {
  const std::string whole =
      R"({"a\n": [0.1, -12e-3, 18446744073709551615, 18446744073709551616, -9223372036854775808, 1.7e308],)"
      R"( "\u00e9\ud83d\ude00": {"é😀\u0000": [true, null, "\\\"\/"]}})";
  std::mt19937 random(4);
  for (int round = 0; round < 20000; ++round) {
    std::string text = whole;
    const char byte = round % 2 == 0 ? whole[random() % whole.size()] : static_cast<char>(1 + random() % 255);
    text.replace(random() % text.size(), random() % 3, random() % 2, byte);
    if (const Json expected = Json::parse(text, nullptr, false); expected.is_object()) {
      ASSERT_EQ(*parse_json_object(text, "body"), expected) << text;
    } else {
      ASSERT_THROW(parse_json_object(text, "body"), RequestError) << text;
    }
  }
}

TEST(ParseJsonObject, ReadsExtremeNumbersAsTheLibraryDoes) {
  const std::string zeros(400, '0');
  for (const std::string& number : std::to_array<std::string>(
           {"-0", "-0.0", "1E2", "1e-400", "4.9e-324", "2.2250738585072011e-308", "9007199254740993",
            "9007199254740993.0" + zeros + "1", "-9223372036854775809", "0." + zeros + "1e401", "1" + zeros + "e-400",
            "0e99999999999", "1e-99999999999", "1e309", "-1e99999999999", "1" + zeros})) {
    const std::string text = R"({"a":)" + number + "}";
    if (const Json expected = Json::parse(text, nullptr, false); expected.is_object()) {
      EXPECT_EQ(parse_json_object(text, "body")->dump(), expected.dump()) << number;
    } else {
      EXPECT_THROW(parse_json_object(text, "body"), RequestError) << number;
    }
  }
}

TEST(JsonWriter, AnyBytesMakeAValidString) {
  std::mt19937 random(2);
  for (int round = 0; round < 20000; ++round) {
    std::string bytes(random() % 6, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    const std::string expected = Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace);
    ASSERT_EQ(Json::parse(written(bytes)), Json::parse(expected)) << expected;
  }
}

TEST(JsonWriter, EveryByteIsSpelledAsTheLibrarySpellsItAtAnyPlaceInALongText) {
  for (int byte = 0; byte < 256; ++byte) {
    for (size_t place = 0; place < 20; ++place) {
      const std::string text = std::string(20, 'a').replace(place, 1, 1, static_cast<char>(byte));
      ASSERT_EQ(written(text), Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
    }
  }
}

TEST(JsonWriter, FloatsReadBackExactlyAndAsFloats) {
  std::mt19937 random(3);
  for (int round = 0; round < 20000; ++round) {
    const auto number = std::bit_cast<float>(static_cast<uint32_t>(random()));
    if (!std::isfinite(number)) continue;
    const Json read = Json::parse(written(number));
    ASSERT_TRUE(read.is_number_float()) << read;
    ASSERT_EQ(read.get<float>(), number);
  }
  EXPECT_EQ(written(std::numeric_limits<float>::infinity()), "null");
  EXPECT_EQ(written(std::numeric_limits<float>::quiet_NaN()), "null");
}

}  // namespace
}  // namespace headrace
