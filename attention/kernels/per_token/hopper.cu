// The steps with wgmma.
#include "attention/kernels/per_token/steps.cuh"

namespace seqweave::kernels::per_token {
namespace {

/// portable.cu says what each function does.
template <class ElementType>
struct HopperProducts {
  using Element = ElementType;
  static constexpr bool kHasRoom = true;
  static constexpr bool kIsAsynchronous = true;

  __device__ __forceinline__ static void publish_tiles() { ptx::fence_async_proxy(); }

  template <int kSlots, int kOtherSlots, int kDim>
  __device__ __forceinline__ static void start_scores(RegisterTile<1, kOtherSlots>& c,
                                                      sm90::Tile<kSlots, kDim>& a, int group,
                                                      sm90::Tile<kOtherSlots, kDim>& b) {
    wgmma::start<Element, kDim / 16>(c, false, a.by_columns(group * kGroupWarps), b.by_columns());
  }

  template <int kColumns, int kSlots, int kDim>
  __device__ __forceinline__ static void start_weighted(RegisterTile<1, kColumns>& c, bool adds,
                                                        const Weights<Element, 1, kSlots>& a,
                                                        sm90::Tile<kSlots, kDim>& b, int panel) {
    wgmma::start<Element, kSlots>(c, adds, a, b.by_rows(panel));
  }

  template <int kSlots, int kDim>
  __device__ __forceinline__ static void start_transposed(Square& c,
                                                          sm90::Tile<kSlots, kStepRows>& a,
                                                          sm90::Tile<kSlots, kDim>& b, int panel) {
    wgmma::start<Element, kSlots>(c, false, a.by_rows(), b.by_rows(panel));
  }

  template <int kLater, class... Tiles>
  __device__ __forceinline__ static void finish(Tiles&... results) {
    wgmma::finish<kLater>(results...);
  }

  template <class GradScores, class Rounded>
  __device__ __forceinline__ static void write(GradScores& tile, const Rounded& values) {
    tile.write(warp(), values.at[0]);
  }
};

}  // namespace

cudaError_t hopper_steps(const AttentionParams& params, const Chunk& chunk,
                         const Backward* backward, bool starts_early, cudaStream_t stream) {
  return launch_steps<HopperProducts>(params, chunk, backward, starts_early, stream);
}

}  // namespace seqweave::kernels::per_token
