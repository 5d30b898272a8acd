#pragma once

#include <filesystem>
#include <string_view>

namespace headrace::hub {

// Whether the file is the blob that the hub names `hash`: by SHA-256 of its bytes, or by Git's SHA-1 object id.
bool has_hash(const std::filesystem::path& path, std::string_view hash);

}  // namespace headrace::hub
