#include "cli/chat.h"

#include <fmt/format.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <utility>
#include <vector>

#include "cli/line_reader.h"
#include "cli/local_client.h"
#include "cli/transcript.h"
#include "core/error.h"
#include "server/json_writer.h"
#include "server/random_id.h"

namespace headrace {
namespace {

std::atomic<bool> interrupted = false;

// Without SA_RESTART, so that Ctrl-C also ends the wait for a line.
void catch_interrupts() {
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupted = true; };
  sigaction(SIGINT, &action, nullptr);
}

struct Turn {
  const char* role;
  std::string content;
  std::string reasoning;
};

// The speed is that of decoding, so it leaves out the first step, which also reads the prompt.
std::string summarize(const StreamEvent& first, const StreamEvent& last) {
  std::string summary = fmt::format("{} token{}", last.tokens, last.tokens == 1 ? "" : "s");
  if (last.elapsed > first.elapsed) {
    summary += fmt::format(", {:.1f} tokens/s", (last.tokens - first.tokens) / (last.elapsed - first.elapsed).count());
  }
  summary += fmt::format(", {:.2f} s to the first", first.elapsed.count());
  if (last.is_cut) summary += "; cut off at the length limit";
  if (!last.is_last) summary += "; stopped";
  return summary;
}

class Chat {
 public:
  Chat(LocalRoute route, const ChatOptions& options, Transcript& transcript)
      : route_(std::move(route)), options_(options), transcript_(transcript) {}

  void clear() { turns_.clear(); }

  // What was shown of a reply that is stopped stays in the conversation. A question that got no reply does not.
  void answer(std::string text) {
    Turn question{.role = "user", .content = std::move(text)};
    Turn reply{.role = "assistant"};
    std::optional<StreamEvent> first;
    StreamEvent last;
    const auto show = [&](const StreamEvent& event) {
      transcript_.add_reasoning(event.reasoning);
      transcript_.add_content(event.content);
      reply.reasoning += event.reasoning;
      reply.content += event.content;
      if (!first) first = event;
      last = event;
      return !interrupted;
    };
    stream_completions(route_, {request(question)}, show, &interrupted);
    transcript_.note(first ? summarize(*first, last) : "stopped");
    if (!first) return;
    turns_.push_back(std::move(question));
    turns_.push_back(std::move(reply));
  }

 private:
  static void write_turn(JsonWriter& json, const Turn& turn) {
    json.begin_object().member("role", turn.role).member("content", turn.content);
    if (!turn.reasoning.empty()) json.member("reasoning_content", turn.reasoning);
    json.end_object();
  }

  std::string request(const Turn& question) const {
    std::string body;
    JsonWriter json(body);
    json.begin_object().key("messages").begin_array();
    if (options_.system_prompt) write_turn(json, {.role = "system", .content = *options_.system_prompt});
    for (const Turn& turn : turns_) write_turn(json, turn);
    write_turn(json, question);
    json.end_array().member("temperature", options_.temperature).member("max_tokens", options_.max_tokens);
    json.member("reasoning_effort", options_.reasoning_effort).key("stream").literal("true");
    json.key("stream_options").literal(R"({"continuous_usage_stats":true})").end_object();
    return body;
  }

  LocalRoute route_;
  const ChatOptions& options_;
  Transcript& transcript_;
  std::vector<Turn> turns_;
};

// A line that ends with a backslash goes on in the next. Ctrl-C drops all of the message.
std::optional<std::string> read_message(LineReader& reader) {
  std::optional<std::string> message = reader.read("> ");
  while (message && message->ends_with('\\')) {
    message->back() = '\n';
    *message += reader.read(". ").value_or("");
  }
  return interrupted.exchange(false) ? "" : message;
}

}  // namespace

int run_chat(ServerOptions server_options, const ChatOptions& options) {
  LineReader reader;
  server_options.port = 0;
  const std::string key = random_id();  // Other users of the machine can reach the port.
  server_options.service.api_keys = {key};
  Server server(server_options);
  Transcript transcript;
  Chat chat({.port = server.port(), .path = "/v1/chat/completions", .api_key = key}, options, transcript);
  if (reader.is_terminal()) {
    catch_interrupts();
    transcript.note("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.");
  }

  while (const std::optional<std::string> message = read_message(reader)) {
    try {
      if (*message == "/clear") {
        chat.clear();
      } else if (message->find_first_not_of(" \t\n") != std::string::npos) {
        chat.answer(*message);
      }
    } catch (const RequestError& error) {
      transcript.warn(error.what());
      if (!reader.is_terminal() || server.engine().stats().failed) return EXIT_FAILURE;
    }
    interrupted = false;
  }
  return EXIT_SUCCESS;
}

}  // namespace headrace
