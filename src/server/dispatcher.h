// Runs jobs on the engine, and carries their tokens to the clients.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "engine/engine.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/reply_writer.h"
#include "server/service_options.h"
#include "server/worker_pool.h"
#include "text/tokenizer.h"

namespace headrace {

inline constexpr const char* kStoppingMessage = "the server is stopping";

// About what the server and the engine hold for a job until it ends, apart from its output.
size_t bytes_to_run(const Job& job);

// Lives on the network thread. Each job belongs to its connection, and is cancelled when that lets go of it.
class Dispatcher {
 public:
  // The tokenizer may be null.
  Dispatcher(Engine& engine, HttpServer& http, Metrics& metrics, const Tokenizer* tokenizer,
             const ServiceOptions& options);

  void start(Job job, const Exchange& exchange);

  // Takes what the engine's listener got.
  void deliver(std::vector<Progress> step);

  // Fails every job, open or to come.
  void stop(const std::string& reason);

 private:
  class Reply;
  struct Recipient {
    Reply* reply;
    size_t choice;
  };

  Engine& engine_;
  HttpServer& http_;
  Metrics& metrics_;
  const Tokenizer* tokenizer_;
  const ServiceOptions& options_;
  std::optional<std::string> why_stopped_;
  std::unordered_set<Reply*> replies_;
  std::unordered_map<SequenceId, Recipient> recipients_;  // Of the sequences that are still wanted.
  WorkerPool writers_;
};

}  // namespace headrace
