#pragma once

#include <stdexcept>

namespace headrace {

// A schema or grammar that is invalid, or that cannot be enforced. The message is the rest of a sentence whose subject
// is that schema or grammar.
class GrammarError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace headrace
