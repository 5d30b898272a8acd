#pragma once

#include <functional>
#include <memory>
#include <string_view>

struct pcre2_real_code_8;

namespace headrace {

// Cuts text into the matches of a regular expression and the stretches between them. Thread-safe.
class Splitter {
 public:
  // Takes the dialect in which tokenizers write their patterns. Throws a SetupError if it cannot follow this one.
  explicit Splitter(std::string_view pattern);

  // Visits the pieces of `text`, which is valid UTF-8, in order. None is empty.
  void split(std::string_view text, const std::function<void(std::string_view piece)>& visit) const;

 private:
  std::shared_ptr<const pcre2_real_code_8> code_;
};

}  // namespace headrace
