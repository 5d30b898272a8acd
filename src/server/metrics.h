// The Prometheus series, under vLLM's names. As there, each choice counts as a request.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>

#include "backend/backend.h"
#include "engine/engine.h"
#include "server/choice.h"

namespace headrace {

class Metrics {
 public:
  struct Times {
    std::chrono::steady_clock::time_point arrival, first_token, last_token;
  };

  Metrics(const std::string& model_name, const Capacity& capacity, int max_drafts);
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics();

  // Counts a stretch of a choice, and brings that choice's `times` up to date.
  void count(const ChoiceOutput& output, size_t prompt_tokens, Times& times);
  void count_abort();

  // In Prometheus's text format.
  std::string scrape(const EngineStats& stats);

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace headrace
