#include "grammar/compiler.h"

#include <fmt/format.h>
#include <xgrammar/compiler.h>

#include <boost/algorithm/hex.hpp>
#include <filesystem>
#include <list>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/json.h"
#include "grammar/grammar_error.h"
#include "grammar/matcher.h"
#include "grammar/vocabulary.h"
#include "grammar/worker_protocol.h"
#include "text/worker_process.h"

namespace headrace {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kStartLimit{60};

// Its line to the worker. It is also its key in the cache, so it has the limits too.
std::string line_of(const GrammarSource& source) {
  const auto part_json = [](const GrammarPart& part) { return Json::array({part.notation, part.text}); };
  Json line{{"opening", part_json(source.opening)}, {"foreign", source.has_foreign_rules}};
  for (const std::vector<GrammarPart>& parts : source.alternatives) {
    Json& sequence = line["alternatives"].emplace_back();
    for (const GrammarPart& part : parts) sequence.push_back(part_json(part));
  }
  for (const StringLimit& limit : source.limits) line["limits"].push_back({limit.characters, limit.end});
  return line.dump();
}

class Cache {
 public:
  explicit Cache(size_t most_bytes) : most_bytes_(most_bytes) {}

  std::shared_ptr<const Grammar> find(std::string_view key) {
    const std::scoped_lock lock(mutex_);
    const auto found = places_.find(key);
    if (found == places_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->grammar;
  }

  void add(std::string key, std::shared_ptr<const Grammar> grammar, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    if (places_.contains(key)) return;
    bytes += key.size();
    bytes_ += bytes;
    entries_.push_front({std::move(key), std::move(grammar), bytes});
    places_[entries_.front().key] = entries_.begin();
    for (; bytes_ > most_bytes_; entries_.pop_back()) {
      bytes_ -= entries_.back().bytes;
      places_.erase(entries_.back().key);
    }
  }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<const Grammar> grammar;
    size_t bytes;
  };

  size_t most_bytes_;
  std::mutex mutex_;
  std::list<Entry> entries_;  // The last used first.
  std::map<std::string_view, std::list<Entry>::iterator> places_;
  size_t bytes_ = 0;
};

}  // namespace

struct GrammarCompiler::Impl {
  void prepare() {
    const std::vector<std::string> spellings = grammar_spellings(tokenizer, vocabulary_size, end_tokens);
    vocabulary = std::make_shared<const GrammarVocabulary>(spellings, end_tokens);
    Json setup{{"end_tokens", end_tokens}, {"seconds", std::chrono::duration<double>(time_limit).count()}};
    Json& in_hex = setup["spellings"];
    for (const std::string& spelling : spellings) in_hex.push_back(boost::algorithm::hex(spelling));
    setup_line = setup.dump();
  }

  std::unique_ptr<WorkerProcess> start_worker() const {
    const auto program = std::filesystem::canonical("/proc/self/exe").parent_path() / "../lib/headrace_grammar_worker";
    try {
      auto worker = std::make_unique<WorkerProcess>(std::vector{program.string()});
      if (worker->ask(setup_line, Clock::now() + kStartLimit)) return worker;
      throw SetupError(fmt::format("{} did not start", program.string()));
    } catch (const std::system_error& error) {
      throw SetupError(fmt::format("{} cannot be run ({})", program.string(), error.code().message()));
    }
  }

  xgrammar::CompiledGrammar ask(const std::string& line) {
    Workers::Lease lease(workers);
    if (!lease.worker || lease.worker->has_exited()) lease.worker = start_worker();
    const Clock::time_point deadline = Clock::now() + time_limit;
    const std::optional<std::string> answer = lease.worker->ask(line, deadline);
    if (!answer) {
      lease.worker.reset();
      if (Clock::now() < deadline) throw GrammarError("is too large or too deeply nested to be compiled");
      throw GrammarError(fmt::format("took longer than {} ms to compile", time_limit.count()));
    }
    if (answer->starts_with(kRefusalMark)) throw GrammarError(Json::parse(answer->substr(1)).get<std::string>());
    if (auto compiled = unpack(*answer, vocabulary->info)) return *std::move(compiled);
    throw SetupError("the grammar worker is not the one that this server was built with");
  }

  const Tokenizer& tokenizer;
  int vocabulary_size;
  std::vector<Token> end_tokens;
  std::chrono::milliseconds time_limit;
  Cache cache;

  std::once_flag prepared;
  std::shared_ptr<const GrammarVocabulary> vocabulary;
  std::string setup_line;
  Workers workers;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocabulary_size, std::vector<Token> end_tokens,
                                 std::chrono::milliseconds time_limit, size_t cache_bytes)
    : impl_(new Impl{tokenizer, vocabulary_size, std::move(end_tokens), time_limit, Cache(cache_bytes)}) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::find(const GrammarSource& source) const {
  return impl_->cache.find(line_of(source));
}

std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSource& source) const {
  if (impl_->end_tokens.empty()) throw GrammarError("cannot be enforced, because this model has no end token");
  std::call_once(impl_->prepared, [this] { impl_->prepare(); });
  std::string line = line_of(source);
  if (auto known = impl_->cache.find(line)) return known;
  const xgrammar::CompiledGrammar compiled = impl_->ask(line);
  std::shared_ptr<const Grammar> grammar = make_grammar(compiled, source, impl_->vocabulary);
  impl_->cache.add(std::move(line), grammar, compiled.MemorySizeBytes());
  return grammar;
}

}  // namespace headrace
