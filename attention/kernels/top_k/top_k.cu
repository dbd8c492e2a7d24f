// A block scores 64 rows against 64 key blocks at a time, and keeps only each row's best.
#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/status.h"
#include "attention/kernels/top_k/rows.cuh"
#include "attention/kernels/top_k/screen.h"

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

/// The rows' heaps follow it. The padding keeps a warp's reads in different banks.
struct ChoiceShared {
  union {
    struct {
      double queries[kTile][kDepth + 4];
      double keys[kTile][kDepth + 4];
    };
    uint32_t ranks[kTile][kTile + 1];
  };
  double inverse_counts[kTile];
  int rows[kTile];  ///< Within the run. Past the end, the last one stands again.
  Interval blocks;  ///< That any row may choose.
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
                                          int sample, int head, int first_block) {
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
      of_queries[n] = values[shared.rows[row] * queries.strides[1]];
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

template <class Number>
__global__ __launch_bounds__(kChoiceThreads<Number>) void choose_kernel(
    const __grid_constant__ ChoiceParams params, const OpenRows open) {
  auto& shared = shared_memory<ChoiceShared>();
  const Interval run = params.queries.run;
  const int tiles = ceil_div(run.size(), kTile);
  const int first_row = (tiles - 1 - blockIdx.x % tiles) * kTile;
  const int64_t sample_head = blockIdx.x / tiles;
  const int count = open.counts != nullptr ? open.counts[sample_head] : run.size();
  if (first_row >= count) return;
  const int head = blockIdx.x / tiles % params.heads.count;
  const int sample = blockIdx.x / tiles / params.heads.count;
  const int row = threadIdx.x;
  const bool has_row = row < kTile && first_row + row < count;
  if (row < kTile) {
    const int n = lesser(first_row + row, count - 1);
    shared.rows[row] = open.counts != nullptr ? open.rows[sample_head * run.size() + n] : n;
  }
  const RowRules rules(params, sample, has_row ? run.begin + shared.rows[row] : run.end);
  BestBlocks<kTile> best(reinterpret_cast<uint64_t*>(&shared + 1) + row, params.k);
  const Interval blocks = start_choice(rules, has_row, best, shared.blocks);
  for (int first = blocks.begin; first < blocks.end; first += kTile) {
    if (row < kTile) {
      shared.inverse_counts[row] = rules.inverse_count(lesser(first + row, blocks.end - 1));
    }
    rank_tile<Number>(params, shared, sample, head, first);
    if (!has_row) continue;
    // First all comparisons, so that the lanes make their few changes side by side.
    uint64_t better = 0;
    const uint32_t worst = best.worst_rank();
#pragma unroll
    for (int n = 0; n < kTile; ++n) better |= uint64_t{shared.ranks[row][n] > worst} << n;
    for (; better != 0; better &= better - 1) {
      const int block = first + __ffsll(static_cast<long long>(better)) - 1;
      if (block >= rules.in_reach.end) break;
      const uint32_t rank = shared.ranks[row][block - first];
      if (rank > best.worst_rank() && !rules.own.contains(block) && rules.sees(block)) {
        best.replace_worst(rank, block);
      }
    }
  }
  if (has_row) best.write(choice_of(params, sample_head, shared.rows[row]));
}

constexpr int kHeapBytes = kTile * sizeof(uint64_t);

}  // namespace

int most_blocks() {
  int device = 0;
  int bytes = 0;
  if (!is_loadable(choose_kernel<float>) || cudaGetDevice(&device) != cudaSuccess ||
      cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device) !=
          cudaSuccess) {
    return 0;
  }
  return (bytes - int{sizeof(ChoiceShared)}) / kHeapBytes;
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

cudaError_t choose(const ChoiceParams& params, void* workspace, cudaStream_t stream) {
  OpenRows open{};
  SEQWEAVE_TRY(screen(params, workspace, open, stream));
  const Rows& queries = params.queries;
  const int64_t tiles =
      int64_t{queries.batch} * queries.heads * ceil_div(queries.run.size(), kTile);
  const int bytes = int{sizeof(ChoiceShared)} + params.k * kHeapBytes;
  return with_number(queries.type, [&]<class Number>(Number) {
    return launch(choose_kernel<Number>, {tiles, kChoiceThreads<Number>, bytes}, stream, params,
                  open);
  });
}

}  // namespace seqweave::kernels::top_k
