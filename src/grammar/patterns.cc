#include "grammar/patterns.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <json_schema_converter.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <vector>

namespace headrace {
namespace {

constexpr long double kLargest = std::numeric_limits<int64_t>::max() - 1;
constexpr long double kMostMultiples = 4096;

// Their digits are counted, so that no number goes on for ever or overflows.
constexpr std::string_view kInteger = "-?(0|[1-9][0-9]{0,18})";
constexpr std::string_view kFraction = R"((\.[0-9]{1,18})?([eE][+-]?[0-9]{1,2})?)";

bool is_unbounded(const NumberRange& range) { return std::isinf(range.low.value) && std::isinf(range.high.value); }

template <typename Value>
std::optional<Value> finite(long double bound) {
  if (std::isinf(bound)) return std::nullopt;
  return static_cast<Value>(std::clamp(bound, -kLargest, kLargest));
}

// The first and the last multiple of `step` within the range, in steps.
std::pair<long double, long double> steps_within(const NumberRange& range, long double step) {
  const long double low = range.low.value / step;
  const long double high = range.high.value / step;
  return {range.low.exclusive ? std::floor(low) + 1 : std::ceil(low),
          range.high.exclusive ? std::ceil(high) - 1 : std::floor(high)};
}

std::map<std::string_view, StringFormat> make_formats() {
  // The 29th of February is there for the leap years that do not end a century.
  const std::string date =
      "([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
      "|([1-9][0-9](0[48]|[2468][048]|[13579][26])|2000)-02-29)";
  const std::string clock = "([01][0-9]|2[0-3]):[0-5][0-9]";
  const std::string time = clock + R"(:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-])" + clock + ")";
  const std::string label = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*";
  const std::string host = label + R"((\.)" + label + ")*";
  const std::string octet = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
  const std::string group = "[0-9a-fA-F]{1,4}";
  const std::string groups = "(" + group + "(:" + group + "){0,2})?";
  const std::string path = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*";
  const std::string uri = "[A-Za-z][A-Za-z0-9+.-]*://" + host + "(:[0-9]{1,5})?([/?]" + path + ")?(#" + path + ")?";
  const std::string hours = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
  const std::string days = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)";
  std::map<std::string_view, StringFormat> formats{
      {"date", {date, {10, 10}}},
      {"time", {time, {9, 24}}},
      {"date-time", {date + "T" + time, {20, 35}}},
      {"duration", {"P(" + days + "(" + hours + ")?|" + hours + "|[0-9]+W)", {3}}},
      {"email", {R"([A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@)" + host, {3}}},
      {"hostname", {host, {1}}},
      {"ipv4", {octet + R"((\.)" + octet + "){3}", {7, 15}}},
      {"ipv6", {group + "(:" + group + "){7}|" + groups + "::" + groups, {2, 39}}},
      {"uri", {uri, {5}}},
      {"uuid", {"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", {36, 36}}},
  };
  for (const char* name : {"idn-email", "idn-hostname", "iri", "iri-reference", "json-pointer", "regex",
                           "relative-json-pointer", "uri-reference", "uri-template"}) {
    formats[name] = {};
  }
  return formats;
}

}  // namespace

bool NumberRange::contains(long double number) const {
  return (low.exclusive ? number > low.value : number >= low.value) &&
         (high.exclusive ? number < high.value : number <= high.value);
}

std::optional<NumberOption> numbers_within(const NumberRange& range) {
  if (is_unbounded(range)) return NumberOption{.pattern = fmt::format("{}{}", kInteger, kFraction), .is_any = true};
  if (range.low.value >= range.high.value && !range.contains(range.low.value)) return std::nullopt;
  if (range.low.value > kLargest || range.high.value < -kLargest) return std::nullopt;
  return NumberOption{xgrammar::GenerateFloatRangeRegex(
      finite<double>(range.low.value), finite<double>(range.high.value), range.low.exclusive, range.high.exclusive)};
}

std::optional<NumberOption> integers_within(const NumberRange& range) {
  if (is_unbounded(range)) return NumberOption{std::string(kInteger)};
  const auto [first, last] = steps_within(range, 1);
  if (first > last || first > kLargest || last < -kLargest) return std::nullopt;
  return NumberOption{xgrammar::GenerateRangeRegex(finite<int64_t>(first), finite<int64_t>(last))};
}

std::optional<NumberOption> multiples_within(const NumberRange& range, long double step) {
  const auto [first, last] = steps_within(range, step);
  if (last - first >= kMostMultiples || std::max(-first, last) * step > kLargest) return std::nullopt;
  std::vector<int64_t> multiples;
  for (int index = 0; index <= last - first; ++index) multiples.push_back(static_cast<int64_t>((first + index) * step));
  return NumberOption{fmt::to_string(fmt::join(multiples, "|"))};
}

std::optional<StringFormat> string_format(std::string_view name) {
  static const std::map<std::string_view, StringFormat> formats = make_formats();
  const auto found = formats.find(name);
  return found != formats.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace headrace
