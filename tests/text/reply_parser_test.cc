#include "text/reply_parser.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/json.h"
#include "text/detokenizer.h"
#include "text/tiny_tokenizer.h"

namespace headrace {

void PrintTo(const ReplyText& text, std::ostream* out) {  // NOLINT(readability-identifier-naming)
  *out << "reasoning `" << text.reasoning << "`, content `" << text.content << "`";
  for (const ToolCall& call : text.calls) *out << ", call " << call.index << " " << call.name << call.arguments;
}

namespace {

using enum ToolFormat;
using testing::StartsWith;

const std::vector<std::string> kMarkers{"<think>",
                                        "</think>",
                                        "<tool_call>",
                                        "</tool_call>",
                                        "<|tool_calls_section_begin|>",
                                        "<|tool_calls_section_end|>",
                                        "<|tool_call_begin|>",
                                        "<|tool_call_argument_begin|>",
                                        "<|tool_call_end|>",
                                        "<|open|>",
                                        "<|close|>",
                                        "<|sep|>",
                                        "<|python_start|>",
                                        "<|python_end|>",
                                        "<|header_start|>"};

// Bytes, and `markers` as tokens. Llama's are special, as in its own tokenizer.
Tokenizer make_tokenizer(const std::vector<std::string>& markers) {
  Json added = Json::array();
  for (const std::string& marker : markers) {
    added.push_back({{"id", 260 + added.size()}, {"content", marker}, {"special", marker.starts_with("<|py")}});
  }
  const TinyTokenizerFolder folder(Json{{"added_tokens", added}, {"post_processor", nullptr}}.dump());
  folder.write("tokenizer_config.json", "{}");
  return Tokenizer(folder.path());
}

const Tokenizer& marker_tokenizer() {
  static const Tokenizer tokenizer = make_tokenizer(kMarkers);
  return tokenizer;
}

// In an output, this stands for a `<` that is plain text and so begins no token.
constexpr char kPlain = '\x02';

std::vector<Token> encode(std::string_view output, const Tokenizer& tokenizer = marker_tokenizer()) {
  std::vector<Token> tokens = tokenizer.encode(output, AddSpecialTokens::kNo);
  std::ranges::replace(tokens, Token{kPlain}, Token{'<'});
  return tokens;
}

ReasoningFormat reasoning_of(ToolFormat format) {
  if (format == kKimiK3) return ReasoningFormat::kKimiK3;
  return format == kKimiK2 ? ReasoningFormat::kKimiK2 : ReasoningFormat::kQwen3;
}

struct Setting {
  ToolFormat format;
  const Tokenizer* tokenizer = &marker_tokenizer();
  bool cut = false;
  std::vector<std::string> stop;
  std::mt19937* chunks = nullptr;  // Withholds the text from the parser for random stretches.
};

ReplyText parse(std::span<const Token> tokens, const Setting& run) {
  static const ToolSet kTools{{"run", {{"text", ""}, {"maybe", "nN"}, {"data", std::string(kAnyLiteral)}}},
                              {"idle", {}}};
  const ReplyFormat format(*run.tokenizer, reasoning_of(run.format), run.format);
  Detokenizer detokenizer(*run.tokenizer, {.stop = std::make_shared<StopStrings>(run.stop)});
  ReplyParser parser(format, kTools, Place::kStart);
  ReplyText text;
  std::string withheld;
  for (size_t index = 0; index < tokens.size() && !detokenizer.stopped_by(); ++index) {
    withheld += detokenizer.push(tokens[index]);
    const bool releases = run.chunks == nullptr || (*run.chunks)() % 8 == 0;
    text.append(parser.push(tokens[index], releases ? std::exchange(withheld, {}) : "", detokenizer.length()));
  }
  text.append(parser.finish(withheld + detokenizer.finish(), run.cut));
  return text;
}

ReplyText parse(ToolFormat format, std::string_view output) { return parse(encode(output), {format}); }

ReplyText one_call(const std::string& arguments) { return {.calls = {{0, "run", arguments}}}; }

std::string as_text(std::string text) {
  std::ranges::replace(text, '<', kPlain);
  return text;
}

std::string bare(const Json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

std::string python(const Json& value) {
  if (value.is_null()) return "None";
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  if (!value.is_structured()) return value.dump();
  std::string items;
  for (const auto& [key, item] : value.items())
    items += (value.is_object() ? "'" + key + "': " : "") + python(item) + ", ";
  return value.is_object() ? "{" + items + "}" : "[" + items + "]";
}

std::string render_parameter(ToolFormat format, const std::string& key, const Json& value) {
  if (format == kQwen3Xml) return fmt::format("<parameter={}>\n{}\n</parameter>\n", key, bare(value));
  if (format == kLlama4Pythonic) return fmt::format("{}={}, ", key, python(value));
  return fmt::format(R"(<|open|>argument key="{}" type="{}"<|sep|>{}<|close|>argument<|sep|>)", key, value.type_name(),
                     as_text(bare(value)));
}

// As the model's own template writes a call. Kimi's markers are text in a value, and the others are tokens even there.
std::string render_call(ToolFormat format, const ToolCall& call) {
  const Json arguments = Json::parse(call.arguments);
  std::string parameters;
  for (const auto& [key, value] : arguments.items()) parameters += render_parameter(format, key, value);
  switch (format) {
    case kHermes:
      return fmt::format("\n<tool_call>\n{{\"name\": \"{}\", \"arguments\": {}}}\n</tool_call>", call.name,
                         call.arguments);
    case kQwen3Xml:
      return fmt::format("\n<tool_call>\n<function={}>\n{}</function>\n</tool_call>", call.name, parameters);
    case kKimiK2:
      return fmt::format("<|tool_call_begin|>functions.{}:{}<|tool_call_argument_begin|>{}<|tool_call_end|>", call.name,
                         call.index, as_text(call.arguments));
    case kKimiK3:
      return fmt::format(R"(<|open|>call tool="{}" index="{}"<|sep|>{}<|close|>call<|sep|>)", call.name, call.index + 1,
                         parameters);
    case kLlama4Json:
      return fmt::format(R"({{"name": "{}", "parameters": {}}})", call.name, call.arguments);
    default:
      return fmt::format("{}{}({})", call.index > 0 ? ", " : "", call.name, parameters);
  }
}

std::string render(ToolFormat format, const ReplyText& reply) {
  std::string calls;
  for (const ToolCall& call : reply.calls) calls += render_call(format, call);
  switch (format) {
    case kKimiK2:
      return fmt::format("<think>{}</think>{}<|tool_calls_section_begin|>{}<|tool_calls_section_end|>", reply.reasoning,
                         reply.content, calls);
    case kKimiK3:
      return fmt::format(
          "<|open|>think<|sep|>{}<|close|>think<|sep|><|open|>response<|sep|>{}<|close|>response<|sep|>"
          "<|open|>tools<|sep|>{}<|close|>tools<|sep|><|close|>message<|sep|>",
          reply.reasoning, reply.content, calls);
    case kLlama4Json:
      return fmt::format("<think>{}</think><|python_start|>{}<|python_end|>{}", reply.reasoning, calls, reply.content);
    case kLlama4Pythonic:
      return fmt::format("<think>{}</think>[{}]{}", reply.reasoning, calls, reply.content);
    default:
      return fmt::format("<think>\n{}\n</think>\n\n{}{}", reply.reasoning, reply.content, calls);
  }
}

std::string random_text(std::mt19937& random, bool with_markers) {
  static const std::vector<std::string> kPieces{"a",
                                                "é",
                                                "🌊",
                                                " ",
                                                "\n",
                                                "\"",
                                                "'",
                                                "\\",
                                                "{",
                                                "}",
                                                "]",
                                                ")",
                                                ",",
                                                "<",
                                                "\x01",
                                                "12",
                                                "true",
                                                "&amp;",
                                                "</parameter>.",
                                                "<parameter=x>",
                                                "</function>",
                                                "<function="};
  std::string text;
  for (size_t count = random() % 7; count > 0; --count) {
    const auto& source = with_markers && random() % 3 == 0 ? kMarkers : kPieces;
    const std::string& piece = source[random() % source.size()];
    if (!piece.starts_with("<|py")) text += piece;  // A special token has no text.
  }
  return text;
}

ReplyText random_reply(std::mt19937& random) {
  ReplyText reply{.reasoning = "R" + random_text(random, false) + ".",
                  .content = "C" + random_text(random, false) + "."};
  for (size_t index = 0, count = 1 + random() % 3; index < count; ++index) {
    const Json data = Json::array({-1.5, true, nullptr, {{"key", random_text(random, true)}}, Json::array()});
    const Json arguments{{"text", random_text(random, true)},
                         {"data", random() % 2 == 0 ? data : data[random() % data.size()]},
                         {"maybe", random() % 2 == 0 ? Json() : Json("n" + random_text(random, true))}};
    reply.calls.push_back(random() % 5 == 0 ? ToolCall{index, "idle", "{}"} : ToolCall{index, "run", arguments.dump()});
  }
  return reply;
}

void expect_prefix(const ReplyText& part, const ReplyText& whole) {
  // A cut may split a character, or leave the white space before a tag.
  const auto settled = [](const std::string& text) {
    const std::string whole_characters = boost::replace_all_copy(text, "\uFFFD", "");
    return whole_characters.substr(0, whole_characters.find_last_not_of('\n') + 1);
  };
  EXPECT_THAT(whole.reasoning, StartsWith(settled(part.reasoning)));
  EXPECT_THAT(whole.content, StartsWith(settled(part.content)));
  ASSERT_LE(part.calls.size(), whole.calls.size());
  for (const ToolCall& call : part.calls) {
    EXPECT_EQ(call.name, whole.calls[call.index].name);
    EXPECT_THAT(whole.calls[call.index].arguments, StartsWith(settled(call.arguments)));
  }
}

class EveryFormat : public testing::TestWithParam<ToolFormat> {};
INSTANTIATE_TEST_SUITE_P(ReplyParser, EveryFormat,
                         testing::Values(kHermes, kKimiK2, kKimiK3, kLlama4Json, kLlama4Pythonic, kQwen3Xml));

TEST_P(EveryFormat, RepliesSurviveRenderingAndParsingInAnyChunks) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const ReplyText reply = random_reply(random);
    const std::string output = render(GetParam(), reply);
    ASSERT_EQ(parse(GetParam(), output), reply) << output;
    ASSERT_EQ(parse(encode(output), {.format = GetParam(), .chunks = &random}), reply) << output;
  }
}

TEST_P(EveryFormat, EveryCutIsAPrefixWithoutMarkup) {
  std::mt19937 random(2);
  for (int round = 0; round < 10 && !HasFailure(); ++round) {
    const ReplyText reply = random_reply(random);
    const std::vector<Token> tokens = encode(render(GetParam(), reply));
    for (size_t length = 0; length <= tokens.size() && !HasFailure(); ++length) {
      const auto kept = std::span(tokens).first(length);
      const ReplyText cut = parse(kept, {.format = GetParam(), .cut = true});
      expect_prefix(cut, reply);
      EXPECT_EQ(parse(kept, {.format = GetParam(), .cut = true, .chunks = &random}), cut);
    }
  }
}

TEST_P(EveryFormat, ADamagedOutputHasOneResultInAnyChunks) {
  std::mt19937 random(3);
  for (int round = 0; round < 500; ++round) {
    std::vector<Token> tokens = encode(render(GetParam(), random_reply(random)));
    for (int count = 0; count < 4; ++count)
      std::swap(tokens[random() % tokens.size()], tokens[random() % tokens.size()]);
    ASSERT_EQ(parse(tokens, {.format = GetParam(), .chunks = &random}), parse(tokens, {GetParam()}));
  }
}

TEST_P(EveryFormat, LongArgumentsGoOutAsTheyGrow) {
  const std::string text(5000, 'n');
  const std::vector<Token> tokens = encode(render(GetParam(), one_call(Json{{"maybe", text}}.dump())));
  const ReplyText half = parse(std::span(tokens).first(2500), {.format = GetParam(), .cut = true});
  ASSERT_EQ(half.calls.size(), 1);
  EXPECT_THAT(half.calls[0].arguments, StartsWith(R"({"maybe":")" + text.substr(0, 2300)));
}

TEST(ReplyParser, AMarkerIsItsTokenOrElseItsSpelling) {
  const std::string call = R"(<tool_call>{"name": "run", "arguments": {}}</tool_call>)";
  EXPECT_EQ(parse(kHermes, as_text(call)), ReplyText{.content = call});
  const Tokenizer bytes_only = make_tokenizer({});
  EXPECT_EQ(parse(byte_tokens(call), {kHermes, &bytes_only}), one_call("{}"));
  EXPECT_EQ(parse(byte_tokens("a <tool_"), {kHermes, &bytes_only, true}), ReplyText{.content = "a"});
  EXPECT_EQ(parse(byte_tokens("a <"), {kHermes, &bytes_only}), ReplyText{.content = "a <"});
}

TEST(ReplyParser, StopStringsSeeMarkers) {
  const auto tokens = encode(R"(<think>a</think><tool_call>{"name": "run", "arguments": {}}</tool_call>b)");
  EXPECT_EQ(parse(tokens, {.format = kHermes, .stop = {"think><tool"}}), ReplyText{.reasoning = "a"});
  EXPECT_EQ(parse(tokens, {.format = kHermes, .stop = {"a</think><tool_call>!", "</tool_call>"}}),
            (ReplyText{.reasoning = "a", .calls = {{0, "run", "{}"}}}));
}

TEST(ReplyParser, ACallEndsTheReasoning) {
  const ReplyText expected{.reasoning = "a", .calls = {{0, "run", "{}"}}};
  for (const ToolFormat format : {kHermes, kQwen3Xml, kKimiK2}) {
    EXPECT_EQ(parse(format, "<think>a" + render_call(format, expected.calls[0])), expected);
  }
}

TEST(ReplyParser, WhatOnlyResemblesACallIsContent) {
  for (const auto& [format, output] :
       std::vector<std::pair<ToolFormat, std::string>>{{kHermes, "Write <tool_call> first.\n"},
                                                       {kHermes, R"(<tool_call>{"a": 1}</tool_call>)"},
                                                       {kLlama4Json, R"({"name": "Ada", "age": 36})"},
                                                       {kLlama4Json, R"( {"answer": 4})"},
                                                       {kLlama4Json, R"({"name")"},
                                                       {kLlama4Pythonic, "[1, 2]"},
                                                       {kLlama4Pythonic, "[walk(far=True)]"},
                                                       {kLlama4Pythonic, "[run](link)"}}) {
    EXPECT_EQ(parse(format, output), ReplyText{.content = output});
  }
}

TEST(ReplyParser, JsonCallsInOtherShapes) {
  for (const std::string body :
       {R"({"arguments": {"a": 1e2}, "name": "run"})", R"({"name": "run", "arguments": {"a": 1e2})",
        R"({"type": "function", "name": "run", "arguments": "{\"a\": 1e2}"})"}) {
    EXPECT_EQ(parse(kHermes, "<tool_call>" + body + "</tool_call>"), one_call(R"({"a": 1e2})"));
  }
  EXPECT_EQ(parse(kHermes, R"(<tool_call>{"name": "run"}</tool_call>)"), one_call("{}"));
}

TEST(ReplyParser, BareValuesTakeTheirTypes) {
  EXPECT_EQ(parse(kQwen3Xml,
                  "<tool_call><function=run><parameter=text>True</parameter><parameter=data>\nTrue\n</parameter>"
                  "<parameter=maybe>None</parameter><parameter=other>\n\n1\n\n</parameter></function>"),
            one_call(R"({"text":"True","data":true,"maybe":null,"other":"\n1\n"})"));
  const auto k3_call = [](const std::string& body) {
    return parse(kKimiK3, R"(<|open|>call tool="run"<|sep|>)" + body + "<|close|>call<|sep|>");
  };
  EXPECT_EQ(k3_call(R"(<|open|>argument key="&quot;&amp;quot;" type="array"<|sep|>[1,<|close|>argument<|sep|>)"),
            one_call(R"({"\"&quot;":"[1,"})"));
  EXPECT_EQ(k3_call(R"(<|open|>json type="object"<|sep|>{"a": 1}<|close|>json<|sep|>)"), one_call(R"({"a": 1})"));
}

TEST(ReplyParser, PythonLiterals) {
  EXPECT_EQ(
      parse(kLlama4Pythonic, R"([run(a='it\'s', b='''x''y''', c='', d=(1, -2.5), e={1: '\x41\101\0\d\U0001F30A'})])"),
      one_call(R"({"a":"it's","b":"x''y","c":"","d":[1,-2.5],"e":{"1":"\u0041\u0041\u0000\\d\ud83c\udf0a"}})"));
}

TEST(ReplyFormat, ThePromptsLastTurnMayOpenTheReasoning) {
  const ReplyFormat qwen(marker_tokenizer(), ReasoningFormat::kQwen3, std::nullopt);
  EXPECT_EQ(qwen.start_after(encode("<|header_start|><think>\n")), Place::kReasoning);
  EXPECT_EQ(qwen.start_after(encode("<|header_start|><think>\n\n</think>\n\n")), Place::kStart);
  EXPECT_EQ(qwen.start_after(encode("What is <think>?<|header_start|>")), Place::kStart);
  const ReplyFormat k3(marker_tokenizer(), ReasoningFormat::kKimiK3, std::nullopt);
  EXPECT_EQ(k3.start_after(encode("<|open|>message<|sep|><|open|>think<|sep|>")), Place::kReasoning);
  EXPECT_EQ(k3.start_after(encode("<|open|>message<|sep|><|open|>response<|sep|>")), Place::kStart);
}

TEST(ReplyFormat, ComesFromTheCheckpointUnlessItIsGiven) {
  const Tokenizer plain = make_tokenizer({});
  const auto choose = [](FormatChoice given, const Tokenizer& tokenizer, std::string_view chat_template) {
    const FormatChoice choice = choose_formats(given, tokenizer, chat_template);
    return std::pair(choice.tools, *choice.reasoning);
  };
  using testing::Pair;
  EXPECT_THAT(choose({}, plain, "{{ messages }}"), Pair(std::nullopt, ReasoningFormat::kNone));
  EXPECT_THAT(choose({}, plain, R"(<think><tool_call>{\"name\")"), Pair(kHermes, ReasoningFormat::kQwen3));
  EXPECT_THAT(choose({}, plain, "<tool_call><parameter="), Pair(kQwen3Xml, ReasoningFormat::kNone));
  EXPECT_THAT(choose({}, plain, "<think><|tool_call_argument_begin|>"), Pair(kKimiK2, ReasoningFormat::kKimiK2));
  EXPECT_THAT(choose({}, marker_tokenizer(), ""), Pair(kKimiK3, ReasoningFormat::kKimiK3));
  EXPECT_THAT(choose({}, make_tokenizer({"<|python_start|>", "<|header_start|>"}), ""),
              Pair(kLlama4Pythonic, ReasoningFormat::kNone));
  EXPECT_THAT(choose({kHermes}, plain, "<tool_call><parameter="), Pair(kHermes, ReasoningFormat::kNone));
  EXPECT_THROW(choose({kHermes, ReasoningFormat::kKimiK3}, plain, ""), SetupError);
}

}  // namespace
}  // namespace headrace
