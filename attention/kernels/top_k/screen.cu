// A block's mean is split into two 16-bit parts, which give scores with a known bound on their
// error. A row's choice is settled if its last winner leads the best loser by twice that bound.
#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/sm80/ptx.cuh"
#include "attention/kernels/status.h"
#include "attention/kernels/top_k/rows.cuh"
#include "attention/kernels/top_k/screen.h"
#include "attention/kernels/workspace_cursor.h"

namespace seqweave::kernels::top_k {
namespace {

/// Each has a row.
constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kLanes;
constexpr int kDim = 128;
/// A row's vectors for each of the four lanes that hold it.
constexpr int kLaneVectors = kDim / kVectorElements / 4;
constexpr int kTileBlocks = 32;
/// The heaps then fit in 99 KB of shared memory.
constexpr int kMostBlocks = 63;

/// Bounds the rounding of a score, as a share of |q| |mean|. A product of depth 16 truncates 18
/// times by up to 2^-23 of that, and eight of them are large. The rest covers the small parts, the
/// norms and the rounding of an exact score to float32.
constexpr float kRounding = 0x1p-15F;
/// Added to a squared norm, it makes the bound hold for subnormal numbers and under underflow.
template <class Element>
constexpr float kLeastSquare = std::is_same_v<Element, __half> ? 0x1p-28F : 0x1p-100F;

/// The small and the large parts of the means, in the order in which lanes multiply by them.
struct MeanTile {
  uint4 parts[2][kLaneVectors][kTileBlocks / 8][kLanes];
};

struct Scratch {
  float* errors;    ///< [batch, KV heads]: times |q|, it bounds the error of any score.
  MeanTile* means;  ///< [batch, KV heads, tiles]
  OpenRows open;
  int tiles;
  size_t zeroed_bytes;
  size_t bytes;

  Scratch(const ChoiceParams& params, void* memory)
      : tiles(ceil_div(ceil_div(params.mask.sequence_length, params.key_block), kTileBlocks)) {
    const int64_t batch = params.queries.batch;
    const int64_t groups = batch * params.heads.count_on(Side::kKeys);
    WorkspaceCursor workspace(memory);
    errors = workspace.take<float>(groups);
    open.counts = workspace.take<int>(batch * params.heads.count);
    zeroed_bytes = workspace.bytes();
    means = workspace.take<MeanTile>(groups * tiles);
    open.rows = workspace.take<int>(batch * params.heads.count * params.queries.run.size());
    bytes = workspace.bytes();
  }
};

bool serves(const ChoiceParams& params) {
  const Rows& queries = params.queries;
  const int64_t offsets =
      queries.strides[0] | queries.strides[1] | queries.strides[2] | queries.dim;
  return (queries.type == NumberType::kBfloat16 || queries.type == NumberType::kFloat16) &&
         queries.dim <= kDim && params.k <= kMostBlocks && queries.strides[3] == 1 &&
         offsets % kVectorElements == 0 &&
         reinterpret_cast<uintptr_t>(queries.data) % sizeof(uint4) == 0;
}

/// Over each aligned group of `lanes`.
__device__ __forceinline__ float sum_over(float value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < lanes; distance *= 2) {
    value += __shfl_xor_sync(ptx::kAllLanes, value, distance);
  }
  return value;
}

/// A warp splits one mean, and a lane four of its columns.
template <class Element>
__global__ __launch_bounds__(kThreads) void split_kernel(
    const __grid_constant__ ChoiceParams params, const __grid_constant__ Scratch scratch) {
  const int64_t number = int64_t{blockIdx.x} * kWarps + warp();
  const auto block = static_cast<int>(number % (scratch.tiles * kTileBlocks));
  const auto group = static_cast<int>(number / (scratch.tiles * kTileBlocks));
  const int kv_heads = params.heads.count_on(Side::kKeys);
  const int sample = group / kv_heads;
  const int blocks = ceil_div(params.mask.sequence_length, params.key_block);
  const int dim = params.queries.dim;
  double means[4] = {};
  if (block < blocks && 4 * lane() < dim) {
    const double* sums =
        params.key_sums + ((int64_t{sample} * blocks + block) * kv_heads + group % kv_heads) * dim;
    const double share = RowRules(params, sample, params.queries.run.end).inverse_count(block);
#pragma unroll
    for (int n = 0; n < 4; ++n) means[n] = sums[4 * lane() + n] * share;
  }
  const auto norm = [&](float least_square) {
    double square = 0;
#pragma unroll
    for (const double mean : means) square += mean * mean;
    return sqrtf(sum_over(static_cast<float>(square), kLanes) + least_square);
  };

  const float rounding = kRounding * norm(kLeastSquare<Element>);
#pragma unroll
  for (int part = 1; part >= 0; --part) {
    uint4& vector =
        scratch.means[number / kTileBlocks]
            .parts[part][lane() / 8][block % kTileBlocks / 8][block % 8 * 4 + lane() % 8 / 2];
#pragma unroll
    for (int n = 0; n < 4; n += 2) {
      const uint32_t word =
          ptx::pack<Element>(static_cast<float>(means[n]), static_cast<float>(means[n + 1]));
      reinterpret_cast<uint32_t*>(&vector)[lane() % 2 * 2 + n / 2] = word;
      means[n] -= ptx::unpack<Element>(word).x;
      means[n + 1] -= ptx::unpack<Element>(word).y;
    }
  }
  const float error = rounding + norm(kLeastSquare<__nv_bfloat16>);
  // By its bits, so that a NaN wins.
  if (lane() == 0)
    atomicMax(reinterpret_cast<uint32_t*>(scratch.errors + group), __float_as_uint(error));
}

/// The rows' heaps follow it. The padding keeps a warp's reads in different banks.
struct ScreenShared {
  MeanTile means;
  alignas(16) float scores[kThreads][kTileBlocks + 4];
  Interval blocks;
};

/// A warp's 32 rows. A lane has whole vectors, which reorders the depth as `MeanTile` does.
template <class Element>
class Queries {
 public:
  __device__ __forceinline__ Queries(const Rows& rows, int sample, int head, int first_row) {
    const uint16_t* first =
        static_cast<const uint16_t*>(rows.data) + sample * rows.strides[0] + head * rows.strides[2];
#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
      const int row = lesser(first_row + eight * 8 + lane() / 4, rows.run.size() - 1);
      float square = 0;
#pragma unroll
      for (int n = 0; n < kLaneVectors; ++n) {
        const int column = (n * 4 + lane() % 4) * kVectorElements;
        const auto* source = reinterpret_cast<const uint4*>(first + row * rows.strides[1] + column);
        const uint4 vector = column < rows.dim ? __ldg(source) : uint4{};
        const uint32_t words[4]{vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          words_[eight / 2][2 * n + word / 2][word % 2 * 2 + eight % 2] = words[word];
          const float2 pair = ptx::unpack<Element>(words[word]);
          square = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, square));
        }
      }
      square = __shfl_sync(ptx::kAllLanes, sum_over(square, 4), lane() % 8 * 4);
      if (lane() / 8 == eight) norm_ = sqrtf(square + kLeastSquare<Element>);
    }
  }

  /// Of the lane's own row.
  __device__ __forceinline__ float norm() const { return norm_; }

  __device__ __forceinline__ void score(ScreenShared& shared) const {
#pragma unroll 2
    for (int eight = 0; eight < kTileBlocks / 8; ++eight) {
      float scores[2][4] = {};
      // The small parts come first, while the sums are small too.
#pragma unroll
      for (int step = 0; step < 2 * kLaneVectors; ++step) {
        const int n = step % kLaneVectors;
        const uint4 means = shared.means.parts[step / kLaneVectors][n][eight][lane()];
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          ptx::mma<Element>(scores[m], words_[m][2 * n], means.x, means.y);
          ptx::mma<Element>(scores[m], words_[m][2 * n + 1], means.z, means.w);
        }
      }
      for_each_row<2>([&](int m, int half) {
        float* row = shared.scores[warp() * kLanes + m * 16 + Fragment::row(half)];
        *reinterpret_cast<float2*>(row + eight * 8 + Fragment::column(0)) = {
            scores[m][2 * half], scores[m][2 * half + 1]};
      });
    }
  }

 private:
  uint32_t words_[2][kDim / 16][4];
  float norm_ = 0;
};

/// A bit for each block of a tile that lies in `blocks`.
__device__ __forceinline__ uint32_t bits_of(Interval blocks, int first) {
  const auto below = [&](int block) {
    return __funnelshift_lc(ptx::kAllLanes, 0, greater(block - first, 0));
  };
  return below(blocks.end) & ~below(blocks.begin);
}

template <class Element>
__global__ __launch_bounds__(kThreads,
                             4) void screen_kernel(const __grid_constant__ ChoiceParams params,
                                                   const __grid_constant__ Scratch scratch) {
  auto& shared = shared_memory<ScreenShared>();
  const Interval run = params.queries.run;
  const int row_tiles = ceil_div(run.size(), kThreads);
  const int row = (row_tiles - 1 - blockIdx.x % row_tiles) * kThreads + threadIdx.x;
  const int sample_head = blockIdx.x / row_tiles;
  const int head = sample_head % params.heads.count;
  const int sample = sample_head / params.heads.count;
  const int group = sample * params.heads.count_on(Side::kKeys) + params.heads.kv_head(head);
  const bool has_row = row < run.size();
  const RowRules rules(params, sample, run.begin + row);
  // The one more is the best loser.
  BestBlocks<kThreads> best(reinterpret_cast<uint64_t*>(&shared + 1) + threadIdx.x, params.k + 1);
  const Interval tiles = start_choice(rules, has_row, best, shared.blocks).in_units(kTileBlocks);
  const auto fetch = [&](int tile) {
    if (tile >= tiles.end) return;
    const auto* source =
        reinterpret_cast<const uint4*>(scratch.means + int64_t{group} * scratch.tiles + tile);
#pragma unroll
    for (int n = 0; n < int{sizeof(MeanTile) / sizeof(uint4)}; n += kThreads) {
      ptx::copy_async<16>(ptx::shared_address(&shared.means) + (n + threadIdx.x) * sizeof(uint4),
                          source + n + threadIdx.x, true);
    }
  };

  fetch(tiles.begin);
  const Queries<Element> queries(params.queries, sample, head, row - lane());
  const float* scores = shared.scores[threadIdx.x];
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    ptx::wait_for_copies();
    __syncthreads();
    queries.score(shared);
    __syncthreads();
    fetch(tile + 1);
    if (!has_row) continue;
    // First all comparisons, so that the lanes make their few changes side by side.
    const float worst = best.worst_rank() == 0 ? -INFINITY : score_of(best.worst_rank());
    uint32_t better = 0;
#pragma unroll
    for (int n = 0; n < kTileBlocks; n += 4) {
      const float4 four = *reinterpret_cast<const float4*>(scores + n);
      if (four.x > worst) better |= 1U << n;
      if (four.y > worst) better |= 2U << n;
      if (four.z > worst) better |= 4U << n;
      if (four.w > worst) better |= 8U << n;
    }
    const int first = tile * kTileBlocks;
    better &= bits_of(rules.in_reach, first) & ~bits_of(rules.own, first);
    for (; better != 0; better &= better - 1) {
      const int n = __ffs(static_cast<int>(better)) - 1;
      const uint32_t rank = rank_of(scores[n]);
      if (rank > best.worst_rank() && (params.real_before == nullptr || rules.sees(first + n))) {
        best.replace_worst(rank, first + n);
      }
    }
  }
  if (!has_row) return;

  const uint32_t loser = best.worst_rank();
  best.remove_worst();
  const uint32_t winner = best.worst_rank();
  const float error = queries.norm() * scratch.errors[group];
  // A larger error means that a score may have overflowed, or that an input is not finite.
  const bool is_finite = error < FLT_MAX / 4 * kRounding;
  if (is_finite &&
      (loser == 0 || winner == kFirstRank || score_of(winner) - score_of(loser) > 2 * error)) {
    best.write(choice_of(params, sample_head, row));
  } else {
    const int place = atomicAdd(scratch.open.counts + sample_head, 1);
    scratch.open.rows[int64_t{sample_head} * run.size() + place] = row;
  }
}

template <class Element>
cudaError_t launch_screen(const ChoiceParams& params, const Scratch& scratch, cudaStream_t stream) {
  const int64_t batch = params.queries.batch;
  const int64_t means = batch * params.heads.count_on(Side::kKeys) * scratch.tiles * kTileBlocks;
  SEQWEAVE_TRY(launch(split_kernel<Element>, {means / kWarps, kThreads}, stream, params, scratch));
  const int64_t blocks = batch * params.heads.count * ceil_div(params.queries.run.size(), kThreads);
  const int bytes = int{sizeof(ScreenShared)} + (params.k + 1) * kThreads * int{sizeof(uint64_t)};
  return launch(screen_kernel<Element>, {blocks, kThreads, bytes}, stream, params, scratch);
}

static_assert(sizeof(ScreenShared) + (kMostBlocks + 1) * kThreads * sizeof(uint64_t) <= 99 * 1024);

}  // namespace

size_t workspace_bytes(const ChoiceParams& params) {
  return serves(params) ? Scratch(params, nullptr).bytes : 0;
}

cudaError_t screen(const ChoiceParams& params, void* workspace, OpenRows& open,
                   cudaStream_t stream) {
  if (!serves(params)) return cudaSuccess;
  const Scratch scratch(params, workspace);
  open = scratch.open;
  SEQWEAVE_TRY(cudaMemsetAsync(workspace, 0, scratch.zeroed_bytes, stream));
  const auto run = params.queries.type == NumberType::kFloat16 ? launch_screen<__half>
                                                               : launch_screen<__nv_bfloat16>;
  return run(params, scratch, stream);
}

}  // namespace seqweave::kernels::top_k
