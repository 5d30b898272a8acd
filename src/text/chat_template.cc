#include "text/chat_template.h"

#include <fmt/format.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <nlohmann/json.hpp>
#include <system_error>

#include "core/error.h"
#include "core/mapped_file.h"
#include "text/unicode.h"
#include "text/worker_process.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kStartLimit{60};
constexpr std::chrono::milliseconds kPatience{100};  // About as long as a worker takes to start.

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
    const bool has_sections = sources.standard->find("<|tool_calls_section_begin|>") != std::string::npos;
    return has_sections ? ChatFamily::kKimiK2 : ChatFamily::kOther;
  }
  const auto has = [&](std::string_view text) {
    return std::ranges::count(tokenizer.added_tokens(), text, &AddedToken::text) > 0;
  };
  const bool has_tags = has("<|open|>") && has("<|close|>") && has("<|sep|>") && has("<|end_of_msg|>");
  return has_tags ? ChatFamily::kKimiK3 : ChatFamily::kOther;
}

// The worker's first line. template_worker.py describes the protocol.
std::string setup_line(const Sources& sources, const Tokenizer& tokenizer, std::chrono::milliseconds time_limit) {
  Json setup{{"template", sources.standard.value_or("")},
             {"tool_template", sources.for_tools ? Json(*sources.for_tools) : Json()},
             {"controls", Json::array()},
             {"named_tokens", Json::object()},
             {"seconds", std::chrono::duration<double>(time_limit).count()}};
  for (const AddedToken& token : tokenizer.added_tokens()) {
    if (token.is_control()) setup["controls"].push_back(token.text);
  }
  for (const NamedToken& token : tokenizer.named_tokens()) setup["named_tokens"][token.role] = token.text;
  return setup.dump();
}

std::string request_line(const ChatInput& input) {
  const auto dump = [](const Json* value) { return value != nullptr ? value->dump() : "null"; };
  return fmt::format(R"({{"messages":{},"tools":{},"kwargs":{},"add_generation_prompt":{},"continue":{}}})",
                     input.messages.dump(), dump(input.tools), dump(input.kwargs), input.add_generation_prompt,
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

// A worker renders one conversation at a time. A caller that finds them all busy for a while starts another, so there
// are never more workers than calling threads.
class Workers {
 public:
  // One worker, which goes back when the lease ends unless it was reset.
  class Lease {
   public:
    explicit Lease(Workers& owner) : worker(owner.take()), owner_(owner) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { owner_.give_back(std::move(worker)); }

    std::unique_ptr<WorkerProcess> worker;  // Null if the caller has to start it.

   private:
    Workers& owner_;
  };

 private:
  std::unique_ptr<WorkerProcess> take() {
    std::unique_lock lock(mutex_);
    returned_.wait_for(lock, kPatience, [this] { return !idle_.empty() || leases_ == 0; });
    ++leases_;
    if (idle_.empty()) return nullptr;
    std::unique_ptr<WorkerProcess> worker = std::move(idle_.back());
    idle_.pop_back();
    return worker;
  }

  void give_back(std::unique_ptr<WorkerProcess> worker) {
    const std::scoped_lock lock(mutex_);
    --leases_;
    if (worker) idle_.push_back(std::move(worker));
    returned_.notify_one();
  }

  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::unique_ptr<WorkerProcess>> idle_;
  int leases_ = 0;
};

}  // namespace

struct ChatTemplate::Impl {
  Json ask(std::string request) {
    Workers::Lease lease(workers);
    if (!lease.worker || lease.worker->has_exited()) lease.worker = start_worker(setup);

    const Clock::time_point deadline = Clock::now() + time_limit;
    if (const auto answer = lease.worker->ask(std::move(request), deadline)) return Json::parse(*answer);
    lease.worker.reset();
    if (Clock::now() < deadline) throw RequestError("messages", "the chat template crashed on this conversation");
    throw RequestError("messages", fmt::format("the chat template took longer than {} ms", time_limit.count()));
  }

  const Tokenizer* tokenizer = nullptr;
  std::chrono::milliseconds time_limit{};
  std::optional<std::string> source;
  ChatFamily family = ChatFamily::kOther;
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
  if (sources.standard) impl_->setup = setup_line(sources, tokenizer, time_limit);
}

ChatTemplate::~ChatTemplate() = default;

const std::optional<std::string>& ChatTemplate::source() const { return impl_->source; }

ChatFamily ChatTemplate::family() const { return impl_->family; }

ChatPrompt ChatTemplate::render(const ChatInput& input) const {
  if (!impl_->source) {
    throw RequestError("messages",
                       "this model has no chat template; use /v1/completions, or serve it with --chat-template");
  }
  const Json answer = impl_->ask(request_line(input));
  if (answer.contains("error")) {
    throw RequestError(answer.at("field").get<std::string>(), answer["error"].get<std::string>());
  }

  ChatPrompt prompt;
  std::vector<size_t> trusted;
  for (const Json& part : answer.at("parts")) {
    prompt.text += part.get_ref<const std::string&>();
    trusted.push_back(prompt.text.size());
  }
  prompt.tokens = impl_->tokenizer->encode_trusting(prompt.text, trusted, input.add_special_tokens, input.most_tokens);
  return prompt;
}

}  // namespace headrace
