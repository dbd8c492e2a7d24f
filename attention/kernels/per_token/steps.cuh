// Launches the kernels that multiply, which are written once for both families.
#pragma once

#include "attention/kernels/per_token/backward.cuh"
#include "attention/kernels/per_token/forward.cuh"

namespace seqweave::kernels::per_token {

template <class Products, int kKeys, int kDim, Terms kTerms>
cudaError_t launch_variant(const AttentionParams& params, const Chunk& chunk,
                           const Backward* backward, bool starts_early, cudaStream_t stream) {
  using Forward = ForwardShared<kKeys, kDim>;
  using Shared = BackwardShared<Products, kKeys, kDim>;
  static_assert(Products::kHasRoom || greater(sizeof(Forward), sizeof(Shared)) <= 99 * 1024);
  if (backward == nullptr) {
    return launch_in_turn(forward_kernel<Products, kKeys, kDim, kTerms>,
                          {chunk.workers, kGroupThreads, sizeof(Forward)}, starts_early, stream,
                          params, chunk);
  }
  return launch_in_turn(
      backward_kernel<Products, kKeys, kDim, kTerms>,
      {chunk.workers, kBackwardGroups<kKeys, kDim> * kGroupThreads, sizeof(Shared)}, starts_early,
      stream, params, chunk, *backward);
}

template <template <class> class Family>
cudaError_t launch_steps(const AttentionParams& params, const Chunk& chunk,
                         const Backward* backward, bool starts_early, cudaStream_t stream) {
  return with_element(params, [&]<class Element>(Element) {
    using Products = Family<Element>;
    auto run = params.terms() == Terms::kPlain
                   ? launch_variant<Products, kNarrowTile, kCommonHeadDim, Terms::kPlain>
                   : launch_variant<Products, kNarrowTile, kCommonHeadDim, Terms::kGeneral>;
    if (chunk.dim == 64) run = launch_variant<Products, kNarrowTile, 64, Terms::kPlain>;
    if constexpr (Products::kHasRoom) {
      if (chunk.dim == kHopperHeadDim)
        run = launch_variant<Products, kNarrowTile, kHopperHeadDim, Terms::kGeneral>;
      if (chunk.tile_keys == kWideTile)
        run = launch_variant<Products, kWideTile, kCommonHeadDim, Terms::kPlain>;
    }
    return run(params, chunk, backward, starts_early, stream);
  });
}

}  // namespace seqweave::kernels::per_token
