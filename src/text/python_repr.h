#pragma once

#include <string>

#include "core/json.h"

namespace headrace {

// What Python's `repr` makes of the value that `json.loads` gives.
std::string python_repr(const SortedJson& value);

}  // namespace headrace
