#pragma once

#include "server/server.h"

namespace headrace {

// `headrace plan`: prints what each rank would hold and exchange, from config.json alone. Returns the exit status.
int run_plan(ServerOptions options);

}  // namespace headrace
