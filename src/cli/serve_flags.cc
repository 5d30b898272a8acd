#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <vector>

#include "cli/foreign_flags.h"
#include "cli/model_flags.h"
#include "cli/serve.h"

namespace headrace {
namespace {

void add_chat_flags(Flags& flags, ServerOptions& options) {
  flags.choice("--tool-call-parser", options.formats.tools,
               {{"hermes", ToolFormat::kHermes},
                {"kimi_k2", ToolFormat::kKimiK2},
                {"kimi_k3", ToolFormat::kKimiK3},
                {"llama4_json", ToolFormat::kLlama4Json},
                {"llama4_pythonic", ToolFormat::kLlama4Pythonic},
                {"qwen3_coder", ToolFormat::kQwen3Xml},
                {"qwen3_xml", ToolFormat::kQwen3Xml}},
               "How the model writes tool calls (from the checkpoint)");
  flags.choice("--reasoning-parser", options.formats.reasoning,
               {{"kimi_k2", ReasoningFormat::kKimiK2},
                {"kimi_k3", ReasoningFormat::kKimiK3},
                {"none", ReasoningFormat::kNone},
                {"qwen3", ReasoningFormat::kQwen3}},
               "How the model marks its reasoning (from the checkpoint)");
  flags.toggle("--enable-auto-tool-choice", options.needs_tool_calls, "Fail to start if tool calls cannot be parsed");
  flags.value("--chat-template", "FILE", "A Jinja file, in place of the checkpoint's template",
              [&options](const std::string& file) {
                if (std::error_code error; !std::filesystem::is_regular_file(file, error)) {
                  throw UsageError(fmt::format("--chat-template names {}, which is not a file", file));
                }
                options.chat_template = file;
              });
  for (const char* flag :
       {"--tool-call-parser", "--reasoning-parser", "--enable-auto-tool-choice", "--chat-template"}) {
    require_tokenizer(flags, flag, options);
  }
}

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
  add_chat_flags(flags, options);
  add_sampling_flags(flags, options);
  add_network_flags(flags, options);
  add_foreign_flags(flags);
}

}  // namespace headrace
