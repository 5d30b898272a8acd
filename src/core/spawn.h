#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace headrace {

// Its owner closes the socket and waits for the process.
struct Child {
  pid_t pid = 0;
  int socket = -1;  // To its input and from its output.
};

// The child shares no descriptor but stderr, so it keeps no client's socket open, and it does not get the terminal's
// Ctrl-C. Throws a std::system_error.
Child spawn(std::vector<std::string> command);

}  // namespace headrace
