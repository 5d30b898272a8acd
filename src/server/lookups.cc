#include "server/lookups.h"

#include <algorithm>
#include <vector>

#include "server/conversation.h"
#include "server/json_writer.h"
#include "text/detokenizer.h"

namespace headrace {

std::string answer_tokenize(const Field& body, const ServedModel& model) {
  if (body["messages"] && body["prompt"]) body["prompt"].refuse("cannot be given together with messages");
  const bool spelled = body["return_token_strs"].flag(false);
  const std::vector<Token> tokens =
      body["messages"] ? encode_conversation(body, model, TextLength::kAny)
                       : model.encode(body["prompt"], body["add_special_tokens"].flag(true), TextLength::kAny);
  std::string out;
  JsonWriter json(out);
  json.begin_object().member("count", tokens.size()).member("max_model_len", model.max_model_len);
  json.key("tokens").array(tokens).key("token_strs");
  if (spelled) {
    json.begin_array();
    for (const Token token : tokens) json.value(token_text(*model.tokenizer, token));
    json.end_array();
  } else {
    json.value(nullptr);
  }
  json.end_object();
  return out;
}

std::string answer_detokenize(const Field& body, const ServedModel& model) {
  const Field field = body["tokens"].required();
  const Tokenizer& tokenizer = model.tokenizer_for(field);
  const std::vector<Token> tokens = field.tokens(std::max(tokenizer.size(), model.vocabulary_size));
  std::string out;
  JsonWriter(out)
      .begin_object()
      .member("prompt", detokenize(tokenizer, tokens, /*skip_special_tokens=*/false))
      .end_object();
  return out;
}

std::string answer_tokenizer_info(const ServedModel& model) {
  const Tokenizer& tokenizer = model.tokenizer_for(Field(nullptr, "tokenizer_info"));
  std::string out;
  JsonWriter json(out);
  json.begin_object();
  for (const NamedToken& token : tokenizer.named_tokens()) json.member(token.role, token.text);
  for (const char* role : {"bos_token", "eos_token", "pad_token"}) {
    if (!tokenizer.named(role)) json.member(role, nullptr);
  }
  json.member("chat_template", model.chat_template->source()).end_object();
  return out;
}

std::string answer_models(const ServedModel& model, int64_t created) {
  std::string out;
  JsonWriter json(out);
  json.begin_object().member("object", "list").key("data").begin_array();
  for (const std::string& name : model.names) {
    json.begin_object().member("id", name).member("object", "model").member("created", created);
    json.member("owned_by", "headrace").member("root", model.root).member("parent", nullptr);
    json.member("max_model_len", model.max_model_len).end_object();
  }
  json.end_array().end_object();
  return out;
}

std::string answer_version() {
  std::string out;
  JsonWriter(out).begin_object().member("version", HEADRACE_VERSION).end_object();
  return out;
}

}  // namespace headrace
