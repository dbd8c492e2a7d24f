// The Hopper kernels (TMA, wgmma, warp specialisation) for sm_90a.
//
// They take no dropout. TMA cannot leave rows out, so padded keys and values must be finite.
// Backward is one pass that adds into a float32 dq, in an order that varies from run to run.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "attention/kernels/params.h"

namespace seqweave::kernels::sm90 {

constexpr int kMaxHeadDim = 128;

/// The slots that a work item of the pass's plan must own.
SEQWEAVE_HOST_DEVICE constexpr int owned_slots(Pass pass, int head_dim) {
  // At head dim 64 the softmax takes as long as the products, and a third consumer helps hide it.
  return pass == Pass::kForward && head_dim <= 64 ? 12 : 8;
}

/// Whether this build holds code that the current device can run.
bool runs_on_current_device();

/// A workspace need not be initialised, and must be aligned to 128 bytes.
size_t forward_workspace_bytes(const AttentionParams& params, const PlanView& plan);
size_t backward_workspace_bytes(const AttentionParams& params, const PlanView& plan);

// Each enqueues its kernels and returns the status of the launch.
cudaError_t forward(const AttentionParams& params, const PlanView& plan, void* workspace,
                    cudaStream_t stream);
/// `plan` owns keys. `grads.statistics` is not used.
cudaError_t backward(const AttentionParams& params, const GradientParams& grads,
                     const PlanView& plan, void* workspace, cudaStream_t stream);

}  // namespace seqweave::kernels::sm90
