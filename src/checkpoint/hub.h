// From what the user typed as MODEL to a folder on this machine.
#pragma once

#include <filesystem>
#include <string>

namespace headrace {

struct ResolveOptions {
  std::string revision = "main";  // A branch, a tag or a commit.
  bool needs_weights = true;      // False under --load-format dummy: only configs and the tokenizer are fetched.
};

// Returns a folder as it is. Anything else is a Hugging Face id, whose snapshot is brought into the standard cache,
// with a progress bar on stderr. Throws a SetupError that says what to do if the model cannot be had.
std::filesystem::path resolve_model(const std::string& model, const ResolveOptions& options = {});

}  // namespace headrace
