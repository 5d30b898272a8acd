#include "cli/model_flags.h"

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "core/json.h"

namespace headrace {
namespace {

constexpr int kMaxSequences = 4096;
constexpr int kMaxRanksOnAxis = 1024;
constexpr double kMaxSpillGibibytes = 1 << 20;

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void add_loading_flags(Flags& flags, ServerOptions& options) {
  flags.text("MODEL,--model", options.model, "TEXT", "A folder or a Hugging Face id");
  flags.require("--model");
  flags.value("--config", "FILE", "A YAML file of flags, which those given here override",
              [](const std::string&) {});  // CommandLine has read it.
  flags.text("--revision", options.revision, "TEXT", "The branch, tag or commit to download (main)");
  flags.choice("--device", options.device, {{"auto", Device::kAuto}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}},
               "Where to run (auto)");
  flags.choice("--dtype", options.dtype,
               {{"auto", std::nullopt},
                {"bfloat16", DType::kBFloat16},
                {"float", DType::kFloat32},
                {"float32", DType::kFloat32}},
               "The type of activations and caches (auto)");
  flags.choice("--quantization", options.quantize_fp8, {{"fp8", true}}, "Quantise the weights while they load");
  flags.choice("--load-format", options.dummy_weights,
               {{"auto", false}, {"dummy", true}, {"fastsafetensors", false}, {"safetensors", false}},
               "dummy makes random weights from config.json alone (auto)");
  add_json_flag(flags, "--hf-overrides", options.config_overrides, "Settings to merge into config.json");
  flags.toggle("--skip-tokenizer-init", options.skip_tokenizer_init, "Take and give token ids only");
  flags.text("--tokenizer", options.tokenizer, "TEXT", "A folder or a Hugging Face id, in place of the model's own");
  require_tokenizer(flags, "--tokenizer", options);
}

void add_capacity_flags(Flags& flags, BackendOptions& options) {
  flags.value("--max-model-len", "N", "Tokens in a prompt and its reply (the model's limit, or what fits)",
              [&options](const std::string& text) {
                if (text != "auto" && text != "-1") options.max_model_len = parse_count("--max-model-len", text);
              });
  flags.count("--max-num-seqs", options.max_num_seqs, fmt::format("Sequences in a step ({})", options.max_num_seqs),
              kMaxSequences);
  flags.count("--max-num-batched-tokens", options.max_num_batched_tokens,
              fmt::format("Tokens in a step ({} on a GPU, fewer on the CPU)", options.max_num_batched_tokens));
  flags.share("--gpu-memory-utilization", options.gpu_memory_utilization,
              fmt::format("The share of GPU memory to use ({})", options.gpu_memory_utilization));
  flags.share("--free-gpu-memory-fraction", options.free_memory_fraction,
              "The cache's greatest share of what the model leaves free (1)");
  flags.count("--num-gpu-blocks-override", options.pages, "Pages in the cache, in place of what memory allows");
  flags.toggle("--enforce-eager", options.enforce_eager, "Launch kernels without CUDA graphs");
}

void add_cache_flags(Flags& flags, ServerOptions& options) {
  flags.toggle("--enable-prefix-caching", options.prefix_caching, "Reuse the work of earlier requests (on)");
  flags.number<double>("--kv-offloading-size", options.spill_gibibytes, 0, kMaxSpillGibibytes,
                       "GiB of host memory for the prefix cache (at most 8 with a GPU, and none without)");
  flags.then([&options] {
    if (!options.prefix_caching && options.spill_gibibytes > 0) {
      throw UsageError("--kv-offloading-size excludes --no-enable-prefix-caching");
    }
  });
}

// trtllm-serve counts all ranks in its tensor size, and then says how attention and the experts use them.
void add_trtllm_rank_flags(Flags& flags, RankLayout& layout) {
  flags.toggle("--enable-attention-dp", "", [&layout](bool on) {
    if (on) layout.data *= std::exchange(layout.tensor, 1);
  });
  flags.value("--ep-size", "", "", [&layout](const std::string& text) {
    const int size = parse_count("--ep-size", text);
    if (size == 1) return;
    if (size != layout.ranks()) {
      throw UsageError(fmt::format("--ep-size {} is not supported: it must be 1 or the number of ranks, which is {}",
                                   size, layout.ranks()));
    }
    layout.split_experts = true;
  });
}

void add_rank_flags(Flags& flags, RankOptions& options) {
  RankLayout& layout = options.layout;
  flags.count("--tensor-parallel-size", layout.tensor, "-tp: ranks that share each request's heads and widths (1)",
              kMaxRanksOnAxis);
  flags.count("--data-parallel-size", layout.data, "-dp: groups of such ranks, each with its own requests (1)",
              kMaxRanksOnAxis);
  flags.toggle("--enable-expert-parallel", layout.split_experts, "Give each rank whole experts, not a part of each");
  add_trtllm_rank_flags(flags, layout);
  flags.number("--rank-timeout", options.timeout, 1.0, 86400.0,
               fmt::format("Seconds after which a silent rank counts as lost ({})", options.timeout));
}

void add_speculation_flag(Flags& flags, SpeculativeConfig& config) {
  flags.value("--speculative-config", "JSON", R"(Drafts, such as {"method": "mtp"})",
              [&config](const std::string& text) {
                try {
                  config = parse_speculative_config(text);
                } catch (const SetupError& error) {
                  throw UsageError(error.what());
                }
              });
}

void read_variables(ServerOptions& options) {
  options.allows_longer_context = variable("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1";
  if (const std::string_view poison = variable("HEADRACE_POISON"); !poison.empty()) {
    options.backend.poison = choose<Poison>("HEADRACE_POISON", poison,
                                            {{"nan", Poison::kNan}, {"huge", Poison::kHuge}, {"zero", Poison::kZero}});
  }
}

}  // namespace

void add_model_flags(Flags& flags, ServerOptions& options) {
  add_loading_flags(flags, options);
  add_capacity_flags(flags, options.backend);
  flags.then([&flags, &options] { options.has_own_step_size = flags.given("--max-num-batched-tokens"); });
  add_cache_flags(flags, options);
  add_rank_flags(flags, options.ranks);
  add_speculation_flag(flags, options.speculation);
  flags.number<uint64_t>("--seed", options.seed, 0, std::numeric_limits<uint64_t>::max(),
                         "Makes requests without a seed repeat from run to run");
  flags.then([&options] { read_variables(options); });
}

void add_conversation_flags(Flags& flags, ServerOptions& options) {
  flags.choice("--tool-call-parser", options.formats.tools,
               {{"auto", std::nullopt},
                {"hermes", ToolFormat::kHermes},
                {"kimi_k2", ToolFormat::kKimiK2},
                {"kimi_k3", ToolFormat::kKimiK3},
                {"llama4_json", ToolFormat::kLlama4Json},
                {"llama4_pythonic", ToolFormat::kLlama4Pythonic},
                {"qwen3", std::nullopt},  // trtllm-serve's name for both of Qwen's formats.
                {"qwen3_coder", ToolFormat::kQwen3Xml},
                {"qwen3_xml", ToolFormat::kQwen3Xml}},
               "How the model writes tool calls (from the checkpoint)");
  flags.choice("--reasoning-parser", options.formats.reasoning,
               {{"auto", std::nullopt},
                {"deepseek-r1", ReasoningFormat::kQwen3},
                {"deepseek_r1", ReasoningFormat::kQwen3},
                {"kimi_k2", ReasoningFormat::kKimiK2},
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
  add_json_flag(flags, "--default-chat-template-kwargs", options.default_template_kwargs,
                "Variables for the chat template, which a request can override");
  for (const char* flag : {"--tool-call-parser", "--reasoning-parser", "--enable-auto-tool-choice", "--chat-template",
                           "--default-chat-template-kwargs"}) {
    require_tokenizer(flags, flag, options);
  }
}

void add_json_flag(Flags& flags, const std::string& name, std::string& target, const std::string& help) {
  flags.value(name, "JSON", help, [name, &target](const std::string& text) {
    if (!SortedJson::parse(text, nullptr, false).is_object()) {
      throw UsageError(fmt::format(R"({} must be a JSON object, such as '{{"key": 1}}')", name));
    }
    target = text;
  });
}

void require_tokenizer(Flags& flags, const std::string& name, const ServerOptions& options) {
  flags.then([&flags, name, &options] {
    if (options.skip_tokenizer_init && flags.given(name)) {
      throw UsageError(fmt::format("{} excludes --skip-tokenizer-init", name));
    }
  });
}

}  // namespace headrace
