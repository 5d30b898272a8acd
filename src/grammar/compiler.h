// Compiles grammars, and makes the constraints that follow them.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <vector>

#include "core/constraint.h"
#include "core/ids.h"
#include "grammar/source.h"
#include "text/tokenizer.h"

namespace headrace {

class Grammar {
 public:
  virtual ~Grammar() = default;

  // For one output. It throws if the grammar leads to a dead end, or if its masks take far too long.
  virtual std::shared_ptr<Constraint> start() const = 0;
};

// XGrammar cannot be interrupted, so it compiles in worker processes, which can be killed. Any thread may use this.
class GrammarCompiler {
 public:
  // An output may end only with one of `end_tokens`. Nothing is prepared before the first grammar comes. The tokenizer
  // must outlive it.
  GrammarCompiler(const Tokenizer& tokenizer, int vocabulary_size, std::vector<Token> end_tokens,
                  std::chrono::milliseconds time_limit = std::chrono::seconds(10),
                  size_t cache_bytes = size_t{256} << 20);
  GrammarCompiler(const GrammarCompiler&) = delete;
  GrammarCompiler& operator=(const GrammarCompiler&) = delete;
  ~GrammarCompiler();

  // Null unless it is among those that were used last.
  std::shared_ptr<const Grammar> find(const GrammarSource& source) const;

  // May block until the time limit. Throws a GrammarError, or a SetupError if no worker can run.
  std::shared_ptr<const Grammar> compile(const GrammarSource& source) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace headrace
