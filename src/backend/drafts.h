// How drafts are chosen and accepted. The host and the GPU share this code.
//
// A decoding row runs its anchor, which is the token that its lane drew last, and then its drafts. The target draws
// after each of them just as it would without drafts, with the noise of that position, and a draft is accepted if it
// is that very token. Output therefore depends on neither the drafter nor the draft length. For a draft that was given,
// this is rejection sampling: it passes with its probability under the target, and otherwise the draw comes from the
// rest of the distribution. A neural drafter draws with the same noise, so it agrees with the target where it can.
#pragma once

#include "core/ids.h"
#include "core/portable.h"

namespace headrace {

struct Drafts {
  int count = 0;
  Token tokens[kMaxDrafts] = {};
};

// A continuation that the host expects. The host plans a step before it has seen the tokens of the one in flight, so a
// guess starts at a token that it has seen, and is long enough for both steps.
struct Guess {
  static constexpr int kMaxTokens = 2 * (kMaxDrafts + 1);

  int position = 0;  // Of tokens[0].
  int count = 0;
  Token tokens[kMaxTokens] = {};

  // Whether it foresaw this anchor, and goes on after it.
  HEADRACE_PORTABLE bool holds(Token anchor, int anchor_position) const {
    const int index = anchor_position - position;
    return index >= 0 && index + 1 < count && tokens[index] == anchor;
  }
};

// What a row verifies, up to `limit`: the rest of its guess if that holds, and otherwise its lane's proposal.
HEADRACE_PORTABLE Drafts choose_drafts(Token anchor, int anchor_position, const Guess& guess, const Drafts& proposal,
                                       int limit) {
  const bool guessed = guess.holds(anchor, anchor_position);
  const int first = guessed ? anchor_position - guess.position + 1 : 0;
  const int available = guessed ? guess.count - first : proposal.count;
  Drafts drafts{.count = available < limit ? available : limit};
  for (int i = 0; i < drafts.count; ++i) drafts.tokens[i] = guessed ? guess.tokens[first + i] : proposal.tokens[i];
  return drafts;
}

}  // namespace headrace
