// Reads request bodies with Boost.JSON's parser, which passes over text several times as fast as nlohmann's.
#include <fmt/format.h>

#include <boost/json/basic_parser_impl.hpp>
#include <boost/json/src.hpp>
#include <cmath>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/field.h"
#include "server/limits.h"

namespace headrace {
namespace {

using ErrorCode = boost::system::error_code;
using Text = boost::json::string_view;

// Builds the tree from the parser's events, within the limits, and without comparing each key of an object with all
// those before it.
class TreeBuilder {
 public:
  // NOLINTBEGIN(readability-identifier-naming): the parser's names. The limit on a body bounds all of these.
  static constexpr size_t max_array_size = std::numeric_limits<size_t>::max();
  static constexpr size_t max_object_size = max_array_size;
  static constexpr size_t max_string_size = max_array_size;
  static constexpr size_t max_key_size = max_array_size;
  // NOLINTEND(readability-identifier-naming)

  explicit TreeBuilder(const Field& whole) : whole_(whole) {}

  Json take() { return std::move(root_); }

  static bool on_document_begin(ErrorCode& /*error*/) { return true; }
  static bool on_document_end(ErrorCode& /*error*/) { return true; }
  static bool on_number_part(Text /*text*/, ErrorCode& /*error*/) { return true; }
  static bool on_comment_part(Text /*text*/, ErrorCode& /*error*/) { return true; }
  static bool on_comment(Text /*text*/, ErrorCode& /*error*/) { return true; }

  bool on_null(ErrorCode& /*error*/) { return add(nullptr); }
  bool on_bool(bool value, ErrorCode& /*error*/) { return add(value); }
  bool on_int64(int64_t value, Text /*spelling*/, ErrorCode& /*error*/) { return add(value); }
  bool on_uint64(uint64_t value, Text /*spelling*/, ErrorCode& /*error*/) { return add(value); }

  bool on_double(double value, Text /*spelling*/, ErrorCode& /*error*/) {
    if (!std::isfinite(value)) whole_.refuse("holds a number that is too large");
    return add(value);
  }

  bool on_string_part(Text part, size_t /*size*/, ErrorCode& /*error*/) { return gather(part); }
  bool on_string(Text rest, size_t /*size*/, ErrorCode& /*error*/) { return add(take_text(rest)); }
  bool on_key_part(Text part, size_t /*size*/, ErrorCode& /*error*/) { return gather(part); }

  bool on_key(Text rest, size_t /*size*/, ErrorCode& /*error*/) {
    Container& object = open_.back();
    object.next = object.places.try_emplace(take_text(rest), object.values.size()).first->second;
    return true;
  }

  bool on_array_begin(ErrorCode& /*error*/) { return open(); }
  bool on_array_end(size_t /*size*/, ErrorCode& /*error*/) { return close(std::move(open_.back().values)); }
  bool on_object_begin(ErrorCode& /*error*/) { return open(); }

  bool on_object_end(size_t /*size*/, ErrorCode& /*error*/) {
    Container& object = open_.back();
    std::vector<const std::string*> names(object.values.size());
    for (const auto& [name, place] : object.places) names[place] = &name;
    Json::object_t members;
    members.reserve(names.size());
    for (size_t place = 0; place < names.size(); ++place) {
      members.emplace_back(*names[place], std::move(object.values[place]));
    }
    return close(std::move(members));
  }

 private:
  struct Container {
    Json::array_t values;
    std::map<std::string, size_t> places;  // Of an object's values.
    size_t next = 0;                       // Where the next value goes.
  };

  bool gather(Text part) {
    text_.append(part.data(), part.size());
    return true;
  }

  std::string take_text(Text rest) {
    gather(rest);
    return std::exchange(text_, {});
  }

  bool open() {
    if (open_.size() == kMaxJsonDepth) whole_.refuse(fmt::format("is nested more than {} deep", kMaxJsonDepth));
    open_.emplace_back();
    return true;
  }

  bool close(Json value) {
    open_.pop_back();
    return add(std::move(value));
  }

  bool add(Json value) {
    if (++count_ > kMaxJsonValues) whole_.refuse(fmt::format("holds more than {} values", kMaxJsonValues));
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (Container& parent = open_.back(); parent.next < parent.values.size()) {
      parent.values[parent.next] = std::move(value);
    } else {
      parent.values.push_back(std::move(value));
      parent.next = parent.values.size();
    }
    return true;
  }

  const Field& whole_;
  Json root_;
  std::vector<Container> open_;
  std::string text_;  // Of the string or key that is being read.
  size_t count_ = 0;
};

}  // namespace

std::shared_ptr<Json> parse_json_object(std::string_view text, const std::string& name) {
  const Field whole(nullptr, name);
  boost::json::parse_options options;
  options.max_depth = kMaxJsonDepth + 1;  // The builder refuses first, and says why.
  options.numbers = boost::json::number_precision::precise;
  boost::json::basic_parser<TreeBuilder> parser(options, whole);

  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  size_t read = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
  ErrorCode error;
  read += parser.write_some(/*more=*/false, text.data() + read, text.size() - read, error);
  if (!error && read < text.size()) error = boost::json::error::extra_data;
  if (error) whole.refuse(fmt::format("is not valid JSON: {} after {} bytes", error.message(), read));

  auto value = std::make_shared<Json>(parser.handler().take());
  if (!value->is_object()) whole.refuse("must be a JSON object");
  return value;
}

}  // namespace headrace
