// What the server tells the engine's prefix cache.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "blocks/model.h"
#include "core/ids.h"
#include "server/field.h"
#include "text/tokenizer.h"

namespace headrace {

// The host memory that the cache may spill to. Throws a SetupError if more is asked for than the machine has.
int64_t spill_bytes(std::optional<double> gibibytes, Device device, const Model& model);

std::string_view read_cache_salt(const Field& body);

// Finds where a prompt's messages meet by its control tokens, so it does as well for a prompt that came as ids.
class BoundaryFinder {
 public:
  BoundaryFinder() = default;

  // Without a tokenizer, only the end tokens are known.
  BoundaryFinder(const Tokenizer* tokenizer, std::span<const Token> end_tokens);

  // The position of the first of each group of control tokens.
  std::vector<int> find(std::span<const Token> prompt) const;

 private:
  std::vector<bool> is_control_;
};

}  // namespace headrace
