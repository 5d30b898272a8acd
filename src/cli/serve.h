#pragma once

#include "server/server.h"

namespace headrace {

// `headrace serve`: serves until SIGINT or SIGTERM, or until the engine fails. Returns the exit status.
int run_serve(const ServerOptions& options);

}  // namespace headrace
