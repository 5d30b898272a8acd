// What an importing server asks of an exporting one. A ticket is the random name of the lease that holds one request's
// prompts.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "transfer/page_codec.h"
#include "transfer/transport.h"

namespace headrace::transfer {

// The answers to these two are empty, and come at once.
struct Renew {
  std::vector<std::string> tickets;
};

struct Release {
  std::string ticket;
};

// The answer is the packed piece. A refusal is a clause that says why.
struct Fetch {
  std::string ticket;
  std::string model, prompt;  // Their identities.
  Piece piece;
};

using Request = std::variant<Renew, Release, Fetch>;

Bytes encode(const Request& request);
std::optional<Request> decode(const Bytes& bytes);

}  // namespace headrace::transfer
