// The program that compiles grammars for a server. worker_protocol.h tells what it reads and writes.
#include <sys/resource.h>
#include <unistd.h>
#include <xgrammar/xgrammar.h>

#include <boost/algorithm/hex.hpp>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/json.h"
#include "grammar/source.h"
#include "grammar/worker_protocol.h"

namespace headrace {
namespace {

constexpr rlim_t kMostMemoryBytes = rlim_t{2} << 30;
constexpr size_t kMostCompiledBytes = size_t{32} << 20;
constexpr size_t kLongestMessage = 500;

xgrammar::Grammar parse(const Json& part, const xgrammar::TokenizerInfo& vocabulary) {
  const auto& text = part.at(1).get_ref<const std::string&>();
  switch (part.at(0).get<Notation>()) {
    case Notation::kEbnf:
      return xgrammar::Grammar::FromEBNF(text);
    case Notation::kLark:
      return xgrammar::Grammar::FromLark(text, vocabulary);
    case Notation::kRegex:
      return xgrammar::Grammar::FromRegex(text);
    case Notation::kStructuralTag:
      break;
  }
  const auto result = xgrammar::Grammar::FromStructuralTag(text, vocabulary);
  if (result.index() == 0) return std::get<0>(result);
  throw std::runtime_error(std::visit([](const auto& error) { return error.what(); }, std::get<1>(result)));
}

xgrammar::Grammar assemble(const Json& source, const xgrammar::TokenizerInfo& vocabulary) {
  std::vector<xgrammar::Grammar> alternatives;
  for (const Json& parts : source.at("alternatives")) {
    std::vector<xgrammar::Grammar> sequence;
    for (const Json& part : parts) sequence.push_back(parse(part, vocabulary));
    alternatives.push_back(xgrammar::Grammar::Concat(sequence));
  }
  return xgrammar::Grammar::Concat({parse(source.at("opening"), vocabulary), xgrammar::Grammar::Union(alternatives)});
}

// XGrammar puts the time and its own source file before a message.
std::string refusal(std::string_view verdict, std::string_view message) {
  if (message.starts_with('[')) message.remove_prefix(message.find(": ") + 2);
  const std::string reason(message.substr(0, std::min(message.find('\n'), kLongestMessage)));
  return kRefusalMark + Json(std::string(verdict) + reason).dump(-1, ' ', false, Json::error_handler_t::replace);
}

// XGrammar warns of whatever it passes over, so a warning is a refusal too.
std::string answer(const Json& source, const xgrammar::TokenizerInfo& vocabulary, xgrammar::GrammarCompiler& compiler) {
  static std::stringbuf warnings;
  warnings.str("");
  std::cerr.rdbuf(&warnings);
  try {
    const xgrammar::CompiledGrammar compiled = compiler.CompileGrammar(assemble(source, vocabulary));
    if (!warnings.view().empty()) return refusal("cannot be enforced as it is written. ", warnings.view());
    if (compiled.MemorySizeBytes() > kMostCompiledBytes) return refusal("is too large to be compiled", "");
    return pack(compiled);
  } catch (const std::bad_alloc&) {
    return refusal("is too large to be compiled", "");
  } catch (const std::exception& error) {
    return refusal("cannot be compiled: ", error.what());
  }
}

void serve() {
  std::string line;
  if (!std::getline(std::cin, line)) return;
  const Json setup = Json::parse(line);
  std::vector<std::string> spellings;
  for (const Json& in_hex : setup.at("spellings"))
    spellings.push_back(boost::algorithm::unhex(in_hex.get<std::string>()));
  const xgrammar::TokenizerInfo vocabulary(spellings, xgrammar::VocabType::RAW, std::nullopt,
                                           setup.at("end_tokens").get<std::vector<int32_t>>());
  // The server keeps what has been compiled.
  xgrammar::GrammarCompiler compiler(vocabulary, /*max_threads=*/1, /*cache_enabled=*/false);
  std::cout << '\n' << std::flush;

  while (std::getline(std::cin, line)) {
    // The server enforces the time limit. The alarm ends an endless grammar whose server has gone.
    alarm(static_cast<unsigned>(std::ceil(setup.at("seconds").get<double>())) + 1);
    std::cout << answer(Json::parse(line), vocabulary, compiler) << '\n' << std::flush;
    alarm(0);
  }
}

}  // namespace
}  // namespace headrace

int main() {
  const rlimit memory{headrace::kMostMemoryBytes, headrace::kMostMemoryBytes};
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_DATA, &memory);
  setrlimit(RLIMIT_CORE, &no_core);
  std::ios::sync_with_stdio(false);
  headrace::serve();
}
