// A schema's `pattern`, which may match anywhere in a string, as a regular expression of XGrammar for all of the
// string.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/schema.h"

namespace headrace {

class StringPattern {
 public:
  explicit StringPattern(std::string_view pattern);

  // What it has that XGrammar cannot follow, such as "a lookaround". If there is any, the rest means nothing.
  std::string_view obstacle() const { return obstacle_; }

  // Makes it match only strings with so many characters. That takes a pattern which does so already, or in which the
  // length varies only by how often one character is repeated. Returns false for any other, and changes nothing.
  bool narrow(Count characters);

  // The largest count in any {least,most}. Each repeat is a state to compile.
  size_t longest_repeat() const { return longest_repeat_; }

  std::string regex() const { return written(alternatives_); }

 private:
  struct Piece {
    std::string atom;
    Count length{1, 1};  // Of the atom.
    Count times{1, 1};
  };
  using Sequence = std::vector<Piece>;

  std::vector<Sequence> read_alternatives(int depth);
  Piece read_atom(int depth);
  Piece read_group(int depth);
  std::string read_class();
  std::string read_character();
  Count read_times();
  std::string_view take(size_t bytes);
  bool skip(std::string_view text);
  void stop_at(std::string_view obstacle);

  static Count length_of(const Sequence& sequence);
  static Count length_of(const std::vector<Sequence>& alternatives);
  static std::string written(const std::vector<Sequence>& alternatives);

  std::string_view unread_;
  std::string_view obstacle_;
  size_t longest_repeat_ = 0;
  std::vector<Sequence> alternatives_;
};

}  // namespace headrace
