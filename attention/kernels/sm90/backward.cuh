// The passes of backward, and what they keep in memory for each slot of queries.
#pragma once

#include "attention/kernels/sm90/variant.cuh"

namespace seqweave::kernels::sm90 {

/// 16 rows and 64 columns of dq as a warp holds them, so that it is one run of memory.
struct GradientPanel {
  static constexpr int kFragments = 4;
  float4 at[2 * kFragments][kLanes];
};

/// In an order that gives a lane of the key pass its four columns in one load.
struct alignas(128) SlotStatistics {
  float lse_base2[kSlotTokens];
  float out_dot_grad[kSlotTokens];

  __device__ static int place(int token) { return token % 8 / 2 * 4 + token / 8 * 2 + token % 2; }

  __device__ __forceinline__ RowStatistics of_token(int token) const {
    return {lse_base2[place(token)], out_dot_grad[place(token)]};
  }
};

/// Both arrays are indexed by `StreamedSlot::number`.
struct QueryWorkspace {
  SlotStatistics* statistics;
  GradientPanel* grad_q;  ///< A panel for each 64 columns. Null if dq has a pass of its own.
  int slots_per_head;
};

struct BackwardCall {
  AttentionParams params;
  GradientParams grads;
  QueryWorkspace workspace;
};

cudaError_t query_gradient(const BackwardCall& call, const PlanView& plan, void* scratch,
                           const Streams& streams);
/// If the workspace has a dq, it adds to that too.
cudaError_t key_value_gradient(const BackwardCall& call, const PlanView& plan, void* scratch,
                               const Streams& streams);

}  // namespace seqweave::kernels::sm90
