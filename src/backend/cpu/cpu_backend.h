#pragma once

#include <memory>

#include "backend/backend.h"

namespace headrace::cpu {

// Runs on the cores that the process may use, with the widest vectors that they have.
std::unique_ptr<Backend> make_backend(const Model& model, const BackendOptions& options);

MemoryNeeds measure_backend(const Model& model, const BackendOptions& options);

}  // namespace headrace::cpu
