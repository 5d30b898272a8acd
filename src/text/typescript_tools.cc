#include "text/typescript_tools.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>
#include <vector>

#include "core/error.h"
#include "text/python_json.h"
#include "text/python_repr.h"

namespace headrace {
namespace {

using Schema = SortedJson;

constexpr size_t kMaxTextBytes = size_t{64} << 20;  // Indentation can make the text far longer than the request.

// A schema has no TypeScript form. The JSON library's own exceptions, for a keyword of the wrong type, say the same.
class NoForm : public std::exception {};

void require(bool holds) {
  if (!holds) throw NoForm();
}

const Schema& member(const Schema& schema, const char* key) {
  static const Schema absent;
  const auto found = schema.find(key);
  return found == schema.end() ? absent : *found;
}

std::string_view text_of(const Schema& value) { return value.get_ref<const std::string&>(); }
const Schema::array_t& items_of(const Schema& value) { return value.get_ref<const Schema::array_t&>(); }

const Schema::object_t& entries(const Schema& schema, const char* key) {
  static const Schema::object_t none;
  return schema.contains(key) ? schema.at(key).get_ref<const Schema::object_t&>() : none;
}

enum class Kind : uint8_t { kAny, kNull, kReference, kAnyOf, kEnum, kTypeList, kObject, kArray, kScalar };

Kind kind_of(const Schema& schema) {
  if (schema.is_boolean()) return schema.get<bool>() ? Kind::kAny : Kind::kNull;
  require(schema.is_object());
  if (schema.empty()) return Kind::kAny;
  if (schema.contains("$ref")) return Kind::kReference;
  if (schema.contains("anyOf")) return Kind::kAnyOf;
  if (schema.contains("enum")) return Kind::kEnum;
  const Schema& type = schema.at("type");
  if (type.is_array()) return Kind::kTypeList;
  if (text_of(type) == "object") return Kind::kObject;
  return text_of(type) == "array" ? Kind::kArray : Kind::kScalar;
}

const Schema& item_schema(const Schema& array) {
  static const Schema any = true;
  const Schema& items = member(array, "items");
  return items.empty() || items.is_boolean() ? any : items;
}

// The training data was made in Python, and has its spellings.
std::string python_str(const Schema& value) {
  return value.is_string() ? value.get<std::string>() : python_repr(value);
}

std::string_view description_of(const Schema& schema) {
  const Schema& description = member(schema, "description");
  return description.is_null() ? std::string_view() : text_of(description);
}

std::string constraints_of(const Schema& schema) {
  constexpr std::array<std::pair<std::string_view, const char*>, 9> kShown{{{"array", "maxItems"},
                                                                            {"array", "minItems"},
                                                                            {"integer", "maximum"},
                                                                            {"integer", "minimum"},
                                                                            {"number", "maximum"},
                                                                            {"number", "minimum"},
                                                                            {"string", "maxLength"},
                                                                            {"string", "minLength"},
                                                                            {"string", "pattern"}}};
  std::string line;
  if (const Kind kind = kind_of(schema); kind != Kind::kArray && kind != Kind::kScalar) return line;
  for (const auto& [type, key] : kShown) {
    if (type != text_of(schema.at("type")) || !schema.contains(key)) continue;
    line += fmt::format("{}{}: {}", line.empty() ? "" : ", ", key, python_str(schema.at(key)));
  }
  return line;
}

std::string_view scalar_name(std::string_view type) { return type == "integer" ? "number" : type; }

std::string_view listed_type_name(std::string_view type) {
  if (type == "object") return "{}";
  if (type == "array") return "Array<any>";
  require(type == "string" || type == "number" || type == "integer" || type == "boolean" || type == "null");
  return scalar_name(type);
}

// An enum may declare one type, alone or with null.
std::string_view enum_type(const Schema& schema) {
  const Schema& type = member(schema, "type");
  if (!type.is_array()) return type.is_string() ? text_of(type) : std::string_view();
  if (type.size() == 1) return text_of(type.at(0));
  require(type.size() == 2);
  if (text_of(type.at(0)) == "null") return text_of(type.at(1));
  require(text_of(type.at(1)) == "null");
  return text_of(type.at(0));
}

std::string enum_member(const Schema& value, std::string_view type) {
  if (!value.is_null()) {
    require(type != "string" || value.is_string());
    require(type != "boolean" || value.is_boolean());
    require(type != "number" || value.is_number() || value.is_boolean());
    require(type != "integer" || value.is_number_integer() || value.is_boolean());
  }
  return value.is_string() ? fmt::format("\"{}\"", text_of(value)) : python_repr(value);
}

std::string_view reference_name(const Schema& schema) {
  const std::string_view target = text_of(schema.at("$ref"));
  return target == "#" ? "parameters" : target.substr(target.rfind('/') + 1);
}

// What one function's references point to. A definition must come before its first use.
struct Definitions {
  void visit_object(const Schema& schema) {
    for (const auto& [name, definition] : entries(schema, "$defs")) {
      if (by_name.insert_or_assign(name, &definition).second) names.emplace_back(name);
    }
    if (const Schema& others = member(schema, "additionalProperties"); others.is_object()) visit(others);
    for (const auto& [name, property] : entries(schema, "properties")) visit(property);
  }

  void visit(const Schema& schema) {
    const Kind kind = kind_of(schema);
    if (kind == Kind::kObject) visit_object(schema);
    if (kind == Kind::kArray) visit(item_schema(schema));
    if (kind == Kind::kAnyOf) {
      for (const Schema& choice : items_of(schema.at("anyOf"))) visit(choice);
    }
    if (kind != Kind::kReference) return;
    const std::string_view target = text_of(schema.at("$ref"));
    refers_to_root = refers_to_root || target == "#";
    const auto found = by_name.find(reference_name(schema));
    require(target == "#" || (target.starts_with("#/$defs/") && found != by_name.end() && found->second->is_object()));
  }

  std::vector<std::string_view> names;  // In the order found.
  std::map<std::string_view, const Schema*> by_name;
  bool refers_to_root = false;
};

class Writer {
 public:
  std::string write(const Schema& tools) && {
    put("# Tools\n\n## functions\nnamespace functions {\n");
    for (const Schema& tool : tools) function(tool.at("function"));
    put("}\n");
    return std::move(out_);
  }

 private:
  // The root's interface lists its fields by name alone, and has no index signature.
  enum class Layout : bool { kUsual, kRoot };

  void function(const Schema& declaration) {
    const Schema& parameters = member(declaration, "parameters");
    Definitions definitions;
    definitions.visit_object(parameters);
    const Definitions shown = definitions;
    if (shown.refers_to_root) {
      put("interface parameters ");
      object(parameters, 0, Layout::kRoot);
      put("\n");
    }
    for (const std::string_view name : shown.names) {
      const Schema& definition = *shown.by_name.at(name);
      require(definition.is_object());
      definitions.visit(definition);
      describe(definition, 0);
      put(fmt::format("interface {} ", name));
      type(definition, 0);
      put("\n");
    }
    describe(declaration, 0);
    put(fmt::format("type {} = (_: ", text_of(declaration.at("name"))));
    if (shown.refers_to_root) {
      put("parameters");
    } else {
      object(parameters, 0, Layout::kUsual);
    }
    put(") => any;\n");
  }

  void type(const Schema& schema, size_t depth) {
    switch (kind_of(schema)) {
      case Kind::kAny:
        return put("any");
      case Kind::kNull:
        return put("null");
      case Kind::kReference:
        return put(reference_name(schema));
      case Kind::kAnyOf:
        return alternatives(schema.at("anyOf"), [&](const Schema& choice) { type(choice, depth); });
      case Kind::kEnum:
        return alternatives(schema.at("enum"), [&, declared = enum_type(schema)](const Schema& value) {
          put(enum_member(value, declared));
        });
      case Kind::kTypeList:
        return alternatives(schema.at("type"), [&](const Schema& name) { put(listed_type_name(text_of(name))); });
      case Kind::kObject:
        return object(schema, depth, Layout::kUsual);
      case Kind::kArray:
        return array(item_schema(schema), depth);
      case Kind::kScalar:
        return put(scalar_name(text_of(schema.at("type"))));
    }
  }

  void alternatives(const Schema& list, const auto& write_one) {
    std::string_view separator;
    for (const Schema& item : items_of(list)) {
      put(std::exchange(separator, " | "));
      write_one(item);
    }
  }

  void array(const Schema& item, size_t depth) {
    put("Array<");
    if (description_of(item).empty() && constraints_of(item).empty()) {
      type(item, depth);
    } else {
      put("\n");
      annotate(item, depth + 1);
      indent(depth + 1);
      type(item, depth + 1);
      put("\n");
      indent(depth);
    }
    put(">");
  }

  void object(const Schema& schema, size_t depth, Layout layout) {
    std::vector<const Schema::object_t::value_type*> fields;
    for (const auto& entry : entries(schema, "properties")) fields.push_back(&entry);
    std::set<std::string_view> required;
    if (schema.contains("properties") && schema.contains("required")) {
      for (const Schema& name : items_of(schema.at("required"))) required.insert(text_of(name));
    }
    if (layout == Layout::kUsual) {
      std::ranges::stable_partition(fields, [&](const auto* entry) { return required.contains(entry->first); });
    }
    const Schema& others = member(schema, "additionalProperties");
    const bool has_signature = layout == Layout::kUsual && !others.is_null();
    if (fields.empty() && !has_signature) return put("{}");

    std::string_view separator = "{\n";
    for (const auto* entry : fields) {
      put(std::exchange(separator, ",\n"));
      field(entry->first, entry->second, required.contains(entry->first), depth + 1);
    }
    if (has_signature) {
      put(separator);
      index_signature(others, depth + 1);
    }
    put("\n");
    indent(depth);
    put("}");
  }

  void index_signature(const Schema& others, size_t depth) {
    indent(depth);
    put("[k: string]: ");
    if (kind_of(others) == Kind::kNull) return put("never");
    type(others, depth);
  }

  void field(std::string_view name, const Schema& schema, bool required, size_t depth) {
    annotate(schema, depth);
    if (const Schema& value = member(schema, "default"); !value.is_null()) {
      comment(
          "Default: " + (value.is_boolean() ? python_repr(value) : python_json(value, JsonSpacing::kAfterSeparators)),
          depth);
    }
    indent(depth);
    put(name);
    put(required ? ": " : "?: ");
    type(schema, depth);
  }

  void annotate(const Schema& schema, size_t depth) {
    describe(schema, depth);
    if (const std::string constraints = constraints_of(schema); !constraints.empty()) comment(constraints, depth);
  }

  void describe(const Schema& schema, size_t depth) {
    const std::string_view text = description_of(schema);
    for (size_t start = 0; !text.empty() && start <= text.size();) {
      const size_t end = std::min(text.find('\n', start), text.size());
      comment(text.substr(start, end - start), depth);
      start = end + 1;
    }
  }

  void comment(std::string_view line, size_t depth) {
    if (!line.empty()) {
      indent(depth);
      put("// ");
      put(line);
    }
    put("\n");
  }

  void indent(size_t depth) { out_.append(2 * depth, ' '); }

  void put(std::string_view text) {
    out_ += text;
    if (out_.size() > kMaxTextBytes) {
      throw RequestError("tools", fmt::format("tools takes more than {} MiB to declare", kMaxTextBytes >> 20));
    }
  }

  std::string out_;
};

}  // namespace

std::optional<std::string> typescript_tools(const Json& tools) {
  try {
    return Writer().write(tools);
  } catch (const NoForm&) {
    return std::nullopt;
  } catch (const Schema::exception&) {
    return std::nullopt;
  }
}

}  // namespace headrace
