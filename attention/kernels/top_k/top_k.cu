// A block scores 64 rows against 64 key blocks at a time, and keeps only each row's best.
#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/top_k/best_blocks.cuh"
#include "attention/kernels/top_k/top_k.h"

namespace seqweave::kernels::top_k {
namespace {

constexpr int kThreads = 128;
constexpr int kTile = 64;
constexpr int kDepth = kLanes;

template <class Launch>
cudaError_t with_number(NumberType type, Launch launch) {
  if (type == NumberType::kBfloat16) return launch(__nv_bfloat16{});
  if (type == NumberType::kFloat16) return launch(__half{});
  return type == NumberType::kFloat32 ? launch(float{}) : launch(double{});
}

template <class Number>
__device__ __forceinline__ double widened(Number value) {
  return static_cast<std::conditional_t<sizeof(Number) == 2, float, Number>>(value);
}

template <class Number>
__device__ __forceinline__ const Number* column_of(const Rows& rows, int sample, int head,
                                                   int column) {
  return static_cast<const Number*>(rows.data) + sample * rows.strides[0] + head * rows.strides[2] +
         column * rows.strides[3];
}

/// A thread adds up one column of one block.
template <class Number>
__global__ void block_sums_kernel(const __grid_constant__ SumParams params) {
  const Rows& tokens = params.tokens;
  const Interval blocks = tokens.run.in_units(params.block);
  const int columns = tokens.heads * tokens.dim;
  const int64_t number = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const auto column = static_cast<int>(number % columns);
  const int block = blocks.begin + static_cast<int>(number / columns % blocks.size());
  const auto sample = static_cast<int>(number / columns / blocks.size());
  if (sample >= tokens.batch) return;

  const Number* values =
      column_of<Number>(tokens, sample, column / tokens.dim, column % tokens.dim);
  const Interval own = tokens.run.intersect({block * params.block, (block + 1) * params.block});
  const int64_t first_key = int64_t{sample} * params.sequence_length;
  double sum = 0;
#pragma unroll 16
  for (int token = own.begin; token < own.end; ++token) {
    const double value = widened(values[(token - tokens.run.begin) * tokens.strides[1]]);
    sum += params.key_mask == nullptr || params.key_mask[first_key + token] ? value : 0;
  }
  const int64_t all_blocks = ceil_div(params.sequence_length, params.block);
  params.sums[(sample * all_blocks + block) * columns + column] += sum;
}

/// c[16 x 8] += a[16 x 4] * b[4 x 8]
__device__ __forceinline__ void multiply_add(double (&c)[4], const double (&a)[2], double b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(b));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(c[2 * half]), "+d"(c[2 * half + 1])
        : "d"(a[half]), "d"(b));
  }
#endif
}

/// The rows' candidates follow it. The padding keeps a warp's reads in different banks.
struct ChoiceShared {
  union {
    struct {
      double queries[kTile][kDepth + 4];
      double keys[kTile][kDepth + 4];
    };
    uint32_t ranks[kTile][kTile + 1];
  };
  double inverse_counts[kTile];
  Interval blocks;  ///< That any row may choose.
};

/// Which key blocks a row may have.
class RowRules {
 public:
  __device__ RowRules(const ChoiceParams& params, int sample, int row) : params_(params) {
    const int length = params.mask.sequence_length;
    if (params.real_before != nullptr) real_before_ = params.real_before + sample * (length + 1L);
    if (row >= params.queries.run.end) return;
    const int first = row * params.query_block;
    const int end = lesser(first + params.query_block, params.query_length);
    reach = Interval{params.mask.reach(Side::kQueries, sample, first).begin,
                     params.mask.reach(Side::kQueries, sample, end - 1).end}
                .intersect({0, length});
    const int offset = length - params.query_length;
    own = Interval{greater(first + offset, 0), end + offset}.in_units(params.key_block);
  }

  /// Of a block, among those positions.
  __device__ int real_keys(int block, Interval within) const {
    const Interval keys =
        within.intersect({block * params_.key_block, (block + 1) * params_.key_block});
    if (real_before_ == nullptr || keys.size() == 0) return keys.size();
    return real_before_[keys.end] - real_before_[keys.begin];
  }

  Interval own{0, 0};    ///< The blocks at its own positions.
  Interval reach{0, 0};  ///< The keys that band and documents leave.

 private:
  const ChoiceParams& params_;
  const int* real_before_ = nullptr;
};

/// The warps of a block stand in a square of this side. Sums of queries are few, so they need more
/// warps to fill the GPU. For tokens, larger shares read less shared memory.
template <class Number>
constexpr int kWarpsAcross = std::is_same_v<Number, double> ? 4 : 2;

template <class Number>
constexpr int kWarpRows = kTile / (kWarpsAcross<Number> * kWarpsAcross<Number>);

template <class Number>
constexpr int kChoiceThreads = kTile / kWarpRows<Number> * kLanes;

/// Leaves the ranks of a tile in shared memory.
template <class Number>
__device__ __forceinline__ void rank_tile(const ChoiceParams& params, ChoiceShared& shared,
                                          int sample, int head, int first_row, int first_block) {
  const Rows& queries = params.queries;
  const int blocks = ceil_div(params.mask.sequence_length, params.key_block);
  const int64_t block_stride = int64_t{params.heads.count_on(Side::kKeys)} * queries.dim;
  const double* sums = params.key_sums + int64_t{sample} * blocks * block_stride +
                       params.heads.kv_head(head) * queries.dim;
  constexpr int kRows = kWarpRows<Number>;
  constexpr int kShare = kTile / kWarpsAcross<Number>;
  constexpr int kDown = kShare / 16, kAcross = kShare / 8;
  const int rows = warp() / kWarpsAcross<Number> * kShare + lane() / 4;
  const int columns = warp() % kWarpsAcross<Number> * kShare;
  double scores[kDown][kAcross][4] = {};
  for (int first = 0; first < queries.dim; first += kDepth) {
    // Past an edge it reads the last row or column again.
    const int column = lesser(first + lane(), queries.dim - 1);
    const bool is_inside = first + lane() < queries.dim;
    const Number* values = column_of<Number>(queries, sample, head, column);
    Number of_queries[kRows];
    double of_keys[kRows];
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      const int row = warp() * kRows + n;
      of_queries[n] = values[lesser(first_row + row, queries.run.size() - 1) * queries.strides[1]];
      of_keys[n] = sums[lesser(first_block + row, blocks - 1) * block_stride + column];
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      shared.queries[warp() * kRows + n][lane()] = is_inside ? widened(of_queries[n]) : 0;
      shared.keys[warp() * kRows + n][lane()] = is_inside ? of_keys[n] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kDepth; step += 4) {
      const int depth = step + lane() % 4;
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        const double a[2]{shared.queries[rows + m * 16][depth],
                          shared.queries[rows + m * 16 + 8][depth]};
#pragma unroll
        for (int n = 0; n < kAcross; ++n) {
          multiply_add(scores[m][n], a, shared.keys[columns + n * 8 + lane() / 4][depth]);
        }
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int index = 0; index < kDown * kAcross * 4; ++index) {
    const int m = index / 4 / kAcross, n = index / 4 % kAcross, i = index % 4;
    const int column = columns + n * 8 + lane() % 4 * 2 + i % 2;
    shared.ranks[rows + m * 16 + i / 2 * 8][column] =
        rank_of(static_cast<float>(scores[m][n][i] * shared.inverse_counts[column]));
  }
  __syncthreads();
}

template <class Value>
__device__ __forceinline__ Value of_lane(int n, Value own) {
  return __shfl_sync(ptx::kAllLanes, own, n);
}

/// A warp chooses for a few rows, one after the other. Its lane n remembers the n-th.
template <class Number>
__global__ __launch_bounds__(kChoiceThreads<Number>) void choose_kernel(
    const __grid_constant__ ChoiceParams params) {
  constexpr int kRows = kWarpRows<Number>;
  auto& shared = shared_memory<ChoiceShared>();
  const Interval run = params.queries.run;
  const int tiles = ceil_div(run.size(), kTile);
  const int first_row = (tiles - 1 - blockIdx.x % tiles) * kTile;
  const int head = blockIdx.x / tiles % params.heads.count;
  const int sample = blockIdx.x / tiles / params.heads.count;
  const int warp_row = warp() * kRows;
  const int rows = lesser(run.size() - first_row - warp_row, kRows);
  const RowRules rules(params, sample,
                       lane() < rows ? run.begin + first_row + warp_row + lane() : run.end);
  int count = 0;
  uint32_t worst_rank = 0;
  const auto best_of = [&](int n) {
    auto* all = reinterpret_cast<Candidate*>(&shared + 1);
    return BestBlocks{all + (warp_row + n) * BestBlocks::room(params.k), params.k,
                      of_lane(n, count), of_lane(n, worst_rank)};
  };

  if (threadIdx.x == 0) shared.blocks = {INT_MAX, 0};
  __syncthreads();
  if (const Interval own = rules.own.hull(rules.reach.in_units(params.key_block)); own.size() > 0) {
    atomicMin(&shared.blocks.begin, own.begin);
    atomicMax(&shared.blocks.end, own.end);
  }
  __syncthreads();

  const Interval blocks = shared.blocks;
  for (int first = blocks.begin; first < blocks.end; first += kTile) {
    if (threadIdx.x < kTile) {
      const int block = lesser(first + threadIdx.x, blocks.end - 1);
      shared.inverse_counts[threadIdx.x] =
          1.0 / greater(rules.real_keys(block, {0, params.mask.sequence_length}), 1);
    }
    rank_tile<Number>(params, shared, sample, head, first_row, first);
    const Interval own = rules.own.intersect({first, first + kTile});
    for (int block = own.begin; block < own.end; ++block) {
      shared.ranks[warp_row + lane()][block - first] = kFirstRank;
    }
    __syncwarp();
    for (int n = 0; n < rows; ++n) {
      BestBlocks best = best_of(n);
      const Interval reach{of_lane(n, rules.reach.begin), of_lane(n, rules.reach.end)};
      for (int column = lane(); column < kTile; column += kLanes) {
        Candidate candidate{shared.ranks[warp_row + n][column], first + column};
        if (!__any_sync(ptx::kAllLanes, candidate.rank > best.worst_rank)) continue;
        if (candidate.rank != kFirstRank &&
            (candidate.block >= blocks.end || rules.real_keys(candidate.block, reach) == 0)) {
          candidate.rank = 0;
        }
        best.offer(candidate);
      }
      if (lane() == n) {
        count = best.count;
        worst_rank = best.worst_rank;
      }
    }
  }
  int* chosen =
      params.chosen + (int64_t{sample} * params.heads.count + head) * params.chosen_head_stride;
  for (int n = 0; n < rows; ++n)
    best_of(n).write(chosen + int64_t{first_row + warp_row + n} * params.k);
}

constexpr int kBytesOfACandidateEach = kTile * sizeof(Candidate);

}  // namespace

int most_blocks() {
  int device = 0;
  int bytes = 0;
  if (!is_loadable(choose_kernel<float>) || cudaGetDevice(&device) != cudaSuccess ||
      cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device) !=
          cudaSuccess) {
    return 0;
  }
  return (bytes - int{sizeof(ChoiceShared)}) / kBytesOfACandidateEach - BestBlocks::room(0);
}

cudaError_t add_block_sums(const SumParams& params, cudaStream_t stream) {
  const Rows& tokens = params.tokens;
  const int64_t threads =
      int64_t{tokens.batch} * tokens.run.in_units(params.block).size() * tokens.heads * tokens.dim;
  return with_number(tokens.type, [&]<class Number>(Number) {
    return launch(block_sums_kernel<Number>, {(threads + kThreads - 1) / kThreads, kThreads},
                  stream, params);
  });
}

cudaError_t choose(const ChoiceParams& params, cudaStream_t stream) {
  const Rows& queries = params.queries;
  const int64_t tiles =
      int64_t{queries.batch} * queries.heads * ceil_div(queries.run.size(), kTile);
  const int bytes = int{sizeof(ChoiceShared)} + BestBlocks::room(params.k) * kBytesOfACandidateEach;
  return with_number(queries.type, [&]<class Number>(Number) {
    return launch(choose_kernel<Number>, {tiles, kChoiceThreads<Number>, bytes}, stream, params);
  });
}

}  // namespace seqweave::kernels::top_k
