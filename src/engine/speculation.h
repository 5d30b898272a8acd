#pragma once

namespace headrace {

// Which drafts an engine may use. By default, none.
struct Speculation {
  int max_drafts = 0;  // For a row, as in BackendOptions.

  // Guesses: what followed an earlier occurrence of the sequence's end.
  int min_match = 1;        // The shortest such occurrence that counts.
  float min_chance = 0.1F;  // That a guessed draft is accepted.

  // Proposals, from the model's drafter.
  int max_proposed = 0;
  bool proposes_in_one_pass = false;  // Otherwise each draft takes a pass.

  bool adaptive = true;  // Otherwise every row verifies all the drafts that it has, whatever they cost.
};

}  // namespace headrace
