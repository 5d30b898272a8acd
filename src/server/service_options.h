#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace headrace {

// Whom the API serves, and how many at once.
struct ServiceOptions {
  std::vector<std::string> api_keys;          // Without any, everybody is served. None is empty.
  size_t max_open_choices = size_t{1} << 16;  // Running or waiting.
  std::optional<double> step_timeout;  // The seconds after which a step is taken to hang. Server gives a default.
  bool takes_priorities = true;
  bool logs_requests = false;
};

}  // namespace headrace
