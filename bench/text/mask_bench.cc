// Usage: mask_bench TOKENIZER_FOLDER SCHEMA_FILE...
// Prints how long each schema takes to compile, and the processor time of a token's mask along random outputs.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <ctime>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <vector>

#include "core/mapped_file.h"
#include "grammar/compiler.h"
#include "grammar/reply_grammar.h"

namespace headrace {
namespace {

constexpr size_t kTokens = 20000;
constexpr size_t kLongestOutput = 2000;

// Of all threads, since some masks have one of their own.
double processor_microseconds() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) * 1e6 + static_cast<double>(time.tv_nsec) / 1e3;
}

// A model closes its strings far sooner than a uniform draw would.
Token draw(std::span<const uint32_t> mask, Token quote, std::mt19937& random) {
  if ((mask[quote / 32] >> quote % 32 & 1) != 0 && random() % 16 == 0) return quote;
  int count = 0;
  for (const uint32_t word : mask) count += std::popcount(word);
  int skipped = static_cast<int>(random() % count);
  size_t index = 0;
  for (; skipped >= std::popcount(mask[index]); ++index) skipped -= std::popcount(mask[index]);
  uint32_t word = mask[index];
  for (; skipped > 0; --skipped) word &= word - 1;
  return static_cast<Token>(index * 32 + std::countr_zero(word));
}

std::vector<double> time_masks(const Grammar& grammar, const Tokenizer& tokenizer) {
  const Token quote = tokenizer.encode("\"", AddSpecialTokens::kNo).back();
  std::vector<uint32_t> mask(mask_words(tokenizer.size()));
  std::vector<double> times;
  std::mt19937 random(1);
  while (times.size() < kTokens) {
    const std::shared_ptr<Constraint> constraint = grammar.start();
    constraint->fill_masks({}, mask);
    for (size_t length = 0; length < kLongestOutput; ++length) {
      const Token token = draw(mask, quote, random);
      const double start = processor_microseconds();
      constraint->advance(token);
      const bool goes_on = constraint->restricts();
      if (goes_on) constraint->fill_masks({}, mask);
      times.push_back(processor_microseconds() - start);
      if (!goes_on) break;
    }
  }
  std::ranges::sort(times);
  return times;
}

void run(const char* folder, std::span<char*> files) {
  const Tokenizer tokenizer(folder);
  const GrammarCompiler compiler(tokenizer, tokenizer.size(), {tokenizer.named("eos_token").value()});
  const auto time_compiling = [&](const Json& schema) {
    const auto start = std::chrono::steady_clock::now();
    ReplyGrammar reply(tokenizer, tokenizer.size(), {});
    reply.set_json(schema, Strictness::kRefuse, std::nullopt);
    const std::shared_ptr<const Grammar> grammar = compiler.compile(std::move(reply).finish({}));
    return std::pair(grammar,
                     std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  };
  fmt::print("{} tokens; the first grammar waits {:.0f} ms more\n", tokenizer.size(),
             time_compiling({{"const", 0}}).second);
  for (const char* file : files) {
    const auto [grammar, milliseconds] = time_compiling(Json::parse(MappedFile(file).text()));
    const std::vector<double> times = time_masks(*grammar, tokenizer);
    fmt::print("{}: compiles in {:.0f} ms; a mask takes {:.1f} us on average, and 99 in 100 at most {:.1f}\n", file,
               milliseconds, std::reduce(times.begin(), times.end()) / static_cast<double>(times.size()),
               times[times.size() * 99 / 100]);
  }
}

}  // namespace
}  // namespace headrace

int main(int count, char** arguments) {
  if (count < 3) {
    fmt::print(stderr, "usage: mask_bench TOKENIZER_FOLDER SCHEMA_FILE...\n");
    return 2;
  }
  headrace::run(arguments[1], std::span(arguments, count).subspan(2));
}
