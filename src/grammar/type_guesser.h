// Tells a parser which types a tool's parameters have, where nothing constrains the call. The schema need not be valid.
#pragma once

#include <cstddef>
#include <set>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "text/reply_builder.h"

namespace headrace {

// One serves all of a request's tools, and bounds their work together. It refuses nothing.
class TypeGuesser {
 public:
  ToolParameters guess(const Json& parameters);

 private:
  std::set<std::string_view> types_of(const Json& schema, const Json& root);
  std::vector<const Json*> branches_of(const Json& schema, const Json& root);

  size_t steps_ = 0;
};

}  // namespace headrace
