// The Hopper forward with 8-bit products: INT8 for q k' and FP8 (E4M3) for the weights and v.
//
// It takes and gives 16-bit tensors, as `forward` does. Padded keys and values may hold anything.
#pragma once

#include "attention/kernels/sm90/hopper.h"

namespace seqweave::kernels::sm90 {

// For plain terms and head dims up to 128, with the plans of `forward`.
size_t eight_bit_workspace_bytes(const AttentionParams& params, const PlanView& plan);
cudaError_t eight_bit_forward(const AttentionParams& params, const PlanView& plan, void* workspace,
                              const Streams& streams);

}  // namespace seqweave::kernels::sm90
