// What backward keeps for each slot of queries, and the two kernels that open and close it.
#pragma once

#include "attention/kernels/common/query_statistics.cuh"
#include "attention/kernels/sm90/variant.cuh"

namespace seqweave::kernels::sm90 {

/// 16 rows and 64 columns of dq as a warp holds them, so that it is one run of memory.
struct GradientPanel {
  static constexpr int kFragments = 4;
  float4 at[2 * kFragments][kLanes];
};

/// By columns, as a lane of the backward kernel reads them.
struct alignas(128) SlotStatistics {
  float lse_base2[kSlotTokens];
  float out_dot_grad[kSlotTokens];
};

/// Both arrays are indexed by `StreamedSlot::number`.
struct QueryWorkspace {
  SlotStatistics* statistics;
  GradientPanel* grad_q;  ///< A panel for each 64 columns.
  int slots_per_head;

  static int64_t num_slots(const AttentionParams& params) {
    return int64_t{params.batch} * params.heads.count *
           params.mask.queries.num_slots({0, kMaxSequenceLength});
  }

  static size_t bytes(const AttentionParams& params) {
    const size_t per_slot =
        sizeof(SlotStatistics) + padded_head_dim(params.head_dim) / 64 * sizeof(GradientPanel);
    return sizeof(SlotStatistics) + num_slots(params) * per_slot;
  }

  static QueryWorkspace in(void* memory, const AttentionParams& params) {
    // After the statistics of spare slots, whose number is -1.
    SlotStatistics* statistics = static_cast<SlotStatistics*>(memory) + 1;
    return {statistics, reinterpret_cast<GradientPanel*>(statistics + num_slots(params)),
            params.mask.queries.num_slots({0, kMaxSequenceLength})};
  }
};

struct QuerySlot {
  int sample;
  int head;
  Slot slot;

  __device__ __forceinline__ QuerySlot(const AttentionParams& params,
                                       const QueryWorkspace& workspace, int number) {
    const Tokens& queries = params.mask.queries;
    sample = number / workspace.slots_per_head / params.heads.count;
    head = number / workspace.slots_per_head % params.heads.count;
    slot =
        queries.slot(queries.nth_slot(number % workspace.slots_per_head, {0, kMaxSequenceLength}));
  }
};

constexpr int kOpenThreads = kSlotTokens * kLanesPerRow;

/// A block computes one slot's statistics and zeroes its dq.
template <class Element, int kDim>
__global__ __launch_bounds__(kOpenThreads) void open_workspace_kernel(
    const __grid_constant__ AttentionParams params, const TensorView grad_out,
    const QueryWorkspace workspace) {
  constexpr int kVectors = kDim / 64 * sizeof(GradientPanel) / sizeof(float4);
  float4* grad_q = reinterpret_cast<float4*>(workspace.grad_q) + int64_t{blockIdx.x} * kVectors;
#pragma unroll
  for (int n = 0; n < kVectors; n += kOpenThreads) grad_q[n + threadIdx.x] = {};

  const QuerySlot queries(params, workspace, blockIdx.x);
  const int row = threadIdx.x / kLanesPerRow;
  const int token = (queries.slot.rows >> row & 1) != 0 ? queries.slot.token + row : -1;
  const RowStatistics statistics =
      query_statistics<Element>(params, grad_out, queries.sample, queries.head, token);
  if (blockIdx.x == 0 && threadIdx.x == 0) workspace.statistics[-1] = {};
  if (lane() % kLanesPerRow != 0) return;
  workspace.statistics[blockIdx.x].lse_base2[row] = statistics.lse_base2;
  workspace.statistics[blockIdx.x].out_dot_grad[row] = statistics.out_dot_grad;
}

/// A warp scales and rounds one panel of dq, and a block one slot.
template <class Element, int kDim>
__global__ __launch_bounds__(kDim / 64 * kLanes) void close_workspace_kernel(
    const __grid_constant__ AttentionParams params, const TensorView grad_q,
    const QueryWorkspace workspace) {
  __shared__ uint4 staging[kDim / 64][kSlotTokens][64 / kVectorElements];
  const GradientPanel& panel = workspace.grad_q[int64_t{blockIdx.x} * (kDim / 64) + warp()];
  RegisterTile<1, GradientPanel::kFragments> result;
#pragma unroll
  for (int n = 0; n < 2 * GradientPanel::kFragments; ++n) {
    result.add_vector(n, panel.at[n][lane()], {params.scale, params.scale});
  }
  const QuerySlot queries(params, workspace, blockIdx.x);
  store_slot<Element, GradientPanel::kFragments>(
      result.at[0], staging[warp()], queries.slot,
      grad_q.head(queries.sample, queries.head) + warp() * 64, grad_q.token_stride,
      params.head_dim - warp() * 64);
}

}  // namespace seqweave::kernels::sm90
