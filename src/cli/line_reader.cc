#include "cli/line_reader.h"

#include <dlfcn.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>
#include <iostream>

namespace headrace {
namespace {

// libedit is opened at run time: a copy of our own would need its own curses, and the system's terminal descriptions.
// These are the few parts of its interface, editline(3), that are used.
struct EditLine;
struct History;
struct HistoryEvent {
  int number;
  const char* text;
};
constexpr int kSetPrompt = 0;
constexpr int kSetEditor = 2;
constexpr int kSetSignals = 3;
constexpr int kSetHistory = 10;
constexpr int kHistorySetSize = 1;
constexpr int kHistoryEnter = 10;

constexpr int kRememberedLines = 1000;

void* open_libedit() {
  for (const char* name : {"libedit.so.2", "libedit.so.0"}) {
    if (void* library = ::dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  return nullptr;
}

std::optional<std::string> read_plain_line() {
  std::cin.clear();
  std::clearerr(stdin);
  std::string line;
  if (!std::getline(std::cin, line)) return std::nullopt;
  return line;
}

}  // namespace

class LineReader::Editor {
 public:
  explicit Editor(void* library) : library_(library) {
    HistoryEvent event{};
    history_(lines_, &event, kHistorySetSize, kRememberedLines);
    auto* set = find<int(EditLine*, int, ...)>("el_set");
    set(line_, kSetPrompt, +[](EditLine*) { return prompt_; });
    set(line_, kSetEditor, "emacs");
    set(line_, kSetSignals, 1);
    set(line_, kSetHistory, history_, lines_);
  }

  Editor(const Editor&) = delete;
  Editor& operator=(const Editor&) = delete;

  ~Editor() {
    find<void(EditLine*)>("el_end")(line_);
    find<void(History*)>("history_end")(lines_);
  }

  std::optional<std::string> read(const char* prompt) {
    prompt_ = prompt;
    int length = 0;
    const char* text = find<const char*(EditLine*, int*)>("el_gets")(line_, &length);
    if (text == nullptr) return std::nullopt;
    std::string line = text;
    if (line.ends_with('\n')) line.pop_back();
    HistoryEvent event{};
    if (!line.empty()) history_(lines_, &event, kHistoryEnter, line.c_str());
    return line;
  }

 private:
  template <typename Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(::dlsym(library_, name));
  }

  static inline const char* prompt_ = "";

  void* library_;
  int (*history_)(History*, HistoryEvent*, int, ...) = find<int(History*, HistoryEvent*, int, ...)>("history");
  History* lines_ = find<History*()>("history_init")();
  EditLine* line_ = find<EditLine*(const char*, FILE*, FILE*, FILE*)>("el_init")("headrace", stdin, stderr, stderr);
};

LineReader::LineReader() : is_terminal_(isatty(STDIN_FILENO) != 0) {
  if (!is_terminal_ || isatty(STDERR_FILENO) == 0) return;
  std::setlocale(LC_CTYPE, "C.UTF-8");  // In the "C" locale, libedit drops all but ASCII.
  if (void* library = open_libedit()) {
    editor_ = std::make_unique<Editor>(library);
  } else {
    spdlog::warn("Line editing and history need libedit (libedit2 on Debian and Ubuntu)");
  }
}

LineReader::~LineReader() = default;

std::optional<std::string> LineReader::read(const char* prompt) {
  if (is_terminal_ && !editor_) std::fputs(prompt, stderr);
  std::optional<std::string> line = editor_ ? editor_->read(prompt) : read_plain_line();
  if (!line && is_terminal_) std::fputc('\n', stderr);
  if (line && line->ends_with('\r')) line->pop_back();
  return line;
}

}  // namespace headrace
