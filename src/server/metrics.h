// The Prometheus series, under vLLM's names. As there, each choice counts as a request.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "backend/backend.h"
#include "engine/engine.h"
#include "server/choice.h"
#include "transfer/options.h"

namespace headrace {

class Metrics {
 public:
  // Of one choice.
  struct Record {
    std::chrono::steady_clock::time_point arrival, admission, first_token, last_token;
    size_t prompt_tokens = 0;
    int max_tokens = 0;
  };

  Metrics(const std::string& model_name, const Capacity& capacity, int groups, int max_drafts);
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics();

  // Counts a stretch of a choice, and brings that choice's `record` up to date.
  void count(const ChoiceOutput& output, Record& record);
  void count_unfinished(bool failed);

  // Once for each request whose choices have all finished.
  void count_request(size_t choices_per_prompt, int64_t longest_choice);

  // In Prometheus's text format.
  std::string scrape(const EngineStats& stats, const transfer::Stats& transfers);

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace headrace
