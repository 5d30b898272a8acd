// --kv-transfer-config, which is a JSON object with vLLM's keys.
#pragma once

#include <string_view>

#include "transfer/options.h"

namespace headrace {

// Also reads VLLM_NIXL_SIDE_CHANNEL_HOST and _PORT, resolves names, and logs the keys that have no effect. Throws a
// SetupError that names the key at fault.
transfer::Options parse_kv_transfer_config(std::string_view text);

}  // namespace headrace
