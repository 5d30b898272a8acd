#include "text/chat_template.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <system_error>

#include "core/error.h"
#include "core/mapped_file.h"
#include "text/python_json.h"
#include "text/unicode.h"
#include "text/worker_process.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kStartLimit{60};

// In the worker's answers. No UTF-8 holds these bytes.
constexpr char kMark = '\xFF';
constexpr char kLineFeed = '\xFE';

struct Sources {
  std::optional<std::string> standard;
  std::optional<std::string> for_tools;  // A few checkpoints have a second template, for requests with tools.
};

std::string read_template_file(const fs::path& path) {
  const MappedFile file(path);
  std::string_view text = file.text();
  if (!is_utf8(text)) throw SetupError(fmt::format("{} is not UTF-8 text", path.string()));
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (trim_left(text).empty())
    throw SetupError(fmt::format("{} is empty, and should hold a chat template", path.string()));
  return std::string(text);
}

// A `chat_template` field holds one template, or a list of named ones.
Sources read_template_field(const fs::path& path) {
  if (!fs::exists(path)) return {};
  try {
    const SortedJson field = read_json_file(path).value("chat_template", SortedJson());
    if (field.is_string()) return {.standard = field.get<std::string>()};
    Sources sources;
    for (const SortedJson& entry : field) {
      if (entry.at("name") == "default") sources.standard = entry.at("template").get<std::string>();
      if (entry.at("name") == "tool_use") sources.for_tools = entry.at("template").get<std::string>();
    }
    return sources;
  } catch (const SortedJson::exception&) {
    throw SetupError(fmt::format("chat_template in {} should be a string or a list of named templates", path.string()));
  }
}

Sources find_sources(const fs::path& folder) {
  if (const fs::path file = folder / "chat_template.jinja"; fs::exists(file)) {
    Sources sources{.standard = read_template_file(file)};
    const fs::path for_tools = folder / "additional_chat_templates/tool_use.jinja";
    if (fs::exists(for_tools)) sources.for_tools = read_template_file(for_tools);
    return sources;
  }
  const Sources sources = read_template_field(folder / "chat_template.json");
  return sources.standard ? sources : read_template_field(folder / "tokenizer_config.json");
}

ChatFamily find_family(const Sources& sources, const Tokenizer& tokenizer) {
  if (sources.standard) {
    const bool has_sections = sources.standard->contains("<|tool_calls_section_begin|>");
    return has_sections ? ChatFamily::kKimiK2 : ChatFamily::kOther;
  }
  const auto has = [&](std::string_view text) { return tokenizer.find_added(text) != nullptr; };
  const bool has_tags = has("<|open|>") && has("<|close|>") && has("<|sep|>") && has("<|end_of_msg|>");
  return has_tags ? ChatFamily::kKimiK3 : ChatFamily::kOther;
}

// Such as Qwen's <think> and </tool_response>, which are not special tokens and still give a conversation its
// structure.
std::vector<Token> find_tags(const Sources& sources, const Tokenizer& tokenizer) {
  const std::string text = sources.standard.value_or("") + sources.for_tools.value_or("");
  std::vector<Token> tags;
  for (const AddedToken& token : tokenizer.added_tokens()) {
    if (token.is_tag() && !token.is_control() && text.contains(token.text)) tags.push_back(token.id);
  }
  return tags;
}

// The worker's first line. template_worker.py describes the protocol.
std::string setup_line(const Sources& sources, const Tokenizer& tokenizer, std::span<const Token> tags,
                       std::chrono::milliseconds time_limit) {
  Json setup{{"template", sources.standard.value_or("")},
             {"tool_template", sources.for_tools ? Json(*sources.for_tools) : Json()},
             {"controls", Json::array()},
             {"tags", Json::array()},
             {"named_tokens", Json::object()},
             {"seconds", std::chrono::duration<double>(time_limit).count()}};
  for (const AddedToken& token : tokenizer.added_tokens()) {
    if (token.is_control()) setup["controls"].push_back(token.text);
    if (std::ranges::contains(tags, token.id)) setup["tags"].push_back(token.text);
  }
  for (const NamedToken& token : tokenizer.named_tokens()) setup["named_tokens"][token.role] = token.text;
  return setup.dump();
}

std::string request_line(const ChatInput& input) {
  const auto dump = [](const Json* value) {
    return value != nullptr ? python_json(*value, JsonSpacing::kCompact) : "null";
  };
  return fmt::format(R"({{"messages":{},"tools":{},"kwargs":{},"add_generation_prompt":{},"continue":{}}})",
                     dump(&input.messages), dump(input.tools), dump(input.kwargs), input.add_generation_prompt,
                     input.continue_final_message);
}

std::unique_ptr<WorkerProcess> start_worker(const std::string& setup) {
  const char* chosen = std::getenv("HEADRACE_PYTHON");  // NOLINT(concurrency-mt-unsafe): nothing sets variables.
  const std::string python = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  const fs::path script = fs::canonical("/proc/self/exe").parent_path() / "../share/headrace/template_worker.py";
  const auto failure = [&](std::string_view cause) {
    return SetupError(fmt::format(
        "chat templates need Python with Jinja2, and {} {}; install jinja2, or name another Python in HEADRACE_PYTHON",
        python, cause));
  };

  std::unique_ptr<WorkerProcess> worker;
  try {
    worker = std::make_unique<WorkerProcess>(std::vector{python, script.string()});
  } catch (const std::system_error& error) {
    throw failure(fmt::format("cannot be run ({})", error.code().message()));
  }
  const Json answer = Json::parse(worker->ask(setup, Clock::now() + kStartLimit).value_or(""), nullptr, false);
  if (!answer.is_object()) throw failure("did not start the template worker");
  if (answer.contains("error")) {
    throw SetupError(fmt::format("the chat template is not valid Jinja: {}; pass another with --chat-template",
                                 answer["error"].get<std::string>()));
  }
  return worker;
}

}  // namespace

struct ChatTemplate::Impl {
  std::string ask(std::string request) {
    Workers::Lease lease(workers);
    if (!lease.worker || lease.worker->has_exited()) lease.worker = start_worker(setup);

    const Clock::time_point deadline = Clock::now() + time_limit;
    if (auto answer = lease.worker->ask(std::move(request), deadline)) return std::move(*answer);
    lease.worker.reset();
    if (Clock::now() < deadline) throw RequestError("messages", "the chat template crashed on this conversation");
    throw RequestError("messages", fmt::format("the chat template took longer than {} ms", time_limit.count()));
  }

  const Tokenizer* tokenizer = nullptr;
  std::chrono::milliseconds time_limit{};
  std::optional<std::string> source;
  ChatFamily family = ChatFamily::kOther;
  std::vector<Token> tags;
  std::string setup;
  Workers workers;
};

ChatTemplate::ChatTemplate(const fs::path& folder, const Tokenizer& tokenizer, const std::optional<fs::path>& file,
                           std::chrono::milliseconds time_limit)
    : impl_(std::make_unique<Impl>()) {
  const Sources sources = file ? Sources{.standard = read_template_file(*file)} : find_sources(folder);
  impl_->tokenizer = &tokenizer;
  impl_->time_limit = time_limit;
  impl_->source = sources.standard;
  impl_->family = find_family(sources, tokenizer);
  impl_->tags = find_tags(sources, tokenizer);
  if (sources.standard) impl_->setup = setup_line(sources, tokenizer, impl_->tags, time_limit);
}

ChatTemplate::~ChatTemplate() = default;

const std::optional<std::string>& ChatTemplate::source() const { return impl_->source; }

ChatFamily ChatTemplate::family() const { return impl_->family; }

ChatPrompt ChatTemplate::render(const ChatInput& input) const {
  if (!impl_->source) {
    throw RequestError("messages",
                       "this model has no chat template; use /v1/completions, or serve it with --chat-template");
  }
  std::string answer = impl_->ask(request_line(input));
  if (!answer.ends_with(std::string{kMark, '\n'})) {
    const Json failure = Json::parse(answer);
    throw RequestError(failure.at("field").get<std::string>(), failure.at("error").get<std::string>());
  }
  for (size_t at = 0; (at = answer.find(kLineFeed, at)) != std::string::npos;) answer[at] = '\n';

  ChatPrompt prompt;
  std::vector<size_t> trusted;
  prompt.text.reserve(answer.size());
  for (size_t start = 0, end = 0; (end = answer.find(kMark, start)) != std::string::npos; start = end + 1) {
    prompt.text.append(answer, start, end - start);
    trusted.push_back(prompt.text.size());
  }
  prompt.tokens = impl_->tokenizer->encode_trusting(prompt.text, trusted, input.add_special_tokens, input.most_tokens,
                                                    impl_->tags, input.memory);
  return prompt;
}

}  // namespace headrace
