// Attention in which each query has its own choice of key blocks, for sm_80 and later.
//
// Queries that share no keys cannot share a matrix product, so the choices are transposed: a thread
// block holds a tile of keys and gathers the queries that chose it. Each such pair leaves a partial
// output or dq in a place of its own, and a second kernel merges a query's places in a fixed order.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "attention/kernels/params.h"
#include "attention/kernels/plan_view.h"

namespace seqweave::kernels::per_token {

/// Both families take head dims up to this.
constexpr int kCommonHeadDim = 128;
constexpr int kHopperHeadDim = 256;
constexpr int kMaxHeads = 1 << 16;
/// The keys in a tile. A larger key block counts as several tiles.
constexpr int kNarrowTile = 64;
/// Only on Hopper, at head dim 128, and for plain terms. It halves the partial results.
constexpr int kWideTile = 128;
/// The most partial results that one token and KV head may have.
constexpr int kMaxTokenPartials = 1 << 20;

/// Which instructions multiply: mma.sync, or wgmma.
enum class Family { kPortable, kHopper };

/// `params` must have no bias.
struct Call {
  AttentionParams params;
  BlockSelection selection;
  bool rows_are_tokens;  ///< Whether the selection has rows for those of q, not for all positions.
  Family family;
};

/// A workspace need not be initialised, and must be aligned to 128 bytes.
size_t forward_workspace_bytes(const Call& call);
size_t backward_workspace_bytes(const Call& call, const GradientParams& grads);

// Each enqueues its kernels and returns the status of the launches.
cudaError_t forward(const Call& call, void* workspace, cudaStream_t stream);
cudaError_t backward(const Call& call, const GradientParams& grads, void* workspace,
                     cudaStream_t stream);

}  // namespace seqweave::kernels::per_token
