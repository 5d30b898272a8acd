// What `headrace chat` shows. Replies go to the standard output, and all else to the standard error.
#pragma once

#include <cstdio>
#include <string_view>

namespace headrace {

// Texts are UTF-8. Their control characters never reach the output, apart from tabs and line breaks.
class Transcript {
 public:
  Transcript();

  void add_reasoning(std::string_view text);
  void add_content(std::string_view text);

  // Each takes a line of its own.
  void note(std::string_view text);
  void warn(std::string_view text);

 private:
  void write(std::FILE* file, std::string_view text, bool dimmed);
  void end_line();

  bool dims_;
  std::FILE* open_line_ = nullptr;  // The file whose last line has not ended.
};

}  // namespace headrace
