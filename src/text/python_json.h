// JSON as Python's `json.dumps` spells it with `ensure_ascii=False`, which is how models saw it in training.
#pragma once

#include <string>

#include "core/json.h"

namespace headrace {

enum class JsonSpacing : bool { kCompact, kAfterSeparators };

std::string python_json(const Json& value, JsonSpacing spacing);

// The same value, with the keys of every object in the order of their code points.
Json with_sorted_keys(const Json& value);

}  // namespace headrace
