// The `headrace` command. Flags have vLLM's names and meanings.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <map>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "cli/bench.h"
#include "cli/serve.h"
#include "core/error.h"
#include "server/server.h"

namespace headrace {
namespace {

constexpr int kUsageError = 2;
constexpr int kMaxCount = 1 << 30;
constexpr int kMaxSequences = 4096;

template <typename T>
using Choices = std::map<std::string, T, std::less<>>;

template <typename T>
T choose(std::string_view setting, std::string_view word, const Choices<T>& choices) {
  if (const auto found = choices.find(word); found != choices.end()) return found->second;
  throw CLI::ValidationError(fmt::format("{} must be one of {}, and `{}` is not supported", setting,
                                         fmt::join(std::views::keys(choices), ", "), word));
}

template <typename T>
void add_choice(CLI::App& command, const std::string& flag, T& target, const Choices<T>& choices,
                const std::string& help) {
  command
      .add_option_function<std::string>(
          flag, [flag, &target, choices](const std::string& word) { target = choose(flag, word, choices); }, help)
      ->type_name(fmt::to_string(fmt::join(std::views::keys(choices), "|")));
}

// As in vLLM, 32k is 32,000 and 32K is 32,768.
int parse_count(const std::string& flag, const std::string& text, int most = kMaxCount) {
  static const Choices<double> kUnits{{"", 1}, {"k", 1e3}, {"K", 0x1p10}, {"m", 1e6}, {"M", 0x1p20}};
  double number = 0;
  const char* end = text.data() + text.size();
  const auto unit = kUnits.find(std::string_view(std::from_chars(text.data(), end, number).ptr, end));
  const double count = unit != kUnits.end() ? number * unit->second : 0;
  if (count >= 1 && count <= most && std::abs(count - std::round(count)) < 1e-6)
    return static_cast<int>(std::round(count));
  throw CLI::ValidationError(
      fmt::format("{} must be a whole number from 1 to {}, such as 4096 or 32k, and is `{}`", flag, most, text));
}

template <typename Count>
void add_count(CLI::App& command, const std::string& flag, Count& target, const std::string& help,
               int most = kMaxCount) {
  command
      .add_option_function<std::string>(
          flag, [flag, &target, most](const std::string& text) { target = parse_count(flag, text, most); }, help)
      ->type_name("N");
}

void add_capacity_flags(CLI::App& command, BackendOptions& options) {
  const auto set_length = [&options](const std::string& text) {
    if (text != "auto" && text != "-1") options.max_model_len = parse_count("--max-model-len", text);
  };
  const auto set_utilization = [&options](double share) {
    if (std::isnan(share) || share <= 0 || share > 1) {
      throw CLI::ValidationError("--gpu-memory-utilization must be above 0 and at most 1");
    }
    options.gpu_memory_utilization = share;
  };
  command
      .add_option_function<std::string>("--max-model-len", set_length,
                                        "Tokens in a prompt and its reply (the model's limit, or what fits)")
      ->type_name("N");
  add_count(command, "--max-num-seqs", options.max_num_seqs,
            fmt::format("Sequences in a step ({})", options.max_num_seqs), kMaxSequences);
  add_count(command, "--max-num-batched-tokens", options.max_num_batched_tokens,
            fmt::format("Tokens in a step ({})", options.max_num_batched_tokens));
  command.add_option_function<double>(
      "--gpu-memory-utilization", set_utilization,
      fmt::format("The share of GPU memory to use ({})", options.gpu_memory_utilization));
  add_count(command, "--num-gpu-blocks-override", options.pages, "Pages in the cache, in place of what memory allows");
  command.add_flag("--enforce-eager,!--no-enforce-eager", options.enforce_eager, "Launch kernels without CUDA graphs");
}

void add_speculation_flag(CLI::App& command, SpeculativeConfig& config) {
  const auto set_config = [&config](const std::string& text) {
    try {
      config = parse_speculative_config(text);
    } catch (const SetupError& error) {
      throw CLI::ValidationError(error.what());
    }
  };
  command.add_option_function<std::string>("--speculative-config", set_config, R"(Drafts, such as {"method": "mtp"})")
      ->type_name("JSON");
}

// The flags of every command that loads a model.
void add_model_flags(CLI::App& command, ServerOptions& options) {
  command.add_option("MODEL,--model", options.model, "A folder or a Hugging Face id")->required();
  command.add_option("--revision", options.revision, "The branch, tag or commit to download (main)");
  add_choice(command, "--device", options.device,
             {{"auto", Device::kAuto}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}}, "Where to run (auto)");
  add_choice(command, "--dtype", options.dtype,
             {{"auto", std::nullopt}, {"bfloat16", DType::kBFloat16}, {"float32", DType::kFloat32}},
             "The type of activations and caches (auto)");
  add_choice(command, "--quantization", options.quantize_fp8, {{"fp8", true}}, "Quantise the weights while they load");
  add_choice(command, "--load-format", options.dummy_weights,
             {{"auto", false}, {"safetensors", false}, {"dummy", true}},
             "dummy makes random weights from config.json alone (auto)");
  command.add_flag("--trust-remote-code", "Accepted; a checkpoint's code is never run");
  add_capacity_flags(command, options.backend);
  add_speculation_flag(command, options.speculation);

  CLI::Option* skip =
      command.add_flag("--skip-tokenizer-init", options.skip_tokenizer_init, "Take and give token ids only");
  command.add_option("--tokenizer", options.tokenizer, "A folder or a Hugging Face id, in place of the model's own")
      ->excludes(skip);
  command.add_option("--seed", options.seed, "Makes requests without a seed repeat from run to run");

  command.parse_complete_callback([&options] {
    const char* poison = std::getenv("HEADRACE_POISON");
    if (poison == nullptr || *poison == '\0') return;
    options.backend.poison = choose<Poison>("HEADRACE_POISON", poison,
                                            {{"nan", Poison::kNan}, {"huge", Poison::kHuge}, {"zero", Poison::kZero}});
  });
}

void add_parser_flags(CLI::App& command, ServerOptions& options) {
  add_choice(command, "--tool-call-parser", options.formats.tools,
             {{"hermes", ToolFormat::kHermes},
              {"kimi_k2", ToolFormat::kKimiK2},
              {"kimi_k3", ToolFormat::kKimiK3},
              {"llama4_json", ToolFormat::kLlama4Json},
              {"llama4_pythonic", ToolFormat::kLlama4Pythonic},
              {"qwen3_coder", ToolFormat::kQwen3Xml},
              {"qwen3_xml", ToolFormat::kQwen3Xml}},
             "How the model writes tool calls (from the checkpoint)");
  add_choice(command, "--reasoning-parser", options.formats.reasoning,
             {{"kimi_k2", ReasoningFormat::kKimiK2},
              {"kimi_k3", ReasoningFormat::kKimiK3},
              {"none", ReasoningFormat::kNone},
              {"qwen3", ReasoningFormat::kQwen3}},
             "How the model marks its reasoning (from the checkpoint)");
  command.add_flag("--enable-auto-tool-choice", options.needs_tool_calls,
                   "Fail to start if tool calls cannot be parsed");
  for (const char* flag : {"--tool-call-parser", "--reasoning-parser", "--enable-auto-tool-choice"}) {
    command.get_option(flag)->excludes("--skip-tokenizer-init");
  }
}

void add_serve_flags(CLI::App& command, ServerOptions& options) {
  add_model_flags(command, options);
  add_parser_flags(command, options);
  command
      .add_option_function<std::string>(
          "--chat-template", [&options](const std::string& file) { options.chat_template = file; },
          "A Jinja file, in place of the checkpoint's template")
      ->check(CLI::ExistingFile)
      ->excludes("--skip-tokenizer-init");
  command.add_option("--host", options.host, "The address to listen on (127.0.0.1)");
  command.add_option("--port", options.port, "The port to listen on; 0 picks a free one (8000)");
  command.add_option("--served-model-name", options.served_model_names, "The names that clients use (MODEL)");
}

void add_counts(CLI::App& command, const std::string& flag, std::vector<int>& target, const std::string& help) {
  const auto set_counts = [flag, &target](const std::vector<std::string>& texts) {
    target.clear();
    for (const std::string& text : texts) target.push_back(parse_count(flag, text));
  };
  command.add_option_function<std::vector<std::string>>(flag, set_counts, help)
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("N,");
}

void add_bench_flags(CLI::App& command, BenchOptions& options) {
  add_counts(command, "--streams", options.streams, "Numbers of concurrent streams at which to time decoding (1,8)");
  add_counts(command, "--prompt-len", options.prompt_lengths, "Prompt tokens of each stream (1024)");
  add_count(command, "--output-len", options.output_length, "Tokens to time in each stream (128)");
  add_counts(command, "--first-token", options.first_token_lengths, "Prompt lengths at which to time the first token");
  add_count(command, "--repeats", options.repeats, "First-token times to take the median of (3)");
  command.add_option("--temperature", options.temperature, "Of every request (0)");
  command.add_option("--top-p", options.top_p, "Of every request (1)");
  command.add_option("--logprobs", options.logprobs, "Top logprobs to ask for with each token");
  command.add_option("--json-schema", options.json_schema, "A file with a JSON schema that constrains every request");
  command.add_flag("--json", options.json, "Print JSON in place of the table");
}

// CLI11 takes the arguments last first. A flag may be spelled with underscores, as in --max_model_len.
std::vector<std::string> read_arguments(int count, char** values) {
  std::vector<std::string> arguments(values + 1, values + count);
  for (std::string& argument : arguments) {
    if (argument.starts_with("--")) std::replace(argument.begin(), std::ranges::find(argument, '='), '_', '-');
  }
  std::ranges::reverse(arguments);
  return arguments;
}

int run(int count, char** values) {
  CLI::App app("An inference server for hybrid linear-attention mixture-of-experts models.", "headrace");
  app.set_version_flag("--version", HEADRACE_VERSION);
  app.require_subcommand(0, 1);
  ServerOptions options;
  CLI::App* serve = app.add_subcommand("serve", "Serve a model over the OpenAI API");
  serve->option_defaults()->take_last();  // So that a script's own flags can be overridden at the end.
  add_serve_flags(*serve, options);
  BenchOptions bench_options;
  CLI::App* bench = app.add_subcommand("bench", "Measure a model's speed, beside the hardware's limit");
  add_bench_flags(*bench, bench_options);
  add_model_flags(*bench, options);

  try {
    app.parse(read_arguments(count, values));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : kUsageError;
  }
  if (serve->parsed()) return run_serve(options);
  // Replies to random prompts tend to repeat themselves, which would flatter the drafts that are on by default.
  if (bench->parsed() && bench->count("--speculative-config") == 0) options.speculation.enabled = false;
  if (bench->parsed()) return run_bench(options, bench_options);
  fmt::print(stderr, "{}", app.help());
  return kUsageError;
}

}  // namespace
}  // namespace headrace

int main(int count, char** values) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("headrace"));
  spdlog::set_pattern("%H:%M:%S %^%l%$: %v");
  try {
    return headrace::run(count, values);
  } catch (const std::exception& error) {
    spdlog::error("{}", error.what());
    return EXIT_FAILURE;
  }
}
