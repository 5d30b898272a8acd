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
#include "server/lookups.h"
#include "server/openai.h"
#include "server/responses.h"

namespace headrace {
namespace {

// Past this, the device is taken to hang. A full prefill step on a slow CPU can take minutes.
constexpr double kLongestStepSeconds = 300;

HttpResponse json(std::string body) { return {.body = std::move(body)}; }

std::shared_ptr<const Grammar> compile(const Request& request, const ServedModel& model) {
  try {
    return model.grammars->compile(*request.grammar);
  } catch (const GrammarError& error) {
    Field(nullptr, request.grammar_field).refuse(error.what());
  }
}

Job constrained(Job job, const Grammar& grammar) {
  for (Generation& generation : job.generations) generation.constraint = grammar.start();
  return job;
}

}  // namespace

Api::Api(const ServedModel& model, Engine& engine, HttpServer& http)
    : model_(model),
      engine_(engine),
      http_(http),
      metrics_(model.names.front(), engine.capacity(), engine.speculation().max_drafts),
      dispatcher_(engine, http, metrics_, model.tokenizer),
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
      {"/tokenizer_info", nullptr, [this](Body, Http) { return json(answer_tokenizer_info(model_)); }},
      {"/v1/models", nullptr, [this](Body, Http) { return json(answer_models(model_, started_)); }},
      {"/version", nullptr, [](Body, Http) { return json(answer_version()); }},
      {"/health", nullptr, [this](Body, Http) { return answer_health(); }},
      {"/metrics", nullptr,
       [this](Body, Http) {
         return HttpResponse{.body = metrics_.scrape(engine_.stats()),
                             .content_type = "text/plain; version=0.0.4; charset=utf-8"};
       }},
  };
}

void Api::handle(HttpRequest request, Exchange exchange) {
  const auto route = std::ranges::find(routes_, request.path, &Route::path);
  if (route == routes_.end())
    return exchange.respond(refusal(request.path, 404, fmt::format("there is no route {:.200}", request.path)));
  if (const char* method = route->pool != nullptr ? "POST" : "GET"; request.method != method) {
    return exchange.respond(refusal(request.path, 405, fmt::format("{} takes {}", request.path, method)));
  }
  if (route->pool == nullptr) return conclude(run(*route, request), exchange);

  route->pool->post([this, route, request = std::move(request), exchange = std::move(exchange),
                     arrival = std::chrono::steady_clock::now()] {
    if (exchange.abandoned()) return;
    Outcome outcome = run(*route, request);
    Job* job = std::get_if<Job>(&outcome);
    if (job != nullptr) job->arrival = arrival;
    if (job != nullptr && job->request->grammar) return constrain(*route, std::move(*job), exchange);
    hand_over(std::move(outcome), exchange);
  });
}

// A grammar that is not at hand waits for its turn to be compiled.
void Api::constrain(const Route& route, Job job, const Exchange& exchange) {
  if (const auto grammar = model_.grammars->find(*job.request->grammar)) {
    return hand_over(constrained(std::move(job), *grammar), exchange);
  }
  grammar_pool_.post([this, &route, job = std::move(job), exchange]() mutable {
    if (exchange.abandoned()) return;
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

Api::Outcome Api::run(const Route& route, const HttpRequest& request) const {
  return attempt(route, [&] {
    const std::shared_ptr<Json> parsed = route.pool != nullptr ? parse_json_object(request.body, "body") : nullptr;
    const Field body(parsed.get(), "");
    model_.check_name(body["model"]);
    return route.answer(body, request);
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
  if (stats.step_seconds > kLongestStepSeconds) {
    return refusal("/health", 503, fmt::format("the engine has been in one step for {:.0f} s", stats.step_seconds));
  }
  return {.content_type = "text/plain"};
}

HttpResponse Api::refusal(std::string_view path, int status, const std::string& message) const {
  return ApiError(status, message).response(dialect_of(path));
}

void Api::on_stop() { dispatcher_.stop(); }

void Api::deliver(std::vector<Progress> step) { dispatcher_.deliver(std::move(step)); }

}  // namespace headrace
