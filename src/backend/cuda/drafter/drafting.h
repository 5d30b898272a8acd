// The drafter's part of a step. blocks/drafter.h has the equations.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/program.h"

namespace headrace::cuda {

// During the target's pass: keeps `values`, the stream or its mix before layer `site`, if the drafter reads them.
void queue_taps(const Program& program, const Pass& pass, size_t site, bool is_mix, PerToken<const float> values);

// After the draws, caches all the tokens of the target's pass. Those of rejected drafts land beyond the lanes'
// positions, as do the tokens of a proposal.
void queue_context(const Program& program, const Pass& pass);

// After that, leaves the proposals in the lanes. It can be captured in a graph, which then serves any step within
// `shape`.
void queue_proposals(const Program& program, ProposalShape shape, cudaStream_t stream);

}  // namespace headrace::cuda
