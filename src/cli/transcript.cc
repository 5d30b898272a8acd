#include "cli/transcript.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#include "text/unicode.h"

namespace headrace {
namespace {

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Terminals obey the second block of control characters, from U+0080, as they do the first.
std::string without_controls(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    const bool is_control = (code < U' ' && code != U'\n' && code != U'\t') || (code >= 0x7F && code < 0xA0);
    if (code != U'\r') shown += is_control ? kReplacementCharacter : text.substr(0, size);
    text.remove_prefix(size);
  }
  return shown;
}

}  // namespace

Transcript::Transcript()
    : dims_(isatty(STDERR_FILENO) != 0 && environment("NO_COLOR").empty() && environment("TERM") != "dumb") {}

void Transcript::add_reasoning(std::string_view text) { write(stderr, text, true); }

void Transcript::add_content(std::string_view text) { write(stdout, text, false); }

void Transcript::note(std::string_view text) {
  end_line();
  write(stderr, fmt::format("{}\n", text), true);
}

void Transcript::warn(std::string_view text) {
  end_line();
  write(stderr, fmt::format("error: {}\n", text), false);
}

void Transcript::write(std::FILE* file, std::string_view text, bool dimmed) {
  const std::string shown = without_controls(text);
  if (shown.empty()) return;
  if (file != open_line_) end_line();
  if (dimmed && dims_) {
    fmt::print(file, "\x1B[2m{}\x1B[0m", shown);
  } else {
    fmt::print(file, "{}", shown);
  }
  std::fflush(file);
  open_line_ = shown.ends_with('\n') ? nullptr : file;
}

void Transcript::end_line() {
  if (open_line_ == nullptr) return;
  fmt::print(open_line_, "\n");
  std::fflush(open_line_);
  open_line_ = nullptr;
}

}  // namespace headrace
