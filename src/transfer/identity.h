// What two servers compare before one takes the other's caches. Both are SHA-256 digests, in hexadecimal.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "blocks/model.h"
#include "models/load.h"

namespace headrace::transfer {

// Of the whole model and its drafter: their configs, the type of their caches, and every weight's name, shape and
// format, with a sample of its values. To read them all would take as long as loading.
std::string identify_model(const Model& model, const std::filesystem::path& folder, const LoadOptions& options);

std::string identify_prompt(std::string_view cache_salt, std::span<const Token> prompt);

}  // namespace headrace::transfer
