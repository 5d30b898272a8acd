#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "cli/foreign_flags.h"
#include "cli/model_flags.h"
#include "cli/serve.h"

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

}  // namespace

void add_serve_flags(Flags& flags, ServerOptions& options) {
  add_model_flags(flags, options);
  add_conversation_flags(flags, options);
  add_sampling_flags(flags, options);
  add_network_flags(flags, options);
  add_foreign_flags(flags);
}

}  // namespace headrace
