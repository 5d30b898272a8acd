// A rule about which tokens may come next. The text layer makes them, and the engine enforces them.
#pragma once

#include <cstdint>
#include <span>

#include "core/ids.h"

namespace headrace {

// A mask has a bit for each token, which is set if the token is allowed: bit token % 32 of word token / 32.
constexpr int mask_words(int vocabulary_size) { return (vocabulary_size + 31) / 32; }

// Follows one sequence's output. One thread at a time calls it, and that may be any thread.
class Constraint {
 public:
  Constraint() = default;
  Constraint(const Constraint&) = delete;
  Constraint& operator=(const Constraint&) = delete;
  virtual ~Constraint() = default;

  // Whether anything will ever be forbidden again. Once false, it stays so.
  virtual bool restricts() const = 0;

  // Writes 1 + drafts.size() masks: for the next token, and for the token after each draft. Each allows some token.
  // Those after a draft that is forbidden or ends the output may hold anything. The constraint stays where it was.
  virtual void fill_masks(std::span<const Token> drafts, std::span<uint32_t> masks) = 0;

  // Moves past a token that its mask allowed.
  virtual void advance(Token token) = 0;
};

}  // namespace headrace
