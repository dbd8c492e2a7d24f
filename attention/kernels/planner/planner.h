// Makes a tile plan on the device, from a selection by blocks, from spans, or from both.
//
// The host reads nothing, so it sets aside room for the most that such a mask can need. That
// follows the size of the selection, or for spans the number of tokens.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "attention/kernels/sm90/shapes.h"

namespace seqweave::kernels::planner {

struct Request {
  Side side;        ///< The side that work items own.
  int owned_slots;  ///< At most 16.
  bool may_split;
  int blocks_at_once;  ///< Of the kernel that reads the plan.
  int batch;
  Heads heads;
  Mask mask;
  BlockSelection selection;

  static Request of(const AttentionParams& params, const BlockSelection& selection, Pass pass,
                    int owned_slots, bool may_split) {
    // The parts depend on the work of all heads.
    if (pass == Pass::kForward && params.deterministic) may_split = false;
    const int warps = sm90::consumer_warps(pass, sm90::padded_head_dim(params), owned_slots);
    return {.side = owned_side(pass),
            .owned_slots = owned_slots,
            .may_split = may_split,
            .blocks_at_once = params.multiprocessors * sm90::blocks_per_sm(warps),
            .batch = params.batch,
            .heads = params.heads,
            .mask = params.mask,
            .selection = selection};
  }
};

/// Whether the plan's arrays can be indexed with 32 bits.
bool fits(const Request& request);

/// The memory need not be initialised, and must be aligned to 128 bytes.
size_t plan_bytes(const Request& request);

/// Enqueues the kernels that leave a plan in `memory`, and returns the status of the launch.
cudaError_t make_plan(const Request& request, void* memory, PlanView& plan, cudaStream_t stream);

}  // namespace seqweave::kernels::planner
