// What the machine, and the container if there is one, let this process use.
#pragma once

#include <cstdint>

namespace headrace::cpu {

// OMP_NUM_THREADS if it is set; otherwise the cores in the affinity mask, at most the cgroup's quota, and of those
// an equal share for each of `processes`.
int usable_threads(int processes = 1);

// The bytes that can be allocated without swapping or passing the cgroup's limit.
int64_t available_memory();

}  // namespace headrace::cpu
