#include "server/api.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/error.h"
#include "grammar/grammar_error.h"
#include "server/anthropic.h"
#include "server/api_error.h"
#include "server/chat_completions.h"
#include "server/kv_transfer_params.h"
#include "server/lookups.h"
#include "server/openai.h"
#include "server/responses.h"

namespace headrace {
namespace {

HttpResponse json(std::string body) { return {.body = std::move(body)}; }

// Its time does not tell how much of the key was right.
bool is_key(std::string_view key, std::string_view given) {
  size_t difference = key.size() ^ given.size();
  for (size_t index = 0; index < given.size(); ++index) {
    difference |= static_cast<unsigned char>(given[index] ^ key[index % key.size()]);
  }
  return difference == 0;
}

// The task belongs to the connection, so a client that leaves frees at once what waited for a thread.
void run_unless_left(WorkerPool& pool, const Exchange& exchange, std::function<void()> task) {
  auto owned = std::make_shared<std::function<void()>>(std::move(task));
  const std::weak_ptr weak = owned;
  exchange.own(std::move(owned));
  pool.post([weak] {
    if (const auto wanted = weak.lock()) (*wanted)();
  });
}

std::shared_ptr<const Grammar> compile(const Request& request, const ServedModel& model) {
  try {
    return model.grammars->compile(*request.grammar);
  } catch (const GrammarError& error) {
    Field(nullptr, request.grammar_field).refuse(error.what());
  }
}

// The choices of a prompt stay together, since they share its caches.
void place(Job& job, const std::string& header, int groups) {
  std::optional<int> group;
  for (int index = 0; index < groups; ++index) {
    if (header == std::to_string(index)) group = index;
  }
  if (!group && !header.empty()) {
    throw ApiError(400, fmt::format("X-data-parallel-rank must be a number from 0 to {}", groups - 1));
  }
  for (size_t choice = 0; choice < job.generations.size(); ++choice) {
    job.generations[choice].group = group;
    job.generations[choice].is_further_choice = choice % job.request->choices_per_prompt != 0;
  }
}

Job constrained(Job job, const Grammar& grammar) {
  for (Generation& generation : job.generations) generation.constraint = grammar.start();
  return job;
}

}  // namespace

Api::Api(const ServedModel& model, Engine& engine, HttpServer& http, ServiceOptions options,
         transfer::Transfers* transfers)
    : model_(model),
      engine_(engine),
      http_(http),
      options_(std::move(options)),
      transfers_(transfers),
      metrics_(model.names.front(), engine.capacity(), engine.groups(), engine.speculation().max_drafts),
      dispatcher_(engine, http, metrics_, model.tokenizer, options_),
      routes_(make_routes()) {}

std::vector<Api::Route> Api::make_routes() {
  using Body = const Field&;
  using Http = const HttpRequest&;
  return {
      {"/v1/completions", &plain_pool_,
       [this](Body body, Http http) { return read_completion(body, http.request_id, model_); }},
      {"/v1/chat/completions", &chat_pool_,
       [this](Body body, Http http) { return read_chat_completion(body, http.request_id, model_); }},
      {"/v1/responses", &chat_pool_,
       [this](Body body, Http http) { return read_response(body, http.request_id, model_); }},
      {"/v1/messages", &chat_pool_,
       [this](Body body, Http http) { return read_anthropic_message(body, http.request_id, model_); }},
      {"/v1/messages/count_tokens", &chat_pool_,
       [this](Body body, Http) { return json(answer_count_tokens(body, model_)); }},
      {"/tokenize", &chat_pool_, [this](Body body, Http) { return json(answer_tokenize(body, model_)); }},
      {"/detokenize", &plain_pool_, [this](Body body, Http) { return json(answer_detokenize(body, model_)); }},
      {.path = "/reset_prefix_cache",
       .pool = &plain_pool_,
       .answer =
           [this](Body, Http) {
             engine_.reset_prefix_cache();
             if (model_.passages) model_.passages->clear();
             return json(R"({"success":true})");
           },
       .reads_body = false},
      {"/tokenizer_info", nullptr, [this](Body, Http) { return json(answer_tokenizer_info(model_)); }},
      {"/v1/models", nullptr, [this](Body, Http) { return json(answer_models(model_, started_)); }},
      {"/version", nullptr, [](Body, Http) { return json(answer_version()); }},
      {"/health", nullptr, [this](Body, Http) { return answer_health(); }},
      {"/metrics", nullptr,
       [this](Body, Http) {
         return HttpResponse{
             .body = metrics_.scrape(engine_.stats(), transfers_ != nullptr ? transfers_->stats() : transfer::Stats{}),
             .content_type = "text/plain; version=0.0.4; charset=utf-8"};
       }},
  };
}

std::optional<HttpResponse> Api::screen(const HttpRequest& head) const {
  if (head.path == "/metrics") return std::nullopt;
  if (http_.draining()) return refusal(head.path, 503, kStoppingMessage);
  if (head.path == "/health" || options_.api_keys.empty()) return std::nullopt;
  if (std::ranges::find_first_of(options_.api_keys, head.keys, is_key) != options_.api_keys.end()) return std::nullopt;
  return refusal(head.path, 401,
                 "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`");
}

void Api::handle(HttpRequest request, Exchange exchange) {
  const auto route = std::ranges::find(routes_, request.path, &Route::path);
  if (route == routes_.end())
    return exchange.respond(refusal(request.path, 404, fmt::format("there is no route {:.200}", request.path)));
  if (const char* method = route->pool != nullptr ? "POST" : "GET"; request.method != method) {
    return exchange.respond(refusal(request.path, 405, fmt::format("{} takes {}", request.path, method)));
  }
  if (route->pool == nullptr) return conclude(run(*route, request), exchange);

  auto read = [this, route, request = std::move(request), exchange,
               arrival = std::chrono::steady_clock::now()]() mutable {
    Outcome outcome = run(*route, request);
    if (Job* job = std::get_if<Job>(&outcome)) {
      job->id = request.request_id;
      job->arrival = arrival;
      if (job->request->grammar) return constrain(*route, std::move(*job), exchange);
    }
    hand_over(std::move(outcome), exchange);
  };
  run_unless_left(*route->pool, exchange, std::move(read));
}

// A grammar that is not at hand waits for its turn to be compiled.
void Api::constrain(const Route& route, Job job, const Exchange& exchange) {
  if (const auto grammar = model_.grammars->find(*job.request->grammar)) {
    return hand_over(constrained(std::move(job), *grammar), exchange);
  }
  http_.post(
      [this, &route, job = std::move(job), exchange]() mutable { compile_later(route, std::move(job), exchange); });
}

void Api::compile_later(const Route& route, Job job, const Exchange& exchange) {
  const auto share = std::make_shared<MemoryBudget::Share>(http_.budget());
  if (!share->grow(bytes_to_run(job))) return exchange.respond(refusal(route.path, 503, kOverBudgetMessage));
  run_unless_left(grammar_pool_, exchange, [this, &route, job = std::move(job), exchange, share]() mutable {
    const auto compile_and_constrain = [&] {
      const std::shared_ptr<const Grammar> grammar = compile(*job.request, model_);
      return constrained(std::move(job), *grammar);
    };
    hand_over(attempt(route, compile_and_constrain), exchange);
  });
}

void Api::hand_over(Outcome outcome, const Exchange& exchange) {
  http_.post([this, outcome = std::move(outcome), exchange]() mutable { conclude(std::move(outcome), exchange); });
}

Api::Outcome Api::run(const Route& route, HttpRequest& request) const {
  return attempt(route, [&] {
    const std::shared_ptr<Json> parsed =
        route.pool != nullptr && route.reads_body ? parse_json_object(request.body, "body") : nullptr;
    const Field body(parsed.get(), "");
    model_.check_name(body["model"]);
    if (!request.has_own_id && body["request_id"]) request.request_id = read_request_id(body, "");
    Outcome outcome = route.answer(body, request);
    if (Job* job = std::get_if<Job>(&outcome)) {
      if (!options_.takes_priorities && job->generations.front().priority != 0) {
        body["priority"].refuse("must be 0, because the server runs with --scheduling-policy fcfs");
      }
      place(*job, request.group, engine_.groups());
      apply_kv_transfer_params(body["kv_transfer_params"], transfers_, engine_.capacity(), *job);
    }
    return outcome;
  });
}

Api::Outcome Api::attempt(const Route& route, const std::function<Outcome()>& work) const {
  try {
    return work();
  } catch (const RequestError& error) {
    return ApiError(400, error.what(), error.field()).response(dialect_of(route.path));
  } catch (const ApiError& error) {
    return error.response(dialect_of(route.path));
  } catch (const SetupError& error) {
    spdlog::error("{} failed: {}", route.path, error.what());
    return refusal(route.path, 500, error.what());
  } catch (const std::exception& error) {
    spdlog::error("{} failed unexpectedly", route.path);  // The cause may quote the prompt, so only its client sees it.
    return refusal(route.path, 500, error.what());
  }
}

void Api::conclude(Outcome outcome, const Exchange& exchange) {
  if (Job* job = std::get_if<Job>(&outcome)) return dispatcher_.start(std::move(*job), exchange);
  exchange.respond(std::get<HttpResponse>(outcome));
}

HttpResponse Api::answer_health() const {
  const EngineStats stats = engine_.stats();
  if (stats.failed) return refusal("/health", 503, "the engine has failed");
  if (options_.step_timeout && stats.step_seconds > *options_.step_timeout) {
    return refusal("/health", 503, fmt::format("the engine has ended no step for {:.0f} s", stats.step_seconds));
  }
  return {.content_type = "text/plain"};
}

HttpResponse Api::refusal(std::string_view path, int status, const std::string& message) const {
  return ApiError(status, message).response(dialect_of(path));
}

void Api::on_stop() { dispatcher_.stop(kStoppingMessage); }

void Api::fail(const std::string& cause) { dispatcher_.stop(fmt::format("the server has failed. {}", cause)); }

void Api::deliver(std::vector<Progress> step) { dispatcher_.deliver(std::move(step)); }

}  // namespace headrace
