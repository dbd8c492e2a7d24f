// Makes a tile plan on the device, from a selection by blocks, from spans, or from both.
//
// The host reads nothing, so it sets aside room for the most that such a mask can need. That
// follows the size of the selection, or for spans the number of tokens.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "attention/kernels/params.h"

namespace seqweave::kernels::planner {

struct Request {
  Side side;        ///< The side that work items own.
  int owned_slots;  ///< At most 16.
  bool may_split;
  int multiprocessors;
  int batch;
  Heads heads;
  Mask mask;
  BlockSelection selection;

  static Request of(const AttentionParams& params, const BlockSelection& selection, Pass pass,
                    int owned_slots, bool may_split) {
    // The parts depend on the work of all heads.
    if (pass == Pass::kForward && params.deterministic) may_split = false;
    return {owned_side(pass), owned_slots,  may_split,   params.multiprocessors,
            params.batch,     params.heads, params.mask, selection};
  }
};

/// Whether the plan's arrays can be indexed with 32 bits.
bool fits(const Request& request);

/// The memory need not be initialised, and must be aligned to 128 bytes.
size_t plan_bytes(const Request& request);

/// Enqueues the kernels that leave a plan in `memory`, and returns the status of the launch.
cudaError_t make_plan(const Request& request, void* memory, PlanView& plan, cudaStream_t stream);

}  // namespace seqweave::kernels::planner
