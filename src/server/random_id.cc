#include "server/random_id.h"

#include <fmt/format.h>

#include <random>

namespace headrace {

std::string random_id() {
  thread_local std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

}  // namespace headrace
