// The steps with mma.sync.
#include "attention/kernels/per_token/steps.cuh"
#include "attention/kernels/sm80/tile.cuh"

namespace seqweave::kernels::per_token {
namespace {

static_assert(kNarrowTile == kStepRows);

constexpr int kTileFragments = kStepRows / 16;

template <int kColumns>
using NarrowTile = Tile<kStepRows, kColumns>;

/// A lane's ldmatrix addresses in a tile. Row-major order visits the four 8 x 8 matrices of a
/// fragment along rows first.
template <bool kRowMajor>
class Fragments {
 public:
  template <int kColumns>
  __device__ __forceinline__ explicit Fragments(const NarrowTile<kColumns>& tile) {
    const uint32_t lane = ptx::fresh_thread_index() % kLanes;
    const uint32_t row = kRowMajor ? lane % 8 + lane / 16 * 8 : lane % 16;
    const uint32_t vector = kRowMajor ? lane / 8 % 2 : lane / 16;
    first_ = ptx::shared_address(&tile) + row * 128 + (vector ^ row % 8) * 16;
  }

  __device__ __forceinline__ uint32_t operator()(int row, int column) const {
    return (first_ ^ column % 4 * 32) + column / 4 * NarrowTile<kStepRows>::kPanelBytes +
           row * sm90::kSlotBytes;
  }

 private:
  uint32_t first_;
};

/// A warp computes its 16 rows of each product. Unless `adds` is set, c must come in as zeros.
template <class ElementType>
struct PortableProducts {
  using Element = ElementType;
  using Rounded = Weights<Element, 1, kTileFragments>;
  /// Whether a block may have more than 99 KB of shared memory.
  static constexpr bool kHasRoom = false;
  /// Otherwise starting a product early only costs registers.
  static constexpr bool kIsAsynchronous = false;

  /// Before a barrier, it lets the products read this thread's writes to tiles.
  __device__ __forceinline__ static void publish_tiles() {}

  /// c = (a warpgroup's rows of a) * transpose(b)
  template <int kDim>
  __device__ __forceinline__ static void start_scores(Square& c, NarrowTile<kDim>& a, int /*group*/,
                                                      NarrowTile<kDim>& b) {
    const Fragments<false> of_a(a);
    const Fragments<true> of_b(b);
    // Unrolled further, the compiler loads so far ahead that backward spills.
#pragma unroll 2
    for (int k = 0; k < kDim / 16; ++k) {
      uint32_t left[4];
      ptx::load_matrices(left, of_a(warp(), k));
#pragma unroll
      for (int n = 0; n < kTileFragments; ++n) {
        uint32_t right[4];
        ptx::load_matrices(right, of_b(n, k));
        sm80::multiply_add<Element>(c.at[0][n], left, right);
      }
    }
  }

  /// c = a * (b from a panel on), or c += that
  template <int kColumns, int kDim>
  __device__ __forceinline__ static void start_weighted(RegisterTile<1, kColumns>& c, bool /*adds*/,
                                                        const Rounded& a, NarrowTile<kDim>& b,
                                                        int panel) {
    const Fragments<false> of_b(b);
#pragma unroll
    for (int k = 0; k < kTileFragments; ++k) add_rows(c, a(k), of_b, k, panel * kTileFragments);
  }

  /// c = transpose(a) * (a panel of b)
  template <int kDim>
  __device__ __forceinline__ static void start_transposed(Square& c, NarrowTile<kStepRows>& a,
                                                          NarrowTile<kDim>& b, int panel) {
    const Fragments<true> of_a(a);
    const Fragments<false> of_b(b);
#pragma unroll
    for (int k = 0; k < kTileFragments; ++k) {
      uint32_t left[4];
      ptx::load_matrices_transposed(left, of_a(k, warp()));
      add_rows(c, left, of_b, k, panel * kTileFragments);
    }
  }

  /// Waits for the products that write `results`, after which `kLater` others were started.
  template <int kLater, class... Tiles>
  __device__ __forceinline__ static void finish(Tiles&... /*results*/) {}

  /// Stores a warp's 16 rows.
  __device__ __forceinline__ static void write(NarrowTile<kStepRows>& tile, const Rounded& values) {
    const uint32_t thread = ptx::fresh_thread_index();
    const uint32_t row = thread % kLanes / 4;
    unsigned char* first =
        tile.bytes + thread / kLanes * sm90::kSlotBytes + row * 128 + thread % 4 * 4;
#pragma unroll
    for (int vector = 0; vector < 2 * kTileFragments; ++vector) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        *reinterpret_cast<uint32_t*>(first + half * 8 * 128 + (vector ^ row) * 16) =
            values(vector / 2)[vector % 2 * 2 + half];
      }
    }
  }

 private:
  /// c += left * (the k-th 16 rows of b, from its fragment `first` on)
  template <int kColumns>
  __device__ __forceinline__ static void add_rows(RegisterTile<1, kColumns>& c,
                                                  const uint32_t (&left)[4],
                                                  const Fragments<false>& of_b, int k, int first) {
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
      uint32_t right[4];
      ptx::load_matrices_transposed(right, of_b(k, first + n));
      sm80::multiply_add<Element>(c.at[0][n], left, right);
    }
  }
};

}  // namespace

cudaError_t portable_steps(const AttentionParams& params, const Chunk& chunk,
                           const Backward* backward, bool starts_early, cudaStream_t stream) {
  return launch_steps<PortableProducts>(params, chunk, backward, starts_early, stream);
}

}  // namespace seqweave::kernels::per_token
