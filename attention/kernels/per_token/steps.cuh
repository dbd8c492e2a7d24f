// Launches the kernels that multiply, which are written once for both families.
#pragma once

#include "attention/kernels/per_token/backward.cuh"
#include "attention/kernels/per_token/forward.cuh"

namespace seqweave::kernels::per_token {

template <class Products, int kKeys, int kDim>
cudaError_t launch_variant(const AttentionParams& params, const Chunk& chunk,
                           const Backward* backward, cudaStream_t stream) {
  if (backward == nullptr) {
    return launch(forward_kernel<Products, kKeys, kDim>,
                  {chunk.workers, kGroupThreads, sizeof(ForwardShared<kKeys, kDim>)}, stream,
                  params, chunk);
  }
  using Shared = BackwardShared<Products, kKeys, kDim>;
  static_assert(Products::kHasRoom || sizeof(Shared) <= 99 * 1024);
  return launch(backward_kernel<Products, kKeys, kDim>,
                {chunk.workers, kBackwardThreads<kKeys>, sizeof(Shared)}, stream, params, chunk,
                *backward);
}

template <template <class> class Family>
cudaError_t launch_steps(const AttentionParams& params, const Chunk& chunk,
                         const Backward* backward, cudaStream_t stream) {
  return with_element(params, [&]<class Element>(Element) {
    using Products = Family<Element>;
    auto run = chunk.dim == 64 ? launch_variant<Products, kNarrowTile, 64>
                               : launch_variant<Products, kNarrowTile, kMaxHeadDim>;
    if constexpr (Products::kHasRoom) {
      if (chunk.tile_keys == kWideTile) run = launch_variant<Products, kWideTile, kMaxHeadDim>;
    }
    return run(params, chunk, backward, stream);
  });
}

}  // namespace seqweave::kernels::per_token
