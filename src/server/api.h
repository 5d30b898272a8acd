// The routes of the HTTP API, and the threads on which they run.
#pragma once

#include <cstdint>
#include <ctime>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "engine/engine.h"
#include "server/dispatcher.h"
#include "server/field.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/served_model.h"
#include "server/service_options.h"
#include "server/worker_pool.h"
#include "transfer/transfers.h"

namespace headrace {

// Lives on the network thread. All that it is given must outlive it.
class Api final : public HttpHandler {
 public:
  Api(const ServedModel& model, Engine& engine, HttpServer& http, ServiceOptions options = {},
      transfer::Transfers* transfers = nullptr);

  std::optional<HttpResponse> screen(const HttpRequest& head) const override;
  void handle(HttpRequest request, Exchange exchange) override;
  HttpResponse refusal(std::string_view path, int status, const std::string& message) const override;
  void on_stop() override;

  // Fails every request, open or to come, since the server is about to exit.
  void fail(const std::string& cause);

  // Takes what the engine's listener got.
  void deliver(std::vector<Progress> step);

 private:
  using Outcome = std::variant<HttpResponse, Job>;

  struct Route {
    std::string_view path;
    // A GET is answered at once. A POST has a JSON body, and is read on one of its pool's threads.
    WorkerPool* pool;
    std::function<Outcome(const Field& body, const HttpRequest& request)> answer;
    bool reads_body = true;
  };

  std::vector<Route> make_routes();
  Outcome run(const Route& route, HttpRequest& request) const;
  Outcome attempt(const Route& route, const std::function<Outcome()>& work) const;
  void constrain(const Route& route, Job job, const Exchange& exchange);
  void compile_later(const Route& route, Job job, const Exchange& exchange);
  void hand_over(Outcome outcome, const Exchange& exchange);
  void conclude(Outcome outcome, const Exchange& exchange);
  HttpResponse answer_health() const;

  const ServedModel& model_;
  Engine& engine_;
  HttpServer& http_;
  ServiceOptions options_;
  transfer::Transfers* transfers_;  // May be null.
  int64_t started_ = std::time(nullptr);
  Metrics metrics_;
  Dispatcher dispatcher_;
  std::vector<Route> routes_;
  // Three pools, so that a slow grammar or chat template holds up only the requests that may need one.
  WorkerPool grammar_pool_;
  WorkerPool plain_pool_;
  WorkerPool chat_pool_;
};

}  // namespace headrace
