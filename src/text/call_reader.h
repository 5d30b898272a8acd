// Readers for calls that are written in a language with quotes, inside which a marker is only text.
#pragma once

#include <memory>

#include "text/reply_builder.h"

namespace headrace {

// Reads one call, a byte at a time.
class CallReader {
 public:
  enum class Step {
    kTaken,
    kTakenLast,
    kLeft,  // The byte cannot belong to the call. If none was opened, what came before was not one either.
  };

  virtual ~CallReader() = default;
  virtual Step take(char byte, ReplyBuilder& reply) = 0;
};

// Unless a marker or an earlier call has `announced` it, only a declared tool's name makes a call.

// `{"name": "run", "arguments": {...}}`, from after its first brace. "parameters" may stand for "arguments".
std::unique_ptr<CallReader> read_json_call(bool announced);

// `run(cmd="make", jobs=4)`, whose values are Python literals.
std::unique_ptr<CallReader> read_python_call(bool announced);

}  // namespace headrace
