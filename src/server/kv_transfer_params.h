// A request's `kv_transfer_params`, as routers send them to vLLM's NixlConnector. They are alike in every dialect.
#pragma once

#include "backend/backend.h"
#include "server/field.h"
#include "server/reply_writer.h"
#include "transfer/transfers.h"

namespace headrace {

// Makes the job export or import its prompts' caches. `transfers` is null without --kv-transfer-config. It hashes the
// prompts, so keep it off the network thread. Throws a RequestError.
void apply_kv_transfer_params(const Field& params, transfer::Transfers* transfers, const Capacity& capacity, Job& job);

}  // namespace headrace
