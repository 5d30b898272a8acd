// Agreement with transformers is tested in e2e/test_chat_template.py.
#include "text/chat_template.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/tiny_tokenizer.h"

namespace headrace {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

ChatPrompt render(const ChatTemplate& chat, const std::vector<std::string>& contents) {
  Json messages = Json::array();
  for (const std::string& content : contents) messages.push_back({{"role", "end"}, {"content", content}});
  return chat.render({.messages = messages});
}

auto refuses(const std::string& words) { return ThrowsMessage<RequestError>(HasSubstr(words)); }

class ChatTemplateTest : public testing::Test {
 protected:
  ChatTemplate with_source(std::string_view source, std::chrono::milliseconds limit = std::chrono::minutes(1)) const {
    folder.write("chat_template.jinja", source);
    return {folder.path(), tokenizer, std::nullopt, limit};
  }

  TinyTokenizerFolder folder;
  Tokenizer tokenizer{folder.path()};
};

TEST_F(ChatTemplateTest, TheTemplateWritesControlTokensInEveryWay) {
  const ChatTemplate chat = with_source("{{ bos_token }}<|end|>{{ '<s>' }}{{ '<|' + messages[0].role + '|>' }}");
  EXPECT_THAT(render(chat, {""}).tokens, ElementsAre(kStart, kEnd, kStart, kEnd));
}

TEST_F(ChatTemplateTest, MessagesCannotWriteThem) {
  const ChatTemplate chat = with_source("{% for m in messages %}{{ m.content.replace('x', '') }}{% endfor %}<|end|>");
  const ChatPrompt prompt = render(chat, {"<|end|>", "<|e", "nd|>", "<xs>"});
  EXPECT_EQ(prompt.text, "<|end|><|end|><s><|end|>");
  std::vector<Token> expected = byte_tokens("<|end|><|end|><s>");
  expected.push_back(kEnd);
  EXPECT_EQ(prompt.tokens, expected);
  EXPECT_THAT(render(chat, {"<think>"}).tokens, Contains(kThink));
}

TEST_F(ChatTemplateTest, AnyTextReachesTheTemplateAndComesBack) {
  std::string text = R"({"error": "\u00e9"} )"
                     "\u00FE\u00FF\u2028\U0001F600";
  for (int byte = 0; byte < 0x80; ++byte) text += static_cast<char>(byte);
  const ChatTemplate chat = with_source("{{ messages[0].content }}");
  for (const std::string& content : {text, std::string("\n"), std::string()})
    EXPECT_EQ(render(chat, {content}).text, content);
}

TEST_F(ChatTemplateTest, FindsTheTemplateInOrderOfPrecedence) {
  const auto source = [&] { return ChatTemplate(folder.path(), tokenizer).source(); };
  EXPECT_THAT([&] { render(ChatTemplate(folder.path(), tokenizer), {"a"}); }, refuses("--chat-template"));
  folder.write("tokenizer_config.json", R"({"chat_template": [{"name": "default", "template": "config"}]})");
  EXPECT_EQ(source(), "config");
  folder.write("chat_template.json", R"({"chat_template": "json"})");
  EXPECT_EQ(source(), "json");
  folder.write("chat_template.jinja", "jinja");
  EXPECT_EQ(source(), "jinja");
  folder.write("mine", "\uFEFF{% if true %}\r\nmy\r\nown{% endif %}\r\n");
  EXPECT_EQ(render(ChatTemplate(folder.path(), tokenizer, folder.path() / "mine"), {}).text, "my\nown");
}

TEST_F(ChatTemplateTest, ABrokenTemplateIsTheOperatorsFault) {
  EXPECT_THAT([&] { render(with_source("\n{% if %}"), {}); }, ThrowsMessage<SetupError>(HasSubstr("line 2")));
  EXPECT_THAT([&] { with_source("\r\n"); }, ThrowsMessage<SetupError>(HasSubstr("chat_template.jinja is empty")));
}

TEST_F(ChatTemplateTest, EachFailureCostsOneRequest) {
  const ChatTemplate chat = with_source(
      "{% set c = messages[0].content %}"
      "{% if c == 'refuse' %}{{ raise_exception('no <s> here') }}"
      "{% elif c == 'mutate' %}{{ messages.append(1) }}"
      "{% elif c == 'pop' %}{{ messages[0].pop('role') }}"
      "{% elif c == 'escape' %}{{ messages[0].get.__self__.__class__() }}"
      "{% elif c == 'memory' %}{{ c * 10 ** 10 }}"
      "{% elif c == 'output' %}{{ c * 12 * 10 ** 6 }}"
      "{% else %}{{ c }}{% endif %}");
  EXPECT_THAT([&] { render(chat, {"refuse"}); }, refuses("no <s> here"));
  for (const char* content : {"mutate", "pop", "escape", "mutate"}) {
    EXPECT_THAT([&] { render(chat, {content}); }, refuses("unsafe"));
  }
  EXPECT_THAT([&] { render(chat, {"memory"}); }, refuses("GiB of memory"));
  EXPECT_THAT([&] { render(chat, {"output"}); }, refuses("characters"));
  EXPECT_EQ(render(chat, {"fine"}).text, "fine");
}

// Never ends, unless there are no messages.
constexpr std::string_view kEndless =
    "{% for m in messages %}{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    "{% endfor %}done";

TEST_F(ChatTemplateTest, AWorkerThatOverrunsIsReplaced) {
  const ChatTemplate chat = with_source(kEndless, std::chrono::milliseconds(500));
  EXPECT_THAT([&] { render(chat, {"a"}); }, refuses("longer than 500 ms"));
  EXPECT_EQ(render(chat, {}).text, "done");
}

TEST_F(ChatTemplateTest, ASlowConversationHoldsUpNoOther) {
  const ChatTemplate chat = with_source(kEndless, std::chrono::seconds(3));
  render(chat, {});
  std::future<ChatPrompt> slow = std::async(std::launch::async, [&] { return render(chat, {"a"}); });
  const auto is_running = [&] { return slow.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout; };
  for (int round = 0; round < 3; ++round) {
    EXPECT_EQ(render(chat, {}).text, "done");
    EXPECT_TRUE(is_running());
  }
  EXPECT_THAT([&] { slow.get(); }, refuses("longer than"));
}

TEST_F(ChatTemplateTest, ThreadsGetTheirOwnAnswers) {
  const ChatTemplate chat = with_source("{{ messages[0].content }}");
  std::vector<std::future<bool>> results;
  for (const char letter : std::string_view("wxyz")) {
    results.push_back(std::async(std::launch::async, [&chat, text = std::string(500'000, letter)] {
      return render(chat, {text}).text == text;
    }));
  }
  for (std::future<bool>& result : results) EXPECT_TRUE(result.get());
}

}  // namespace
}  // namespace headrace
