// The Hopper kernels (TMA, wgmma, warp specialisation) for sm_90a.
//
// TMA cannot leave rows out, so padded keys and values must be finite.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <optional>

#include "attention/kernels/sm90/shapes.h"

namespace seqweave::kernels::sm90 {

struct BackwardPlans {
  PlanView keys;
  /// With it, dq gets a pass of its own: seven products instead of five, but the same bits on every
  /// run and no float32 dq in memory. Without it, dq is summed in an order that varies.
  std::optional<PlanView> queries;
};

/// A persistent kernel would keep a transfer's kernel waiting until it ends. With a `late` stream,
/// which must be waiting for that transfer, some blocks start there instead: their multiprocessors
/// are free for the transfer while it lasts, and then take work like the others.
struct Streams {
  cudaStream_t main = nullptr;
  cudaStream_t late = nullptr;
  int late_multiprocessors = 0;  ///< 0 if there is no late stream.
};

/// Whether this build holds code that the current device can run.
bool runs_on_current_device();

/// A workspace need not be initialised, and must be aligned to 128 bytes.
size_t forward_workspace_bytes(const AttentionParams& params, const PlanView& plan);
size_t backward_workspace_bytes(const AttentionParams& params, const BackwardPlans& plans);

// Each enqueues its kernels and returns the status of the launch.
cudaError_t forward(const AttentionParams& params, const PlanView& plan, void* workspace,
                    const Streams& streams);
cudaError_t backward(const AttentionParams& params, const GradientParams& grads,
                     const BackwardPlans& plans, void* workspace, const Streams& streams);

}  // namespace seqweave::kernels::sm90
