#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "blocks/model.h"
#include "ranks/lifeline.h"
#include "ranks/world.h"

namespace headrace::ranks {

// Gives a back end for each group, which passes its calls on to the group's members. `own` is the leader's, for
// `shard`. The other ranks stop when the last of them is destroyed. A failure goes to the lifeline, and is not thrown.
//
// The groups launch each step one after the other, and it starts with the last. Pages may be read and written while no
// group awaits masks. Their bytes are a whole page for each member in turn, or else at most one page, which all members
// hold alike: that is read from the first, and written to all.
std::vector<std::unique_ptr<Backend>> lead(World& world, Lifeline& lifeline, std::unique_ptr<Backend> own,
                                           const Model& shard);

}  // namespace headrace::ranks
