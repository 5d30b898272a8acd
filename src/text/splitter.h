#pragma once

#include <memory>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace headrace {

// Cuts text into the matches of a regular expression and the stretches between them. Thread-safe.
class Splitter {
 public:
  // Takes the dialect in which tokenizers write their patterns. Throws a SetupError if it cannot follow this one.
  explicit Splitter(std::string_view pattern);

  // Returns the pieces of all `texts`, which are valid UTF-8, in order. None is empty.
  std::vector<std::string_view> split(const std::vector<std::string_view>& texts) const;

 private:
  std::shared_ptr<const pcre2_real_code_8> code_;
};

}  // namespace headrace
