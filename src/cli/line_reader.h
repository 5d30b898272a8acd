#pragma once

#include <memory>
#include <optional>
#include <string>

namespace headrace {

// Reads the standard input by lines. On a terminal they can be edited and recalled, with the system's libedit.
class LineReader {
 public:
  // It sets the process's locale, so make it before any thread.
  LineReader();
  LineReader(const LineReader&) = delete;
  LineReader& operator=(const LineReader&) = delete;
  ~LineReader();

  bool is_terminal() const { return is_terminal_; }

  // A line without its ending; nothing at the end of the input, or if a signal ended the wait. Only a terminal is shown
  // the prompt.
  std::optional<std::string> read(const char* prompt);

 private:
  class Editor;

  bool is_terminal_;
  std::unique_ptr<Editor> editor_;
};

}  // namespace headrace
