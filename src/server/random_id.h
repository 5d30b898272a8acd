#pragma once

#include <string>

namespace headrace {

// 32 hexadecimal digits. Thread-safe.
std::string random_id();

}  // namespace headrace
