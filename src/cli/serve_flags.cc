#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <string>
#include <vector>

#include "cli/foreign_flags.h"
#include "cli/model_flags.h"
#include "cli/serve.h"
#include "core/error.h"
#include "ranks/launcher.h"
#include "server/kv_transfer_config.h"

namespace headrace {
namespace {

void add_sampling_flags(Flags& flags, ServerOptions& options) {
  flags.choice("--generation-config", options.uses_generation_config, {{"auto", true}, {"vllm", false}},
               "Whether sampling defaults come from generation_config.json, or are neutral (auto)");
  add_json_flag(flags, "--override-generation-config", options.generation_overrides,
                "Sampling defaults to merge into those");
}

void add_network_flags(Flags& flags, ServerOptions& options) {
  flags.text("--host", options.host, "TEXT", "The address to listen on (127.0.0.1)");
  flags.number<uint16_t>("--port", options.port, 0, std::numeric_limits<uint16_t>::max(),
                         "The port to listen on; 0 picks a free one (8000)");
  flags.values("--served-model-name", "TEXT", "The names that clients use (MODEL)",
               [&options](const std::vector<std::string>& names) { options.served_model_names = names; });
}

void add_key_flag(Flags& flags, std::vector<std::string>& keys) {
  if (const char* key = std::getenv("VLLM_API_KEY"); key != nullptr && *key != '\0') keys = {key};
  flags.values("--api-key", "KEY", "Keys of which a request must have one (VLLM_API_KEY)",
               [&keys](const std::vector<std::string>& given) {
                 // Most likely a script's variable is not set, and the server must not be left open for that.
                 if (std::ranges::contains(given, "")) throw UsageError("--api-key must not be empty");
                 keys = given;
               });
}

void add_service_flags(Flags& flags, ServerOptions& options) {
  constexpr double kDay = 24 * 3600;
  ServiceOptions& service = options.service;
  add_key_flag(flags, service.api_keys);
  flags.count("--max-num-queued-reqs", service.max_open_choices,
              fmt::format("Requests that may run or wait; further ones get a 429 ({})", service.max_open_choices));
  flags.choice("--scheduling-policy", service.takes_priorities, {{"fcfs", false}, {"priority", true}},
               "fcfs refuses requests that have a priority (priority)");
  // mpirun would kill the server before open requests get their error, also when it has lost a rank.
  if (ranks::is_under_mpirun()) options.shutdown_timeout = 0;
  flags.number("--shutdown-timeout", options.shutdown_timeout, 0.0, kDay,
               fmt::format("Seconds that open requests get to finish after SIGTERM ({})", options.shutdown_timeout));
  flags.number("--step-timeout", service.step_timeout, 0.1, kDay,
               "Seconds without a step after which /health fails (60 on a GPU, 300 on the CPU)");
  flags.toggle("--enable-log-requests", service.logs_requests, "Log each request's id, outcome and counts of tokens");
}

void add_transfer_flag(Flags& flags, ServerOptions& options) {
  flags.value("--kv-transfer-config", "JSON",
              R"(Separate prefill and decode: {"kv_connector": "NixlConnector", "kv_role": ...})",
              [&options](const std::string& text) {
                try {
                  options.transfer = parse_kv_transfer_config(text);
                } catch (const SetupError& error) {
                  throw UsageError(error.what());
                }
              });
}

}  // namespace

void add_serve_flags(Flags& flags, ServerOptions& options) {
  add_model_flags(flags, options);
  add_conversation_flags(flags, options);
  add_sampling_flags(flags, options);
  add_network_flags(flags, options);
  add_service_flags(flags, options);
  add_transfer_flag(flags, options);
  add_foreign_flags(flags);
}

}  // namespace headrace
