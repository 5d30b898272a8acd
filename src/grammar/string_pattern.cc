#include "grammar/string_pattern.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <utility>

#include "text/unicode.h"

namespace headrace {
namespace {

using namespace std::string_view_literals;

constexpr size_t kMostBytes = size_t{64} << 10;
constexpr int kDeepestGroup = 64;
constexpr size_t kBeyondAnyReply = size_t{1} << 30;
constexpr std::string_view kBadSyntax = "a fault in its syntax";

// A string with a pattern has no escapes, so a way that led to one of these atoms would be a dead end. The empty one is
// a group that has only such ways.
constexpr auto kUnwritable =
    std::to_array<std::string_view>({"", "\"", "\n", "\r", "\t", R"(\")", R"(\\)", R"(\n)", R"(\r)", R"(\t)"});

size_t capped(size_t count) { return std::min(count, kBeyondAnyReply); }

std::optional<size_t> count_in(std::string_view digits) {
  uint32_t count = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), count);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(capped(count)) : std::nullopt;
}

}  // namespace

StringPattern::StringPattern(std::string_view pattern) : unread_(pattern) {
  if (pattern.size() > kMostBytes) stop_at("more than 64 KiB");
  alternatives_ = read_alternatives(0);
  if (!unread_.empty()) stop_at(kBadSyntax);
  if (alternatives_.empty()) stop_at("a need for a quote, a backslash or a control character");
}

bool StringPattern::narrow(Count characters) {
  const Count now = length_of(alternatives_);
  if (characters.holds(now)) return true;
  const auto varies = [](const Piece& piece) { return piece.times.least != piece.times.most; };
  const auto has_one_length = [](const Piece& piece) { return piece.length.least == piece.length.most; };
  Sequence& sequence = alternatives_.front();
  if (alternatives_.size() > 1 || std::ranges::count_if(sequence, varies) != 1) return false;
  Piece& piece = *std::ranges::find_if(sequence, varies);
  if (piece.length.least != 1 || !std::ranges::all_of(sequence, has_one_length)) return false;

  const size_t others = now.least - piece.times.least;
  const size_t least = std::max(now.least, characters.least);
  const size_t most = std::min(now.most.value_or(SIZE_MAX), characters.most.value_or(SIZE_MAX));
  if (least > most) return false;
  piece.times = {least - others, most == SIZE_MAX ? std::nullopt : std::optional(most - others)};
  longest_repeat_ = std::max(longest_repeat_, piece.times.most.value_or(piece.times.least));
  return true;
}

// Anchors can stand only at the ends of the outermost alternatives. Without one, any text may stand there.
std::vector<StringPattern::Sequence> StringPattern::read_alternatives(int depth) {
  const Piece any_text{.atom = ".", .times = {}};
  const auto ends_alternative = [this] { return unread_.empty() || "|)"sv.contains(unread_.front()); };
  std::vector<Sequence> alternatives;
  do {
    Sequence sequence;
    bool can_be_written = true;
    if (depth == 0 && !skip("^")) sequence.push_back(any_text);
    while (!ends_alternative() && !(depth == 0 && (unread_ == "$" || unread_.starts_with("$|")))) {
      Piece piece = read_atom(depth);
      piece.times = read_times();
      if (!std::ranges::contains(kUnwritable, piece.atom)) {
        sequence.push_back(std::move(piece));
      } else if (piece.times.least > 0) {
        can_be_written = false;
      }
    }
    if (depth == 0 && !skip("$")) sequence.push_back(any_text);
    if (can_be_written) alternatives.push_back(std::move(sequence));
  } while (skip("|"));
  return alternatives;
}

StringPattern::Piece StringPattern::read_atom(int depth) {
  if (skip("(")) return read_group(depth + 1);
  if (skip("[")) return {read_class()};
  if ("{}]"sv.contains(unread_.front())) return {fmt::format("\\{}", take(1))};
  if ("^$"sv.contains(unread_.front())) stop_at("an anchor that is not at an end");
  if (!unread_.empty() && "*+?"sv.contains(unread_.front())) stop_at(kBadSyntax);
  return {read_character()};
}

StringPattern::Piece StringPattern::read_group(int depth) {
  if (depth > kDeepestGroup) stop_at("groups that are nested too deeply");
  if (skip("?=") || skip("?!") || skip("?<=") || skip("?<!")) stop_at("a lookaround");
  if (skip("?<") || skip("?P<")) take(unread_.find('>') + 1);
  if (!skip("?:") && skip("?")) stop_at("flags");
  const std::vector<Sequence> alternatives = read_alternatives(depth);
  if (!skip(")")) stop_at(kBadSyntax);
  if (alternatives.empty()) return {};
  return {fmt::format("({})", written(alternatives)), length_of(alternatives)};
}

std::string StringPattern::read_class() {
  if (skip("^]")) return R"([\s\S])";
  std::string members;
  while (!unread_.empty() && unread_.front() != ']') members += read_character();
  if (members.empty() || !skip("]")) stop_at(kBadSyntax);
  return fmt::format("[{}]", members);
}

std::string StringPattern::read_character() {
  if (unread_.empty()) return {};
  if (unread_.front() != '\\') return std::string(take(first_character(unread_).size));
  if (unread_.size() == 1) {
    stop_at(kBadSyntax);
    return {};
  }
  const char kind = unread_[1];
  if (std::isalnum(static_cast<unsigned char>(kind)) != 0 && !"0dDfnrsStuvwWx"sv.contains(kind)) {
    stop_at(R"(a backreference, or an escape such as \b or \p)");
    return {};
  }
  if (unread_.starts_with("\\u{")) return std::string(take(std::max<size_t>(unread_.find('}') + 1, 3)));
  size_t size = 1;
  for (int left = kind == 'u' ? 5 : kind == 'x' ? 3 : 1; left > 0 && size < unread_.size(); --left) {
    size += first_character(unread_.substr(size)).size;
  }
  return std::string(take(size));
}

// A brace that starts no count is a character.
Count StringPattern::read_times() {
  Count times;
  if (skip("+")) {
    times.least = 1;
  } else if (skip("?")) {
    times.most = 1;
  } else if (!skip("*")) {
    const size_t end = unread_.starts_with('{') ? unread_.find_first_not_of("0123456789,", 1) : unread_.npos;
    if (end == unread_.npos || unread_[end] != '}') return {1, 1};
    const std::string_view counts = take(end + 1).substr(1, end - 1);
    const size_t comma = counts.find(',');
    times = {count_in(counts.substr(0, comma)).value_or(0), count_in(counts.substr(comma + 1))};
    if (times.most ? !times.holds(times.least) : !counts.ends_with(',')) stop_at(kBadSyntax);
    longest_repeat_ = std::max(longest_repeat_, times.most.value_or(times.least));
  }
  skip("?");  // Whether it is greedy does not change which strings match.
  return times;
}

std::string_view StringPattern::take(size_t bytes) {
  const std::string_view taken = unread_.substr(0, bytes);
  unread_.remove_prefix(taken.size());
  return taken;
}

bool StringPattern::skip(std::string_view text) { return unread_.starts_with(text) && !take(text.size()).empty(); }

void StringPattern::stop_at(std::string_view obstacle) {
  if (obstacle_.empty()) obstacle_ = obstacle;
  unread_ = {};
}

Count StringPattern::length_of(const Sequence& sequence) {
  Count sum{0, 0};
  for (const auto& [atom, length, times] : sequence) {
    sum.least = capped(sum.least + length.least * times.least);
    const bool is_bounded = sum.most && length.most && times.most;
    sum.most = is_bounded ? std::optional(capped(*sum.most + *length.most * *times.most)) : std::nullopt;
  }
  return sum;
}

Count StringPattern::length_of(const std::vector<Sequence>& alternatives) {
  Count span{kBeyondAnyReply, 0};
  for (const Sequence& sequence : alternatives) {
    const auto [least, most] = length_of(sequence);
    span = {std::min(span.least, least), span.most && most ? std::max(span.most, most) : std::nullopt};
  }
  return span;
}

std::string StringPattern::written(const std::vector<Sequence>& alternatives) {
  std::string regex;
  for (const Sequence& sequence : alternatives) {
    if (&sequence != alternatives.data()) regex += '|';
    if (sequence.empty()) regex += "()";
    for (const auto& [atom, length, times] : sequence) {
      regex += atom;
      if (!times.most) {
        regex += times.least > 1 ? fmt::format("{{{},}}", times.least) : times.least == 1 ? "+" : "*";
      } else if (times.most != 1) {
        regex += fmt::format("{{{},{}}}", times.least, *times.most);
      } else if (times.least == 0) {
        regex += '?';
      }
    }
  }
  return regex;
}

}  // namespace headrace
