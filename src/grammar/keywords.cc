#include "grammar/keywords.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "grammar/grammar_error.h"
#include "grammar/string_pattern.h"

namespace headrace {
namespace {

// Each character that a string must have, or that a pattern counts, costs a walk over the vocabulary to compile.
constexpr size_t kMostCountedUnlessStrict = 256;

// NOLINTBEGIN(bugprone-throwing-static-initialization): constant tables.
const std::set<std::string_view> kTypes{"array", "boolean", "integer", "null", "number", "object", "string"};

const std::map<std::string_view, std::vector<std::string_view>> kKeywordsOfTypes{
    {"array", {"items", "prefixItems", "minItems", "maxItems"}},
    {"number", {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}},
    {"object", {"properties", "required", "additionalProperties", "propertyNames", "minProperties", "maxProperties"}},
    {"string", {"pattern", "minLength", "maxLength"}},
};

const Json kNull = nullptr;
const Json kTrue = true;
const Json kFalse = false;
const Json kAnyString{{"type", "string"}};
// NOLINTEND(bugprone-throwing-static-initialization)

void expect(bool holds, std::string_view keyword, std::string_view what) {
  if (!holds) throw GrammarError(fmt::format("is not a valid schema: `{}` must be {}", keyword, what));
}

bool is_whole(const Json& value) { return value.is_number() && std::fmod(value.get<long double>(), 1) == 0; }

size_t characters_of(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

// Before the 2020 draft, a list under `items` gave the first items, and `additionalItems` the others.
const Json* first_items(const Json& schema) {
  const Json* items = find_keyword(schema, "items");
  const Json* first = items != nullptr && items->is_array() ? items : find_keyword(schema, "prefixItems");
  expect(first == nullptr || first->is_array(), "prefixItems", "a list");
  return first;
}

const Json* item_schema(const Json& schema, size_t index) {
  const Json* first = first_items(schema);
  if (first != nullptr && index < first->size()) return &(*first)[index];
  const Json* items = find_keyword(schema, "items");
  return items != nullptr && items == first ? find_keyword(schema, "additionalItems") : items;
}

}  // namespace

bool takes_any_value(const Json& schema) { return schema == true || (schema.is_object() && schema.empty()); }

const Json* find_keyword(const Json& schema, std::string_view keyword) {
  const auto found = schema.find(keyword);
  return found != schema.end() && (!found->is_null() || keyword == "const") ? &*found : nullptr;
}

std::vector<Option> Keywords::options() const {
  // zod writes `undefined` so.
  if (std::ranges::any_of(values_of("not"), [](const Json* schema) { return takes_any_value(*schema); })) return {};
  cannot_enforce_any({"not", "if", "$dynamicRef", "$recursiveRef"});
  if (has("const") || has("enum")) return constants();

  const Types types = has("type") ? stated_types() : likely_types();
  std::vector<Option> options;
  const auto add = [&](auto option) {
    if (option) options.emplace_back(std::move(*option));
  };
  for (const Json* value : {&kNull, &kTrue, &kFalse}) {
    if (types.contains(value->type_name())) options.emplace_back(ConstantOption{value});
  }
  if (types.contains("number") || types.contains("integer")) add(number(!types.contains("number")));
  if (types.contains("string")) add(text());
  if (types.contains("array")) add(list());
  if (types.contains("object")) add(record());
  return options;
}

std::vector<const Json*> Keywords::values_of(std::string_view keyword) const {
  std::vector<const Json*> values;
  for (const Json* schema : schemas_) {
    if (const Json* value = find_keyword(*schema, keyword)) values.push_back(value);
  }
  return values;
}

void Keywords::cannot_enforce(std::string_view what) const {
  if (strictness_ == Strictness::kRefuse) throw GrammarError(fmt::format("has {}, which cannot be enforced", what));
}

void Keywords::cannot_enforce_any(std::initializer_list<std::string_view> keywords, std::string_view where) const {
  for (const std::string_view keyword : keywords) {
    if (has(keyword)) cannot_enforce(fmt::format("`{}`{}", keyword, where));
  }
}

Keywords::Types Keywords::stated_types() const {
  Types types = kTypes;
  for (const Json* value : values_of("type")) {
    budget_.spend(value->size());
    Types named;
    for (const Json& name : *value) {  // Iterating over a lone value visits that value.
      const auto known = name.is_string() ? kTypes.find(name.get_ref<const std::string&>()) : kTypes.end();
      expect(known != kTypes.end() && !value->is_object(), "type", "one of JSON's types, or a list of them");
      named.insert(*known);
    }
    if (named.contains("number")) named.insert("integer");
    std::erase_if(types, [&](std::string_view type) { return !named.contains(type); });
  }
  return types;
}

// A schema with `properties` and no `type` is true of any string too, but its author wants an object.
Keywords::Types Keywords::likely_types() const {
  Types types;
  for (const auto& [type, keywords] : kKeywordsOfTypes) {
    if (std::ranges::any_of(keywords, [&](std::string_view keyword) { return has(keyword); })) types.insert(type);
  }
  return types.empty() ? kTypes : types;
}

Count Keywords::count(std::string_view least, std::string_view most) const {
  const auto read = [](const Json& value, std::string_view keyword) {
    constexpr long double kBeyondAnyReply = 1 << 30;
    expect(is_whole(value) && value.get<double>() >= 0, keyword, "a whole number from 0 up");
    return static_cast<size_t>(std::min(value.get<long double>(), kBeyondAnyReply));
  };
  Count count;
  for (const Json* value : values_of(least)) count.least = std::max(count.least, read(*value, least));
  for (const Json* value : values_of(most)) count.most = std::min(count.most.value_or(SIZE_MAX), read(*value, most));
  return count;
}

// In draft 4, and so in OpenAPI, the exclusive keywords are flags on the others.
NumberRange Keywords::range() const {
  NumberRange range;
  const auto narrow = [&](NumberRange::Bound& bound, const char* closed, const char* open, int inwards) {
    const auto apply = [&](const Json* value, const char* keyword, bool exclusive) {
      if (value == nullptr) return;
      expect(value->is_number(), keyword, "a number");
      const auto number = value->get<long double>();
      if ((number - bound.value) * inwards > 0 || (number == bound.value && exclusive)) bound = {number, exclusive};
    };
    for (const Json* schema : schemas_) {
      const Json* exclusive = find_keyword(*schema, open);
      const bool is_flag = exclusive != nullptr && exclusive->is_boolean();
      apply(find_keyword(*schema, closed), closed, is_flag && *exclusive == true);
      if (!is_flag) apply(exclusive, open, true);
    }
  };
  narrow(range.low, "minimum", "exclusiveMinimum", 1);
  narrow(range.high, "maximum", "exclusiveMaximum", -1);
  return range;
}

std::vector<Option> Keywords::constants() const {
  std::vector<std::vector<const Json*>> lists;
  for (const Json* value : values_of("const")) lists.push_back({value});
  for (const Json* values : values_of("enum")) {
    expect(values->is_array(), "enum", "a list");
    lists.emplace_back();
    for (const Json& value : *values) lists.back().push_back(&value);
  }
  std::map<SortedJson, size_t> lists_with;  // By value, how many of the lists in a row have it.
  for (size_t index = 0; index < lists.size(); ++index) {
    for (const Json* value : lists[index]) {
      budget_.spend_on(value->dump());
      if (size_t& count = lists_with[SortedJson(*value)]; count == index) ++count;
    }
  }
  const Types types = stated_types();
  std::vector<Option> options;
  for (const Json* value : lists.front()) {
    for (const Json* schema : schemas_) budget_.spend(schema->size());
    if (lists_with[SortedJson(*value)] == lists.size() && allows(*value, types))
      options.emplace_back(ConstantOption{value});
  }
  return options;
}

bool Keywords::allows(const Json& constant, const Types& types) const {
  constexpr std::string_view kBeside = " beside `enum` or `const`";
  if (!types.contains(is_whole(constant) ? "integer" : constant.type_name())) return false;
  if (constant.is_number()) {
    cannot_enforce_any({"multipleOf"}, kBeside);
    return range().contains(constant.get<long double>());
  }
  if (constant.is_string()) {
    cannot_enforce_any({"pattern"}, kBeside);
    return count("minLength", "maxLength").holds(characters_of(constant.get_ref<const std::string&>()));
  }
  if (constant.is_structured()) {
    for (const std::string_view keyword : kKeywordsOfTypes.at(constant.type_name())) {
      cannot_enforce_any({keyword}, kBeside);
    }
  }
  return true;
}

std::optional<NumberOption> Keywords::number(bool whole) const {
  const std::vector<const Json*> steps = values_of("multipleOf");
  for (const Json* step : steps) expect(step->is_number() && step->get<double>() > 0, "multipleOf", "above 0");
  if (steps.size() == 1 && *steps.front() == 1) return integers_within(range());
  if (!steps.empty()) {
    const bool can_list = steps.size() == 1 && is_whole(*steps.front());
    if (auto listed = can_list ? multiples_within(range(), steps.front()->get<long double>()) : std::nullopt) {
      return listed->pattern.empty() ? std::nullopt : std::move(listed);
    }
    cannot_enforce("a `multipleOf` that is not whole or that leaves over 4096 numbers");
  }
  return whole ? integers_within(range()) : numbers_within(range());
}

// The standard makes a format only an annotation, so it gives way to a pattern. zod writes both for the same thing.
std::optional<StringOption> Keywords::text() const {
  Count characters = count("minLength", "maxLength");
  if (!characters.holds(characters.least)) return std::nullopt;
  if (auto regex = pattern(characters)) return StringOption{.pattern = std::move(regex)};
  if (auto regex = format(characters)) return StringOption{.pattern = std::move(regex)};
  if (is_too_costly(characters.least)) characters.least = 1;
  return StringOption{characters};
}

std::optional<std::string_view> Keywords::only_text(std::string_view keyword) const {
  std::set<std::string_view> texts;
  for (const Json* value : values_of(keyword)) {
    expect(value->is_string(), keyword, "a string");
    budget_.spend_on(*texts.insert(value->get_ref<const std::string&>()).first);
  }
  if (texts.size() > 1) cannot_enforce(fmt::format("more than one `{}` for a string", keyword));
  return texts.empty() ? std::nullopt : std::optional(*texts.begin());
}

bool Keywords::is_too_costly(size_t characters) const {
  return strictness_ == Strictness::kPassOver && characters > kMostCountedUnlessStrict;
}

std::optional<std::string> Keywords::pattern(const Count& characters) const {
  const std::optional<std::string_view> text = only_text("pattern");
  if (!text) return std::nullopt;
  const StringPattern pattern(*text);
  if (!pattern.obstacle().empty()) cannot_enforce(fmt::format("a `pattern` with {}", pattern.obstacle()));
  if (!pattern.obstacle().empty() || is_too_costly(pattern.longest_repeat())) return std::nullopt;
  StringPattern narrowed = pattern;
  if (!narrowed.narrow(characters)) cannot_enforce("`minLength` or `maxLength` beside a `pattern` that could break it");
  return (is_too_costly(narrowed.longest_repeat()) ? pattern : narrowed).regex();
}

std::optional<std::string> Keywords::format(const Count& characters) const {
  const std::optional<std::string_view> name = only_text("format");
  const std::optional<StringFormat> format = string_format(name.value_or(""));
  if (!format) return std::nullopt;
  if (format->pattern.empty()) {
    cannot_enforce(fmt::format("the `format` {}", *name));
    return std::nullopt;
  }
  if (!characters.holds(format->characters)) {
    cannot_enforce("`minLength` or `maxLength` beside a `format` that could break it");
  }
  return format->pattern;
}

std::optional<ArrayOption> Keywords::list() const {
  cannot_enforce_any({"contains", "unevaluatedItems"});
  ArrayOption list{.items = count("minItems", "maxItems")};
  for (const Json* unique : values_of("uniqueItems")) {
    if (*unique != false && list.items.most.value_or(2) >= 2) cannot_enforce("`uniqueItems`");
  }
  const auto shape_at = [&](size_t index) {
    Schemas schemas;
    for (const Json* schema : schemas_) {
      budget_.spend(schema->size());
      if (const Json* item = item_schema(*schema, index)) schemas.push_back(item);
    }
    return shape_of_(std::move(schemas));
  };
  for (const Json* schema : schemas_) {
    const Json* first = first_items(*schema);
    while (first != nullptr && list.first.size() < first->size()) list.first.push_back(shape_at(list.first.size()));
  }
  list.rest = shape_at(list.first.size());
  return list;
}

std::vector<Member> Keywords::members() const {
  std::vector<Member> members;
  std::map<std::string_view, size_t> places;
  const auto place_of = [&](const std::string& key) {
    budget_.spend(schemas_.size());
    budget_.spend_on(key);
    const auto [place, is_new] = places.emplace(key, members.size());
    if (is_new) members.push_back({.key = key});
    return place->second;
  };

  // By member, then by schema.
  std::map<size_t, std::map<const Json*, const Json*>> declared;
  for (const Json* schema : schemas_) {
    const Json* properties = find_keyword(*schema, "properties");
    if (properties == nullptr) continue;
    expect(properties->is_object(), "properties", "an object");
    for (const auto& [key, value] : properties->get_ref<const Json::object_t&>()) {
      declared[place_of(key)][schema] = &value;
    }
  }
  for (const Json* keys : values_of("required")) {
    expect(keys->is_array() && std::ranges::all_of(*keys, &Json::is_string), "required", "a list of strings");
    for (const Json& key : *keys) members[place_of(key.get_ref<const std::string&>())].required = true;
  }

  std::map<const Json*, const Json*> undeclared;
  for (const Json* schema : schemas_) undeclared[schema] = find_keyword(*schema, "additionalProperties");
  for (size_t place = 0; place < members.size(); ++place) {
    Schemas schemas;
    for (const Json* schema : schemas_) {
      const auto own = declared[place].find(schema);
      if (const Json* value = own != declared[place].end() ? own->second : undeclared[schema]) schemas.push_back(value);
    }
    members[place].value = shape_of_(std::move(schemas));
  }
  return members;
}

std::optional<ObjectOption> Keywords::record() const {
  cannot_enforce_any({"patternProperties", "dependencies", "dependentRequired", "dependentSchemas"});
  for (const Json* rest : values_of("unevaluatedProperties")) {
    if (*rest != true) cannot_enforce("`unevaluatedProperties`");
  }
  ObjectOption record{.members = members()};
  const Count size = count("minProperties", "maxProperties");
  const Schemas values = values_of("additionalProperties");
  Schemas keys = values_of("propertyNames");
  const auto says_anything = [](const Json* schema) { return *schema != kAnyString && *schema != true; };

  if (record.members.empty() && !(has("properties") && values.empty())) {
    if (!size.holds(size.least)) return std::nullopt;
    if (size.least > 1) cannot_enforce("`minProperties` above 1");
    keys.push_back(&kAnyString);
    record.others = {shape_of_(keys), shape_of_(values), {std::min<size_t>(size.least, 1), size.most}};
    return record;
  }
  if (std::ranges::any_of(keys, says_anything)) cannot_enforce("`propertyNames` beside `properties`");
  if (const size_t required = std::ranges::count(record.members, true, &Member::required);
      !size.holds({required, record.members.size()})) {
    cannot_enforce("`minProperties` or `maxProperties` beside optional `properties`");
  }
  const auto is_described = [](const Json* schema) { return schema->is_object() && !schema->empty(); };
  if (!size.most && std::ranges::any_of(values, is_described)) {
    record.others = {shape_of_({&kAnyString}), shape_of_(values)};
  }
  return record;
}

}  // namespace headrace
