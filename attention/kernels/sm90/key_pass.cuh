// What the forms of the pass that owns keys have in common.
#pragma once

#include "attention/kernels/sm90/backward.cuh"

namespace seqweave::kernels::sm90 {

enum Streamed { kQ, kGradOut };

struct KeyPassArguments : BackwardCall {
  TensorMaps k, v, streamed[2];
  ItemOrder order;
  Scratch scratch;

  cudaError_t map_tensors() {
    SEQWEAVE_TRY(make_tensor_maps(k, params.k, params, Side::kKeys));
    SEQWEAVE_TRY(make_tensor_maps(v, params.v, params, Side::kKeys));
    SEQWEAVE_TRY(make_tensor_maps(streamed[kQ], params.q, params, Side::kQueries));
    return make_tensor_maps(streamed[kGradOut], grads.grad_out, params, Side::kQueries);
  }
};

/// Carries a warp's part of each step's dq to the workspace. Atomics from registers would hold the
/// warp until they had left; a bulk addition runs beside the next step.
class alignas(128) Outbox {
 public:
  /// Takes the tile's first panel.
  template <int kFragments>
  __device__ __forceinline__ void put(const RegisterTile<1, kFragments>& grad_q) {
    ptx::wait_for_terms();
    __syncwarp();
#pragma unroll
    for (int n = 0; n < 2 * GradientPanel::kFragments; ++n) box_.at[n][lane()] = grad_q.vector(n);
  }

  /// Once after each `put`, with an async-proxy fence between the two. `number` is that of a panel
  /// in the workspace, and negative for a spare slot.
  __device__ __forceinline__ void send(GradientPanel* panels, const int& number) const {
    __syncwarp();
    if (number >= 0 && lane() == 0) ptx::add_bytes(panels + number, &box_, sizeof box_);
  }

 private:
  GradientPanel box_;
};

}  // namespace seqweave::kernels::sm90
