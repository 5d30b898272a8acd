#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "server/server.h"

namespace headrace {

struct BenchOptions {
  // If both are empty, a few common sizes are measured.
  std::vector<int> streams;
  std::vector<int> first_token_lengths;

  std::vector<int> prompt_lengths{1024};  // Each is measured with each number of streams.
  int output_length = 128;
  int repeats = 3;  // Of each first-token time, after a warm-up.

  double temperature = 0;
  double top_p = 1;
  std::optional<int> logprobs;
  std::optional<std::filesystem::path> json_schema;  // That every request's output is to satisfy.

  bool json = false;
};

// `headrace bench`: serves the model on a loopback port, measures it over HTTP and prints the results.
// Returns the exit status.
int run_bench(ServerOptions server_options, BenchOptions options);

}  // namespace headrace
