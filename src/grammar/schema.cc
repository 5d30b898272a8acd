#include "grammar/schema.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/overloaded.h"
#include "grammar/grammar_error.h"
#include "grammar/keywords.h"

namespace headrace {
namespace {

constexpr size_t kMostValues = size_t{1} << 18;
constexpr int kDeepestReference = 64;

// Ways for a value to be valid. In each, `$ref`, `allOf`, `anyOf` and `oneOf` have been followed.
using Ways = std::vector<Schemas>;

void add_once(Schemas& schemas, const Json* schema) {
  if (!std::ranges::contains(schemas, schema)) schemas.push_back(schema);
}

// Makes a shape for each set of schemas that some value has to satisfy at once. There are only so many sets, so a
// recursive schema gives recursive shapes.
class ShapeMaker {
 public:
  ShapeMaker(const Json& root, Strictness strictness, SchemaBudget& budget)
      : root_(root), strictness_(strictness), budget_(budget) {
    shape_of({&root});
    while (!unmade_.empty()) {
      const auto [id, schemas] = std::move(unmade_.back());
      unmade_.pop_back();
      Ways ways{{}};
      for (const Json* schema : schemas) ways = follow(*schema, std::move(ways), 0);
      for (const Schemas& way : ways) add_options(id, way);
    }
  }

  std::vector<ValueShape> shapes;
  std::vector<ShapeId> overlaps;  // Of the values that would satisfy two branches of a `oneOf`.

 private:
  ShapeId shape_of(Schemas schemas) {
    budget_.spend(1 + schemas.size());
    std::erase_if(schemas, [](const Json* schema) { return takes_any_value(*schema); });
    Schemas key = schemas;
    std::ranges::sort(key);
    key.erase(std::unique(key.begin(), key.end()), key.end());
    const auto [entry, is_new] = ids_.emplace(std::move(key), shapes.size());
    if (is_new) {
      shapes.push_back({.is_any = schemas.empty()});
      unmade_.emplace_back(entry->second, std::move(schemas));
    }
    return entry->second;
  }

  void add_options(ShapeId id, const Schemas& way) {
    for (const Json* schema : way) budget_.spend(schema->size());
    const Keywords keywords(way, strictness_, budget_,
                            [this](Schemas schemas) { return shape_of(std::move(schemas)); });
    for (Option& option : keywords.options()) shapes[id].options.push_back(std::move(option));
  }

  // The ways to satisfy one of `ways` and the schema too.
  Ways follow(const Json& schema, Ways ways, int depth) {
    if (schema.is_boolean()) return schema == true ? std::move(ways) : Ways();
    if (!schema.is_object()) throw GrammarError("is not a valid schema: each schema must be an object or a boolean");
    if (depth > kDeepestReference) throw GrammarError("refers to itself without end, or is nested too deeply");
    budget_.spend(schema.size());
    for (Schemas& way : ways) {
      budget_.spend(1 + way.size());
      add_once(way, &schema);
    }
    if (const Json* reference = find_keyword(schema, "$ref")) {
      if (const Json* target = resolve(*reference)) ways = follow(*target, std::move(ways), depth + 1);
    }
    if (find_keyword(schema, "allOf") != nullptr) {
      for (const Json& part : branches(schema, "allOf")) ways = follow(part, std::move(ways), depth + 1);
    }
    for (const std::string_view keyword : {"anyOf", "oneOf"}) {
      if (find_keyword(schema, keyword) == nullptr) continue;
      ways = follow_any(branches(schema, keyword), keyword == "oneOf", ways, depth + 1);
    }
    return ways;
  }

  Ways follow_any(const Json& schemas, bool only_one, const Ways& before, int depth) {
    Ways ways;
    for (const Json& schema : schemas) {
      budget_.spend(1 + before.size());
      const Ways of_branch = follow(schema, before, depth);
      if (only_one && strictness_ == Strictness::kRefuse) add_overlaps(ways, of_branch);
      ways.append_range(of_branch);
    }
    return ways;
  }

  void add_overlaps(const Ways& some, const Ways& others) {
    for (const Schemas& one : some) {
      for (Schemas both : others) {
        for (const Json* schema : one) add_once(both, schema);
        overlaps.push_back(shapes.size());
        shapes.emplace_back();
        add_options(overlaps.back(), both);
      }
    }
  }

  static const Json& branches(const Json& schema, std::string_view keyword) {
    const Json& list = schema[keyword];
    if (list.is_array() && !list.empty()) return list;
    throw GrammarError(fmt::format("is not a valid schema: `{}` must be a list of schemas", keyword));
  }

  // Null if it is passed over.
  const Json* resolve(const Json& reference) {
    const std::string target = reference.is_string() ? reference.get<std::string>() : "";
    budget_.spend_on(target);
    const auto [entry, is_new] = targets_.try_emplace(target);
    if (is_new) entry->second = find_reference(root_, target);
    if (entry->second != nullptr || strictness_ == Strictness::kPassOver) return entry->second;
    throw GrammarError(fmt::format("has a `$ref` to {:.200}, which is not a place within it", reference.dump()));
  }

  const Json& root_;
  Strictness strictness_;
  SchemaBudget& budget_;
  std::map<Schemas, ShapeId> ids_;
  std::map<std::string, const Json*> targets_;
  std::vector<std::pair<ShapeId, Schemas>> unmade_;
};

// Takes out whatever has no finite value, since a model that began to write it could never finish.
class Pruner {
 public:
  Pruner(std::vector<ValueShape>& shapes, SchemaBudget& budget) : has_value_(shapes.size()) {
    for (bool grew = true; std::exchange(grew, false);) {
      for (ShapeId id = shapes.size(); id-- > 0;) {
        if (has_value_[id]) continue;
        budget.spend(1);
        has_value_[id] =
            std::ranges::any_of(shapes[id].options, [this](const Option& option) { return has_value(option); });
        grew = grew || has_value_[id];
      }
    }
    for (ValueShape& shape : shapes) {
      std::vector<Option> kept;
      for (Option& option : shape.options) {
        if (prune(option)) kept.push_back(std::move(option));
      }
      shape.options = std::move(kept);
    }
  }

 private:
  bool has_value(const Option& option) const {
    return std::visit(
        Overloaded{[this](ArrayOption copy) { return prune_list(copy); },
                   [this](ObjectOption copy) { return prune_record(copy); }, [](const auto&) { return true; }},
        option);
  }

  // Returns whether anything is left.
  bool prune(Option& option) const {
    return std::visit(
        Overloaded{[this](ArrayOption& list) { return prune_list(list); },
                   [this](ObjectOption& record) { return prune_record(record); }, [](auto&) { return true; }},
        option);
  }

  bool prune_list(ArrayOption& list) const {
    const size_t usable =
        std::ranges::find_if(list.first, [this](ShapeId id) { return !has_value_[id]; }) - list.first.begin();
    size_t most = list.items.most.value_or(SIZE_MAX);
    if (usable < list.first.size() || !list.rest || !has_value_[*list.rest]) most = std::min(most, usable);
    if (most <= list.first.size()) {
      list.first.resize(most);
      list.rest.reset();
      list.items.most = most;
    }
    return list.items.least <= most;
  }

  bool prune_record(ObjectOption& record) const {
    const auto is_impossible = [this](const Member& member) { return !has_value_[member.value]; };
    for (const Member& member : record.members) {
      if (member.required && is_impossible(member)) return false;
    }
    std::erase_if(record.members, is_impossible);
    if (!record.others) return true;
    const auto [keys, values, count] = *record.others;
    if (has_value_[keys] && has_value_[values] && count.most != 0) return true;
    record.others.reset();
    return count.least == 0;
  }

  std::vector<bool> has_value_;
};

}  // namespace

void SchemaBudget::spend(size_t values) {
  spent_ += values;
  if (spent_ > kMostValues) throw GrammarError("is too large, or has too many combinations of alternatives");
}

const Json* find_reference(const Json& root, std::string_view reference) {
  if (!reference.starts_with('#')) return nullptr;
  std::string pointer;
  for (size_t at = 1; at < reference.size(); ++at) {
    const std::string_view digits = reference.substr(at + 1, 2);
    uint8_t byte = reference[at];
    if (byte == '%' && std::from_chars(digits.data(), digits.data() + digits.size(), byte, 16).ec == std::errc())
      at += 2;
    pointer += static_cast<char>(byte);
  }
  try {
    return &root.at(Json::json_pointer(pointer));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

std::vector<ValueShape> read_schema(const Json& schema, Strictness strictness, SchemaBudget& budget) {
  ShapeMaker maker(schema, strictness, budget);
  const Pruner pruner(maker.shapes, budget);
  if (std::ranges::any_of(maker.overlaps, [&](ShapeId id) { return !maker.shapes[id].options.empty(); })) {
    throw GrammarError("has a `oneOf` whose branches overlap, which cannot be enforced; use `anyOf`");
  }
  if (maker.shapes.front().options.empty()) throw GrammarError("is a schema that no value satisfies");
  return std::move(maker.shapes);
}

}  // namespace headrace
