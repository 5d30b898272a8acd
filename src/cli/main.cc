// The `headrace` command.
#include <fmt/format.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "cli/bench.h"
#include "cli/chat.h"
#include "cli/command_line.h"
#include "cli/flags.h"
#include "cli/foreign_flags.h"
#include "cli/model_flags.h"
#include "cli/plan.h"
#include "cli/serve.h"
#include "ranks/launcher.h"
#include "ranks/ranks.h"
#include "server/server.h"

namespace headrace {
namespace {

constexpr int kUsageError = 2;

void add_chat_flags(Flags& flags, ChatOptions& options, ServerOptions& server) {
  flags.text("--system-prompt", options.system_prompt, "TEXT", "The conversation's first message");
  flags.number("--temperature", options.temperature, 0.0, 1000.0, "Of every reply (the checkpoint's)");
  flags.count("--max-tokens", options.max_tokens, "The most tokens in a reply (as many as fit)");
  flags.text("--reasoning-effort", options.reasoning_effort, "TEXT", "How much to think; none turns thinking off");
  add_model_flags(flags, server);
  add_conversation_flags(flags, server);
  add_foreign_flags(flags);
  flags.then([&flags, &server] {
    if (server.skip_tokenizer_init) throw UsageError("chat needs the tokenizer; leave out --skip-tokenizer-init");
    if (!flags.given("--max-num-seqs")) server.backend.max_num_seqs = 1;
  });
}

void add_bench_flags(Flags& flags, BenchOptions& options, ServerOptions& server) {
  flags.counts("--streams", options.streams, "Numbers of concurrent streams at which to time decoding (1,8)");
  flags.counts("--prompt-len", options.prompt_lengths, "Prompt tokens of each stream (1024)");
  flags.count("--output-len", options.output_length, "Tokens to time in each stream (128)");
  flags.counts("--first-token", options.first_token_lengths, "Prompt lengths at which to time the first token");
  flags.count("--repeats", options.repeats, "First-token times to take the median of (3)");
  flags.number("--temperature", options.temperature, 0.0, 1000.0, "Of every request (0)");
  flags.share("--top-p", options.top_p, "Of every request (1)");
  flags.number("--logprobs", options.logprobs, 0, kMaxTopLogprobs, "Top logprobs to ask for with each token");
  flags.text("--json-schema", options.json_schema, "FILE", "A JSON schema that constrains every request");
  flags.toggle("--json", options.json, "Print JSON in place of the table");
  add_model_flags(flags, server);
  add_foreign_flags(flags);
  // Replies to random prompts tend to repeat themselves, which would flatter the drafts that are on by default.
  flags.then([&flags, &server] {
    if (!flags.given("--speculative-config")) server.speculation.enabled = false;
  });
}

bool parse(Flags& program, const std::vector<std::string>& typed) {
  const CommandLine line(typed);
  try {
    return program.parse(line.words());
  } catch (const UsageError& error) {
    throw UsageError(line.explain(error.what()));
  }
}

// Under mpirun or srun all ranks read one command line, and only the first needs to remark on it.
bool is_later_rank() { return ranks::launched_rank().value_or(ranks::LaunchedRank{}).rank > 0; }

int run(const std::vector<std::string>& typed) {
  if (is_later_rank() && typed.size() == 1 && typed.front() == ranks::kFollowCommand) return follow();
  ranks::undo_default_binding();
  Flags program("headrace", "An inference server for hybrid linear-attention mixture-of-experts models.",
                HEADRACE_VERSION);
  ServerOptions options;
  Flags& serve = program.command("serve", "Serve a model over the OpenAI API");
  add_serve_flags(serve, options);
  ChatOptions chat_options;
  Flags& chat = program.command("chat", "Talk to a model in the terminal");
  add_chat_flags(chat, chat_options, options);
  BenchOptions bench_options;
  Flags& bench = program.command("bench", "Measure a model's speed, beside the hardware's limit");
  add_bench_flags(bench, bench_options, options);
  Flags& plan = program.command("plan", "Print the memory and the traffic of each rank that `serve` would run");
  add_serve_flags(plan, options);

  if (is_later_rank()) spdlog::set_level(spdlog::level::warn);
  if (!parse(program, typed)) return EXIT_SUCCESS;
  if (plan.chosen()) return is_later_rank() ? EXIT_SUCCESS : run_plan(options);
  if (is_later_rank() && options.ranks.layout.ranks() > 1) return follow(options.ranks);
  spdlog::set_level(spdlog::level::info);
  if (serve.chosen()) return run_serve(options);
  if (chat.chosen()) return run_chat(options, chat_options);
  if (bench.chosen()) return run_bench(options, bench_options);
  fmt::print(stderr, "{}", program.help());
  return kUsageError;
}

}  // namespace
}  // namespace headrace

int main(int count, char** values) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("headrace"));
  spdlog::set_pattern("%H:%M:%S %^%l%$: %v");
  try {
    return headrace::run({values + 1, values + count});
  } catch (const headrace::UsageError& error) {
    if (!headrace::is_later_rank()) fmt::print(stderr, "{}\nRun with --help for more information.\n", error.what());
    return headrace::kUsageError;
  } catch (const std::exception& error) {
    spdlog::error("{}", error.what());
    return EXIT_FAILURE;
  }
}
