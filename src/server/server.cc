#include "server/server.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <future>
#include <mutex>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "blocks/cost.h"
#include "blocks/shard.h"
#include "checkpoint/hub.h"
#include "core/error.h"
#include "core/json.h"
#include "core/units.h"
#include "models/load.h"
#include "server/api.h"
#include "server/http.h"
#include "server/messages.h"
#include "server/prefix_caching.h"
#include "server/request.h"
#include "server/served_model.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"
#include "transfer/identity.h"
#include "transfer/transfers.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// A full prefill step takes seconds on a GPU, and can take minutes on a slow CPU.
constexpr double kGpuStepTimeout = 60;
constexpr double kCpuStepTimeout = 300;

// A CPU is hardly faster for each token of a larger step, and every stream waits for the whole of it.
constexpr int kCpuStepTokens = 512;

// Counts up in place on a terminal. A log gets a line for each tenth, once loading has taken a while.
class LoadingProgress {
 public:
  void show(int64_t done, int64_t total) {
    const std::scoped_lock lock(mutex_);
    const int64_t percent = done * 100 / std::max<int64_t>(total, 1);
    if (on_terminal_ && percent > shown_) {
      fmt::print(stderr, "\rLoading weights: {}%{}", percent, percent == 100 ? "\n" : "");
    } else if (percent / 10 > shown_ / 10 && std::chrono::steady_clock::now() - start_ > std::chrono::seconds(1)) {
      spdlog::info("Loading weights: {}%", percent);
    }
    shown_ = std::max(shown_, percent);
  }

 private:
  std::mutex mutex_;
  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  int64_t shown_ = 0;
};

void log_layout(const RankLayout& layout) {
  if (layout.ranks() == 1) return;
  spdlog::info("{} ranks run with -tp {} -dp {}{}; each has the memory below", layout.ranks(), layout.tensor,
               layout.data, layout.split_experts ? " --enable-expert-parallel" : "");
}

void log_memory(const Capacity& capacity) {
  const CacheLayout& layout = capacity.layout;
  spdlog::info("Memory on {}: weights {}, scratch {}, cache {}", capacity.device_name,
               format_bytes(capacity.weight_bytes), format_bytes(capacity.scratch_bytes),
               format_bytes(capacity.pages * layout.page_bytes));
  spdlog::info("The cache has {} pages of {} tokens; a sequence of the longest length, {} tokens, takes {}",
               capacity.pages, layout.page_tokens, capacity.max_model_len, layout.pages_for(capacity.max_model_len));
  if (capacity.spill_pages > 0) {
    spdlog::info("The prefix cache spills to {} of host memory",
                 format_bytes(capacity.spill_pages * layout.page_bytes));
  }
}

DType default_dtype(const fs::path& folder, Device device) {
  if (device != Device::kCpu || !fs::exists(folder / "config.json")) return DType::kBFloat16;
  const SortedJson config = read_json_file(folder / "config.json");
  const auto says_float32 = [&](const char* key) { return config.contains(key) && config[key] == "float32"; };
  return says_float32("dtype") || says_float32("torch_dtype") ? DType::kFloat32 : DType::kBFloat16;
}

struct Text {
  Text(const fs::path& folder, const ServerOptions& options)
      : tokenizer(folder),
        chat_template(folder, tokenizer, options.chat_template),
        formats(choose_formats(options.formats, tokenizer, chat_template.source().value_or(""))) {
    if (options.needs_tool_calls && !formats.tools) {
      throw SetupError(
          "--enable-auto-tool-choice needs --tool-call-parser, because this model's form of calls is unknown");
    }
    // A template that cannot run should show now. Unless it was asked for, the model still serves completions.
    try {
      const Json messages = Json::parse(R"([{"role": "user", "content": "Hello"}])");
      chat_template.render({.messages = messages});
    } catch (const RequestError&) {
      if (!chat_template.renders()) spdlog::info("The model has no chat template, so it serves only /v1/completions");
    } catch (const SetupError& error) {
      if (options.chat_template) throw;
      spdlog::warn("Chat requests will fail: {}", error.what());
    }
  }

  Tokenizer tokenizer;
  ChatTemplate chat_template;
  FormatChoice formats;
};

std::shared_future<std::unique_ptr<Text>> start_loading_text(const ServerOptions& options,
                                                             const fs::path& model_folder) {
  if (options.skip_tokenizer_init) return std::async(std::launch::deferred, [] { return std::unique_ptr<Text>(); });
  const fs::path folder =
      options.tokenizer ? resolve_model(*options.tokenizer, {.needs_weights = false}) : model_folder;
  return std::async(std::launch::async, [folder, options] { return std::make_unique<Text>(folder, options); });
}

std::shared_ptr<const Json> read_chat_defaults(const std::string& template_kwargs) {
  auto body = std::make_shared<const Json>(Json{{"chat_template_kwargs", Json::parse(template_kwargs)}});
  try {
    read_thinking(Field(body.get(), ""), nullptr);
  } catch (const RequestError& error) {
    throw SetupError(fmt::format("--default-chat-template-kwargs is not valid: {}", error.what()));
  }
  return body;
}

std::vector<Token> end_tokens_of(const Model& model, const Tokenizer* tokenizer) {
  std::vector<Token> tokens = model.end_tokens;
  if (const auto own = tokenizer != nullptr ? tokenizer->named("eos_token") : std::nullopt) tokens.push_back(*own);
  std::erase_if(tokens, [&](Token token) { return token < 0 || token >= model.vocabulary_size; });
  return tokens;
}

// From config.json alone, so that a refusal does not wait for a download of hours.
void check_layout_before_download(ServerOptions options, Device device) {
  if (options.ranks.layout.ranks() == 1 || fs::is_directory(options.model)) return;
  options.dummy_weights = true;
  options.speculation.drafter.reset();
  shard(find_model(options, device).load(), {.layout = options.ranks.layout});
}

}  // namespace

ModelSource find_model(const ServerOptions& options, Device device) {
  const fs::path folder =
      resolve_model(options.model, {.revision = options.revision, .needs_weights = !options.dummy_weights});
  return {.folder = folder,
          .options = {.dtype = options.dtype ? *options.dtype : default_dtype(folder, device),
                      .quantize_fp8 = options.quantize_fp8,
                      .dummy_weights = options.dummy_weights,
                      .drafter = find_drafter(options.speculation, !options.dummy_weights),
                      .overrides = options.config_overrides},
          .least_positions = options.allows_longer_context ? options.backend.max_model_len.value_or(0) : 0};
}

// Every sequence can decode in a step and leave as much again for prompts.
int step_tokens(const ServerOptions& options, Device device) {
  if (device != Device::kCpu || options.has_own_step_size) return options.backend.max_num_batched_tokens;
  return std::max(kCpuStepTokens, 2 * options.backend.max_num_seqs);
}

// Each part may use those above it.
struct Server::Parts {
  explicit Parts(const ServerOptions& options)
      : http(options.host, options.port),
        transfer_port(options.transfer),
        ranks(options.ranks),
        service(options.service) {
    served.chat_defaults = read_chat_defaults(options.default_template_kwargs);
    device = resolve_device(options.device);
    check_layout_before_download(options, device);
    const ModelSource source = find_model(options, device);
    text = start_loading_text(options, source.folder);
    model = source.load();
    const std::string identity = transfer_port ? transfer::identify_model(model, source.folder, source.options) : "";
    if (options.ranks.layout.ranks() > 1) model = shard(model, {.layout = options.ranks.layout});
    served.defaults = load_generation_defaults(
        options.uses_generation_config ? std::optional(source.folder) : std::nullopt, options.generation_overrides);
    validate_defaults(served);
    // A missing tokenizer has shown by now, and should not wait for the weights to be reported.
    if (text.wait_for(std::chrono::seconds(0)) == std::future_status::ready) text.get();

    spdlog::info("Loading {} in {}{}", options.model, model.dtype == DType::kFloat32 ? "float32" : "bfloat16",
                 options.quantize_fp8 ? " with FP8 weights" : "");
    start_engine(source, options, plan_speculation(options.speculation, model));
    if (transfer_port) transfers.emplace(*transfer_port, identity, transfer::PageCodec(model, device), *engine);
    describe_model(options);
    log_layout(options.ranks.layout);
    log_memory(engine->capacity());
    if (!service.step_timeout) service.step_timeout = device == Device::kCpu ? kCpuStepTimeout : kGpuStepTimeout;
    http.start(api.emplace(served, *engine, http, service, transfers ? &*transfers : nullptr));
    ranks.on_failure([this](const std::string& cause) {
      http.post([this, cause] { api->fail(cause); });
      stop();
    });
  }

  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;
  ~Parts() {
    ranks.on_failure({});
    stop();
  }

  void stop() {
    const std::scoped_lock lock(stopping);
    http.stop();
  }

  void start_engine(const ModelSource& source, const ServerOptions& given, const Speculation& speculation) {
    BackendOptions options = given.backend;
    options.max_num_batched_tokens = step_tokens(given, device);
    if (given.prefix_caching)
      options.spill_bytes = spill_bytes(given.spill_gibibytes, device, model) / ranks.on_this_host();
    options.max_drafts = speculation.max_drafts;
    options.on_progress = [progress = std::make_shared<LoadingProgress>()](int64_t done, int64_t total) {
      progress->show(done, total);
    };
    const auto deliver = [this](std::vector<Progress> step) {
      http.post([this, step = std::move(step)]() mutable { api->deliver(std::move(step)); });
    };
    engine.emplace(ranks.load(source, model, device, options), options, deliver, speculation,
                   Scheduling{given.prefix_caching, doubling_context(model)});
  }

  void describe_model(const ServerOptions& options) {
    if (const std::unique_ptr<Text>& loaded = text.get()) {
      served.tokenizer = &loaded->tokenizer;
      served.chat_template = &loaded->chat_template;
      served.grammars = std::make_unique<GrammarCompiler>(loaded->tokenizer, model.vocabulary_size,
                                                          end_tokens_of(model, served.tokenizer));
      const auto [tools, reasoning] = served.formats = loaded->formats;
      served.format_without_calls.emplace(loaded->tokenizer, *reasoning, std::nullopt);
      if (tools) served.format_with_calls.emplace(loaded->tokenizer, *reasoning, tools);
    }
    served.names = options.served_model_names.empty() ? std::vector{options.model} : options.served_model_names;
    served.root = options.model;
    served.vocabulary_size = model.vocabulary_size;
    served.max_model_len = engine->capacity().max_model_len;
    served.end_tokens = end_tokens_of(model, served.tokenizer);
    if (options.prefix_caching) served.passages = std::make_unique<PassageCache>();
    served.boundaries = BoundaryFinder(served.tokenizer, served.end_tokens);
    std::random_device random;
    served.seed = options.seed.value_or(std::uniform_int_distribution<uint64_t>()(random));
  }

  std::mutex stopping;
  HttpServer http;
  std::optional<transfer::Port> transfer_port;
  Ranks ranks;
  ServiceOptions service;
  Device device = Device::kAuto;
  std::shared_future<std::unique_ptr<Text>> text;
  Model model;
  ServedModel served;
  std::optional<Engine> engine;
  std::optional<transfer::Transfers> transfers;
  std::optional<Api> api;
};

Server::Server(const ServerOptions& options) : parts_(std::make_unique<Parts>(options)) {}

Server::~Server() = default;

void Server::drain() { parts_->http.drain(); }

int Server::open_requests() const {
  return parts_->http.open_requests() + (parts_->transfers ? static_cast<int>(parts_->transfers->stats().leases) : 0);
}

void Server::stop() { parts_->stop(); }

uint16_t Server::port() const { return parts_->http.port(); }

std::string Server::address() const { return parts_->http.address(); }

const Model& Server::model() const { return parts_->model; }

Engine& Server::engine() { return *parts_->engine; }

Device Server::device() const { return parts_->device; }

double Server::step_timeout() const { return *parts_->service.step_timeout; }

}  // namespace headrace
