#pragma once

#include "cli/flags.h"
#include "server/server.h"

namespace headrace {

void add_serve_flags(Flags& flags, ServerOptions& options);

// `headrace serve`: serves until SIGINT or SIGTERM, or until the engine fails. Returns the exit status.
int run_serve(const ServerOptions& options);

}  // namespace headrace
