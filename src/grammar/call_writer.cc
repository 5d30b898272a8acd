#include "grammar/call_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <cctype>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "core/overloaded.h"
#include "grammar/grammar_error.h"
#include "grammar/value_writer.h"

namespace headrace {
namespace {

using enum ToolFormat;

constexpr std::string_view kNumberStarts = "-0123456789";

// Formats without escapes can hold only so much in a name or a key.
Expression bare_name(std::string_view name, bool (*fits)(unsigned char)) {
  if (!name.empty() && std::ranges::all_of(name, fits)) return literal(name);
  throw GrammarError(fmt::format("has the name `{:.200}`, which this model's form of calls cannot write", name));
}

bool fits_tag(unsigned char byte) { return byte > ' ' && byte != '<' && byte != '>'; }
bool fits_tag_with_spaces(unsigned char byte) { return byte == ' ' || fits_tag(byte); }
bool fits_python(unsigned char byte) { return std::isalnum(byte) != 0 || byte == '_' || byte == '.' || byte == '-'; }

Expression k3_attribute(std::string_view text) {
  std::string escaped = boost::replace_all_copy(std::string(text), "&", "&amp;");
  return literal(boost::replace_all_copy(escaped, "\"", "&quot;"));
}

std::string_view type_of(const Option& option) {
  return std::visit(
      Overloaded{[](const ConstantOption& constant) { return constant.value->type_name(); },
                 [](const NumberOption&) { return "number"; }, [](const StringOption&) { return "string"; },
                 [](const ArrayOption&) { return "array"; }, [](const ObjectOption&) { return "object"; }},
      option);
}

// The first bytes of a value that is not a string, as JSON or as Python prints it.
std::string starts_of(const Option& option) {
  const ConstantOption* constant = std::get_if<ConstantOption>(&option);
  if (constant == nullptr)
    return std::string(type_of(option) == "number" ? kNumberStarts : type_of(option) == "array" ? "[" : "{");
  const char first = constant->value->dump().front();
  return {first, static_cast<char>(std::toupper(first))};
}

// Whether the option allows every JSON value that starts as it does.
bool takes_all_with_its_start(const Option& option) {
  const NumberOption* number = std::get_if<NumberOption>(&option);
  return type_of(option) == "null" || type_of(option) == "boolean" || (number != nullptr && number->is_any);
}

class CallWriter {
 public:
  CallWriter(ToolFormat format, const std::vector<ValueShape>& shapes, Strictness strictness, Ebnf& ebnf)
      : format_(format),
        shapes_(shapes),
        strictness_(strictness),
        ebnf_(ebnf),
        values_(shapes, {.is_python = format == kLlama4Pythonic, .required_first = true}, ebnf) {
    for (const Option& option : shapes.front().options) {
      if (const ObjectOption* record = std::get_if<ObjectOption>(&option)) records_.push_back(record);
    }
    if (records_.empty()) throw GrammarError("must have parameters of the type `object`");
  }

  CallRule write(std::string_view name) {
    if (format_ == kQwen3Xml) find_literal_starts();
    std::vector<Expression> ways;
    ways.reserve(records_.size());
    for (const ObjectOption* record : records_) ways.push_back(arguments(*record));
    return {ebnf_.rule(call(name, either(ways))), std::move(parameters_)};
  }

 private:
  Expression call(std::string_view name, const Expression& arguments) const {
    const auto in_json = [&](std::string_view key) {
      return fmt::format(R"({} {} "}}")", literal(fmt::format(R"({{"name": {}, "{}": )", Json(name).dump(), key)),
                         arguments);
    };
    switch (format_) {
      case kHermes:
        return fmt::format("{} {} {}", ebnf_.markup("<tool_call>\n"), in_json("arguments"),
                           ebnf_.markup("\n</tool_call>"));
      case kLlama4Json:
        return in_json("parameters");
      case kLlama4Pythonic:
        return fmt::format(R"({} "(" {})", bare_name(name, fits_python), arguments);
      case kQwen3Xml:
        return fmt::format(R"({} {} ">\n" {})", ebnf_.markup("<tool_call>\n<function="), bare_name(name, fits_tag),
                           arguments);
      case kKimiK2:
        return fmt::format(R"({} {} ":" [0-9]{{1,6}} {} {} {})", ebnf_.markup("<|tool_call_begin|>functions."),
                           bare_name(name, fits_tag), ebnf_.markup("<|tool_call_argument_begin|>"), arguments,
                           ebnf_.markup("<|tool_call_end|>"));
      case kKimiK3:
        break;
    }
    return fmt::format(R"({} {} "\" index=\"" [1-9] [0-9]{{0,3}} {} {})", ebnf_.markup(R"(<|open|>call tool=")"),
                       k3_attribute(name), ebnf_.markup(R"("<|sep|>)"), arguments);
  }

  Expression arguments(const ObjectOption& record) {
    if (format_ == kHermes || format_ == kKimiK2 || format_ == kLlama4Json) return values_.value(record);
    MemberForm form = format_ == kLlama4Pythonic ? python_form(record)
                      : format_ == kKimiK3       ? k3_form(record)
                                                 : xml_form(record);
    if (record.others && !form.other && record.others->count.least > 0) {
      throw GrammarError("asks for parameters that it does not name, which this model's form of calls cannot write");
    }
    return values_.members(record, form);
  }

  // Nothing if there can be no other key, or the schema says more of one than that it is a string.
  std::optional<Expression> other_key(const ObjectOption& record) {
    if (!record.others) return std::nullopt;
    const StringOption* text = std::get_if<StringOption>(&shapes_[record.others->keys].options.front());
    if (text == nullptr || text->pattern || text->characters.least > 1 || text->characters.most) return std::nullopt;
    return record.members.empty() && format_ != kLlama4Pythonic ? ebnf_.rule(character_but("<>\"&\n") + "+")
                                                                : values_.other_key(record);
  }

  // run(cmd="make", jobs=4)
  MemberForm python_form(const ObjectOption& record) {
    const auto pair = [this](const Expression& key, ShapeId shape) { return key + R"( "=" )" + values_.value(shape); };
    MemberForm form{.has_commas = true, .end = literal(")"), .declared = [pair](const Member& member) {
                      return pair(bare_name(member.key, fits_python), member.value);
                    }};
    if (const auto key = other_key(record)) form.other = pair(*key, record.others->values);
    return form;
  }

  // <|open|>argument key="cmd" type="string"<|sep|>make<|close|>argument<|sep|>
  MemberForm k3_form(const ObjectOption& record) {
    const auto element = [this](const Expression& key, ShapeId shape) {
      const StringForm form{.end_kind = StringEnd::kMarker, .end = ebnf_.markup("<|close|>argument<|sep|>")};
      std::vector<Expression> ways;
      for (const Option& option : shapes_[shape].options) {
        ways.push_back(ebnf_.markup(fmt::format(R"({}"<|sep|>)", type_of(option))) + " " + bare_value(option, form));
      }
      return fmt::format(R"({} {} "\" type=\"" {})", ebnf_.markup(R"(<|open|>argument key=")"), key, either(ways));
    };
    MemberForm form{.end = ebnf_.markup("<|close|>call<|sep|>"), .declared = [element](const Member& member) {
                      return element(k3_attribute(member.key), member.value);
                    }};
    if (const auto key = other_key(record)) form.other = element(*key, record.others->values);
    return form;
  }

  // <parameter=cmd>\nmake\n</parameter>\n
  MemberForm xml_form(const ObjectOption& record) {
    const auto element = [](const Expression& key, const std::vector<Expression>& ways) {
      return fmt::format(R"("<parameter=" {} ">\n" {} "\n")", key, either(ways));
    };
    MemberForm form{.end = ebnf_.markup("</function>\n</tool_call>"),
                    .declared = [this, element](const Member& member) {
                      std::vector<Expression> ways;
                      for (const Option& option : shapes_[member.value].options) {
                        add_xml_value(option, reserved_starts_[member.key], ways);
                      }
                      return element(bare_name(member.key, fits_tag_with_spaces), ways);
                    }};
    // The parser reads a parameter that it does not know as a string.
    if (const auto key = records_.size() == 1 ? other_key(record) : std::nullopt) {
      std::vector<Expression> ways;
      for (const Option& option : shapes_[record.others->values].options) {
        if (type_of(option) == "string") add_xml_value(option, "", ways);
      }
      if (!ways.empty()) form.other = element(*key, ways);
    }
    return form;
  }

  // The format has no types, so the parser tells a string from other values by its first byte. No string may then begin
  // as a value would that the schema does not allow.
  void find_literal_starts() {
    for (const ObjectOption* record : records_) {
      for (const Member& member : record->members) {
        const ValueShape& shape = shapes_[member.value];
        for (const Option& option : shape.options) {
          if (type_of(option) == "string") continue;
          parameters_[member.key] += starts_of(option);
          const bool is_harmless = records_.size() == 1 && (shape.is_any || takes_all_with_its_start(option));
          if (!is_harmless) reserved_starts_[member.key] += starts_of(option);
        }
      }
    }
  }

  void add_xml_value(const Option& option, const std::string& reserved_starts, std::vector<Expression>& ways) {
    const StringOption* text = std::get_if<StringOption>(&option);
    const ConstantOption* constant = std::get_if<ConstantOption>(&option);
    const bool is_ambiguous = text != nullptr ? text->pattern && !reserved_starts.empty()
                                              : constant != nullptr && constant->value->is_string() &&
                                                    spells_reserved(*constant->value, reserved_starts);
    if (is_ambiguous && strictness_ == Strictness::kRefuse) {
      throw GrammarError("has a string that this model's form of calls cannot tell from another type");
    }

    StringForm form{
        .end_kind = StringEnd::kAngle, .end = ebnf_.markup("\n</parameter>"), .forbidden_first = reserved_starts};
    if (text != nullptr && !text->pattern) set_xml_text_form(text->characters, form);
    ways.push_back(bare_value(option, form));
    if (constant != nullptr && (constant->value->is_null() || constant->value->is_boolean())) {
      ways.push_back(ValueWriter(shapes_, {.is_python = true}, ebnf_).value(option) + " " + form.end);
    }
  }

  static bool spells_reserved(const Json& constant, std::string_view reserved_starts) {
    const auto& text = constant.get_ref<const std::string&>();
    return (reserved_starts.contains(text[0]) && !as_json_literal(text).empty()) || text.contains("</parameter>");
  }

  // Only a `<` surely ends a value, so characters that are counted cannot be one. The newline before it is no part of
  // the value, but the meter counts it, so a value that is full does without.
  void set_xml_text_form(const Count& characters, StringForm& form) {
    constexpr std::array<std::string_view, 1> kEnd{"/parameter>"};
    form.free_rest = ebnf_.free_text(kEnd) + " " + form.end;
    if (characters.most || characters.least > 1) form.forbidden = "<";
    if (!characters.most) return;
    form.end = R"("\n"? )" + ebnf_.markup("</parameter>");
    form.forbidden_first += '\n';
    form.forbidden_last = "\n";
  }

  // With the form's end.
  Expression bare_value(const Option& option, const StringForm& form) {
    if (const StringOption* text = std::get_if<StringOption>(&option)) return values_.characters(*text, form);
    const bool is_string = type_of(option) == "string";
    return (is_string ? literal(std::get<ConstantOption>(option).value->get_ref<const std::string&>())
                      : values_.value(option)) +
           " " + form.end;
  }

  ToolFormat format_;
  const std::vector<ValueShape>& shapes_;
  Strictness strictness_;
  Ebnf& ebnf_;
  ValueWriter values_;
  std::vector<const ObjectOption*> records_;
  ToolParameters parameters_;
  ToolParameters reserved_starts_;
};

}  // namespace

CallRule write_call(ToolFormat format, std::string_view name, const std::vector<ValueShape>& shapes,
                    Strictness strictness, Ebnf& ebnf) {
  return CallWriter(format, shapes, strictness, ebnf).write(name);
}

Expression write_calls(ToolFormat format, const Expression& call, bool parallel, Ebnf& ebnf) {
  const auto run = [&](std::string_view opening, std::string_view separator, std::string_view closing) {
    const Expression more = parallel ? fmt::format("({} {})*", literal(separator), call) : "";
    return fmt::format("{} {} {} {}", ebnf.markup(opening), call, more, ebnf.markup(closing));
  };
  const auto maybe_wrapped = [&](const Expression& calls) {
    return fmt::format("({1} | {0} {1} {2})", ebnf.markup("<|python_start|>"), ebnf.rule(calls),
                       ebnf.markup("<|python_end|>"));
  };
  switch (format) {
    case kKimiK2:
      return run("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>");
    case kKimiK3:
      return run("<|close|>response<|sep|><|open|>tools<|sep|>", "", "<|close|>tools<|sep|><|close|>message<|sep|>");
    case kLlama4Json:
      return maybe_wrapped(run("", "; ", ""));
    case kLlama4Pythonic:
      return maybe_wrapped(run("[", ", ", "]"));
    case kHermes:
    case kQwen3Xml:
      break;
  }
  return run("", "\n", "");
}

std::vector<std::string_view> call_openings(ToolFormat format) {
  switch (format) {
    case kKimiK2:
      return {"<|tool_calls_section_begin|>", "<|tool_call_begin|>"};
    case kKimiK3:
      return {"<|open|>", "<|close|>"};
    case kLlama4Json:
    case kLlama4Pythonic:
      return {"<|python_start|>"};
    case kHermes:
    case kQwen3Xml:
      break;
  }
  return {"<tool_call>"};
}

Expression write_content_without_calls(ToolFormat format, std::vector<std::string_view> excluded, Ebnf& ebnf) {
  excluded.append_range(call_openings(format));
  Expression text = ebnf.free_text(excluded);
  if (format != kLlama4Json && format != kLlama4Pythonic) return text;
  // No marker announces these calls, so content must not begin as one does.
  return maybe(character_but(format == kLlama4Json ? " \t\r\n<{" : " \t\r\n<[") + " " + text);
}

}  // namespace headrace
