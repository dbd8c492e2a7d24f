// From what the steps have left to the results.
#include <cfloat>

#include "attention/kernels/common/results.cuh"
#include "attention/kernels/per_token/early_launch.cuh"
#include "attention/kernels/per_token/partials.cuh"

namespace seqweave::kernels::per_token {
namespace {

constexpr int kThreads = 256;
/// Blocks with so few threads and registers also find room beside the steps.
constexpr int kMergeThreads = 128;
constexpr int kResidentMerges = 7;

/// Sums a query's partial results: for the output, each by its share of the softmax. A thread takes
/// what a lane had of one panel.
template <class Element, bool kIsOutput>
__global__ __launch_bounds__(kMergeThreads, kResidentMerges) void merge_kernel(
    const __grid_constant__ AttentionParams params, const __grid_constant__ Chunk chunk,
    const __grid_constant__ TensorView result) {
  admit_next_launch();
  // What waits for a merge that started early has then also waited for the launch before it.
  if (blockIdx.x + 1 == gridDim.x) await_last_launch();
  const Partials<Element> partials(chunk, chunk.panels());
  const int quad = (blockIdx.x * kMergeThreads + threadIdx.x) / 4;
  const int row = quad / chunk.panels();
  const int panel = quad % chunk.panels();
  const int teams = chunk.teams();
  const int number = row >> chunk.team_bits;
  const bool is_inside = number < teams && panel * kPartialColumns < result.width;
  const auto place = [&](int n) { return (n * teams << chunk.team_bits) + row; };
  // Of each four choices, a lane looks at one and tells its neighbours.
  const auto is_made = [&](int first) {
    const int n = first + lane() % 4;
    return is_inside && n < chunk.team_choices && chunk.choices[n * teams + number].list != kNoList;
  };

  float2 sum[8] = {};
  float max = -FLT_MAX;
  float weights = 0;
  bool has_own = is_made(0);
  for (int first = 0; first < chunk.team_choices; first += 4) {
    const int own = place(first + lane() % 4);
    const uint32_t made = __ballot_sync(ptx::kAllLanes, has_own) >> (lane() & ~3);
    float own_factor = kIsPacked<Element> && has_own ? partials.scale(own, panel) : 1;
    const PartialSoftmax softmax =
        kIsOutput && has_own ? partials.softmax(own) : PartialSoftmax{-FLT_MAX, 0};
    Piece<Element> pieces[4] = {};
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if ((made >> n & 1) != 0) pieces[n] = partials.load(place(first + n), panel);
    }
    has_own = is_made(first + 4);
    __syncwarp();  // Otherwise the compiler puts loads off.
    if constexpr (kIsOutput) {
      const float earlier = max;
      max = fmaxf(max, softmax.max);
      max = fmaxf(max, __shfl_xor_sync(ptx::kAllLanes, max, 1));
      max = fmaxf(max, __shfl_xor_sync(ptx::kAllLanes, max, 2));
      const float factor = ptx::exp2(earlier - max);
#pragma unroll
      for (float2& pair : sum) pair = {pair.x * factor, pair.y * factor};
      const float share = ptx::exp2(softmax.max - max);
      weights = fmaf(weights, factor, share * softmax.sum);
      own_factor *= kIsPacked<Element> ? share : share * softmax.sum;
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float factor = __shfl_sync(ptx::kAllLanes, own_factor, n, 4);
      Pairs words;
      Partials<Element>::pairs_of(pieces[n], words);
#pragma unroll
      for (int word = 0; word < 8; ++word) {
        const float2 pair = ptx::unpack<Element>(words[word]);
        sum[word] = {fmaf(factor, pair.x, sum[word].x), fmaf(factor, pair.y, sum[word].y)};
      }
    }
  }

  const Team team = chunk.team(params.heads, number);
  const int head = team.first_head + chunk.head_in_team(row);
  const bool exists = is_inside && team.exists;
  float own_share = kIsPacked<Element> ? params.scale : 1;
  float earlier_share = 1;
  if constexpr (kIsOutput) {
    weights += __shfl_xor_sync(ptx::kAllLanes, weights, 1);
    weights += __shfl_xor_sync(ptx::kAllLanes, weights, 2);
    float* lse = params.lse + params.first_row(team.sample, head) + team.token;
    SoftmaxUnion all{(max + __log2f(weights)) * (1 / kLog2E), weights == 0 ? 0 : 1 / weights, 0};
    const auto join = [&](float other) {
      const SoftmaxUnion both = SoftmaxUnion::of(all.lse, other);
      all = {both.lse, all.own_share * both.own_share, both.other_share};
    };
    if (exists && params.sinks != nullptr) join(params.sinks[head]);
    if (exists && result.sums != nullptr) join(*lse);
    __syncwarp();  // The row's other lanes have read its log-sum-exp.
    if (exists && panel == 0 && lane() % 4 == 0) *lse = all.lse;
    own_share = all.own_share * params.dropout.keep_scale;
    earlier_share = all.other_share;
  }

  const int64_t offset = int64_t{team.token} * result.token_stride;
  if (result.sums != nullptr) {
#pragma unroll
    for (int word = 0; word < 8; ++word) {
      const int column = panel * kPartialColumns + word * 8 + Fragment::column(0);
      if (!exists || column >= result.width) return;
      auto& pair = *reinterpret_cast<float2*>(result.sums_of(team.sample, head) + offset + column);
      pair = {own_share * sum[word].x + earlier_share * pair.x,
              own_share * sum[word].y + earlier_share * pair.y};
    }
    return;
  }
#pragma unroll
  for (int first = 0; first < 8; first += 4) {
    uint32_t words[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const float2 pair = sum[first + word];
      words[word] = ptx::pack<Element>(own_share * pair.x, own_share * pair.y);
    }
    const uint4 rounded = gather_vector(words);
    const int column = panel * kPartialColumns + (first + lane() % 4) * kVectorElements;
    if (exists && column < result.width) {
      __stcs(reinterpret_cast<uint4*>(result.head(team.sample, head) + offset + column), rounded);
    }
  }
}

template <bool kIsOutput>
cudaError_t merge(const AttentionParams& params, const Chunk& chunk, const TensorView& result,
                  bool starts_early, cudaStream_t stream) {
  const int threads = (chunk.teams() << chunk.team_bits) * chunk.panels() * 4;
  return with_element(params, [&]<class Element>(Element) {
    const auto kernel = merge_kernel<Element, kIsOutput>;
    // Kernels share a multiprocessor only if they divide its memory alike.
    SEQWEAVE_TRY(cudaFuncSetAttribute(
        kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
        starts_early ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault));
    return launch_in_turn(kernel, {ceil_div(threads, kMergeThreads), kMergeThreads}, starts_early,
                          stream, params, chunk, result);
  });
}

/// A thread has four columns of a key's dk or dv. The first worker that continues a list adds up
/// all that do.
__global__ __launch_bounds__(kThreads) void continuations_kernel(
    const __grid_constant__ AttentionParams params, const __grid_constant__ Chunk chunk,
    const __grid_constant__ Backward backward) {
  const Interval own = chunk.steps_of(blockIdx.x);
  if (own.size() == 0) return;
  const Step step = chunk.steps[own.begin];
  const auto continues = [&](int worker) {
    if (worker == chunk.workers) return false;
    const Interval steps = chunk.steps_of(worker);
    if (steps.size() == 0) return false;
    const Step first = chunk.steps[steps.begin];
    return !first.begins_list && first.sample == step.sample && first.kv_head == step.kv_head &&
           first.first_position == step.first_position;
  };
  if (step.begins_list || continues(blockIdx.x - 1)) return;
  const int element = (blockIdx.y * kThreads + threadIdx.x) * 4;
  const int row = element / chunk.dim;
  const int column = element % chunk.dim;
  const TensorView& gradient = row < chunk.tile_keys ? backward.grad_k : backward.grad_v;
  const int token = token_at(params.mask.keys, step.first_position + row % chunk.tile_keys);
  if (row % chunk.tile_keys >= step.keys || token < 0 || column >= gradient.width) return;
  float* sums =
      gradient.sums_of(step.sample, step.kv_head) + int64_t{token} * gradient.token_stride + column;
  float4 sum = *reinterpret_cast<float4*>(sums);
  for (int worker = blockIdx.x; continues(worker); ++worker) {
    auto& term = *reinterpret_cast<float4*>(backward.continuations +
                                            worker * 2 * chunk.tile_keys * chunk.dim + element);
    sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    term = {};
  }
  *reinterpret_cast<float4*>(sums) = sum;
}

template <class Element>
__global__ __launch_bounds__(kThreads) void round_kernel(
    const __grid_constant__ AttentionParams params, const Interval groups, float* const sums,
    const __grid_constant__ TensorView gradient) {
  const int64_t n = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int row_quads = gradient.width / 4;
  const int64_t row = n / row_quads;
  const int group = groups.begin + row / params.mask.keys.count;
  if (group >= groups.end) return;
  const int kv_heads = params.heads.count_on(Side::kKeys);
  float4& sum = reinterpret_cast<float4*>(sums)[n];
  uint16_t* first = gradient.head(group / kv_heads, group % kv_heads) +
                    row % params.mask.keys.count * gradient.token_stride;
  reinterpret_cast<uint2*>(first)[n % row_quads] = {ptx::pack<Element>(sum.x, sum.y),
                                                    ptx::pack<Element>(sum.z, sum.w)};
  sum = {};
}

}  // namespace

cudaError_t merge_output(const AttentionParams& params, const Chunk& chunk, bool starts_early,
                         cudaStream_t stream) {
  return merge<true>(params, chunk, params.out, starts_early, stream);
}

cudaError_t merge_query_gradient(const AttentionParams& params, const Chunk& chunk,
                                 const TensorView& grad_q, bool starts_early, cudaStream_t stream) {
  return merge<false>(params, chunk, grad_q, starts_early, stream);
}

cudaError_t add_continuations(const AttentionParams& params, const Chunk& chunk,
                              const Backward& backward, cudaStream_t stream) {
  const int parts = 2 * chunk.tile_keys * chunk.dim / (4 * kThreads);
  return launch(continuations_kernel, {chunk.workers, kThreads, 0, parts}, stream, params, chunk,
                backward);
}

cudaError_t round_sums(const AttentionParams& params, const Chunk& chunk, float* sums,
                       const TensorView& gradient, cudaStream_t stream) {
  const int64_t quads = int64_t{chunk.groups.size()} * params.mask.keys.count * gradient.width / 4;
  return with_element(params, [&]<class Element>(Element) {
    return launch(round_kernel<Element>, {(quads + kThreads - 1) / kThreads, kThreads}, stream,
                  params, chunk.groups, sums, gradient);
  });
}

}  // namespace seqweave::kernels::per_token
