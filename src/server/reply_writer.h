#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/engine.h"
#include "server/api_error.h"
#include "server/choice.h"
#include "server/request.h"

namespace headrace {

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t cached_tokens = 0;  // The prompt tokens that came from the prefix cache.
};

// Writes one reply in a dialect's form. One thread at a time calls it.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual Dialect dialect() const = 0;

  // What a stream says at intervals, so that it is not taken for dead while its request waits. It may be empty.
  virtual std::string_view heartbeat() const { return {}; }

  virtual void write_whole(std::span<const ChoiceOutput> choices, const Usage& usage, std::string& out) = 0;

  // These append server-sent events.
  virtual void write_start(const Usage& /*usage*/, std::string& /*out*/) {}
  virtual void write_chunk(const ChoiceOutput& output, std::string& out) = 0;
  virtual void write_end(const Usage& usage, std::string& out) = 0;

  // Unlike the others, it may be called at any time.
  virtual void write_failure(const ApiError& error, std::string& out) const = 0;
};

// What a dialect makes of a request's body.
struct Job {
  std::shared_ptr<const Request> request;
  std::vector<Generation> generations;
  std::shared_ptr<ReplyWriter> writer;
  std::string id;
  std::chrono::steady_clock::time_point arrival;
};

inline Job make_job(ValidRequest valid, std::shared_ptr<ReplyWriter> writer) {
  return {.request = std::make_shared<const Request>(std::move(valid.request)),
          .generations = std::move(valid.generations),
          .writer = std::move(writer)};
}

}  // namespace headrace
