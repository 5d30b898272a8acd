// How much one request may ask for. docs/api.md lists these; the transport's own limits are in http.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace {

inline constexpr size_t kMaxJsonDepth = 128;
inline constexpr size_t kMaxJsonValues = size_t{1} << 22;

inline constexpr size_t kMaxMessages = size_t{1} << 16;  // Also of tools, and of one message's parts and calls.
inline constexpr size_t kMaxStopStrings = 256;
inline constexpr size_t kMaxStopStringBytes = 4096;
inline constexpr size_t kMaxStopTokenIds = 128;
inline constexpr size_t kMaxRequestIdBytes = 256;
inline constexpr size_t kMaxCacheSaltBytes = 1024;

// Summed over a request's choices, of which it has `n` for each prompt.
inline constexpr int64_t kMaxChoices = 4096;
inline constexpr int64_t kMaxPromptTokens = int64_t{1} << 24;
inline constexpr int64_t kMaxLogprobs = int64_t{1} << 22;  // A scored token counts once, and once for each alternative.

}  // namespace headrace
