// From what the steps have left to the results.
#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/common/results.cuh"
#include "attention/kernels/per_token/chunk.h"

namespace seqweave::kernels::per_token {
namespace {

constexpr int kThreads = 256;

/// Sums a query's partial results: for the output, each by its share of the softmax. A thread takes
/// one vector, which holds the pairs of columns that a lane had of two fragments.
template <class Element, bool kIsOutput>
__global__ __launch_bounds__(kThreads) void merge_kernel(
    const __grid_constant__ AttentionParams params, const __grid_constant__ Chunk chunk,
    const __grid_constant__ TensorView result) {
#if __CUDA_ARCH__ >= 900
  // What waits for a merge that started early has then also waited for the launch before it.
  if (blockIdx.x + 1 == gridDim.x) cudaGridDependencySynchronize();
#endif
  constexpr int kInFlight = 8;
  const int row_vectors = chunk.dim / kVectorElements;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int row = thread / row_vectors;
  const int vector = thread % row_vectors;
  const int teams = chunk.teams();
  const int number = row >> chunk.team_bits;
  const Team team = chunk.team(params.heads, number);
  const int head = team.first_head + chunk.head_in_team(row);
  const bool exists = number < teams && team.exists && vector / 4 * 32 < result.width;

  float2 sum[4] = {};
  float max = -INFINITY;
  float weights = 0;
  for (int first = 0; exists && first < chunk.team_choices; first += kInFlight) {
    bool is_made[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      is_made[n] = first + n < chunk.team_choices &&
                   chunk.choices[(first + n) * teams + number].list != kNoList;
    }
    uint4 terms[kInFlight];
    float lse[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int place = ((first + n) * teams << chunk.team_bits) + row;
      const uint4* term = reinterpret_cast<uint4*>(chunk.partials) +
                          chunk.first_vector(place, row_vectors) +
                          vector / 4 * chunk.partial_stride() + vector % 4;
      terms[n] = is_made[n] ? __ldcs(term) : uint4{};
      lse[n] = kIsOutput && is_made[n] ? chunk.partial_lse[place] : -INFINITY;
    }
    float shift = 0;
    if constexpr (kIsOutput) {
      const float earlier = max;
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) max = fmaxf(max, lse[n]);
      shift = max == -INFINITY ? 0 : max;
      const float factor = ptx::exp2(earlier - shift);
      weights *= factor;
#pragma unroll
      for (float2& pair : sum) pair = {pair.x * factor, pair.y * factor};
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const float weight = kIsOutput ? ptx::exp2(lse[n] - shift) : 1;
      weights += weight;
      const uint32_t words[4]{terms[n].x, terms[n].y, terms[n].z, terms[n].w};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float2 pair = ptx::unpack<Element>(words[word]);
        sum[word] = {fmaf(weight, pair.x, sum[word].x), fmaf(weight, pair.y, sum[word].y)};
      }
    }
  }

  float own_share = 1;
  float earlier_share = 1;
  if constexpr (kIsOutput) {
    float* lse = params.lse + params.first_row(team.sample, head) + team.token;
    SoftmaxUnion all{(max + __log2f(weights)) * (1 / kLog2E), weights == 0 ? 0 : 1 / weights, 0};
    const auto join = [&](float other) {
      const SoftmaxUnion both = SoftmaxUnion::of(all.lse, other);
      all = {both.lse, all.own_share * both.own_share, both.other_share};
    };
    if (exists && params.sinks != nullptr) join(params.sinks[head]);
    if (exists && result.sums != nullptr) join(*lse);
    __syncwarp();  // The row's other lanes have read its log-sum-exp.
    if (exists && vector == 0) *lse = all.lse;
    own_share = all.own_share;
    earlier_share = all.other_share;
  }

  const int64_t offset = int64_t{team.token} * result.token_stride;
  if (result.sums != nullptr) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int column = vector / 4 * 32 + word * 8 + vector % 4 * 2;
      if (!exists || column >= result.width) return;
      auto& pair = *reinterpret_cast<float2*>(result.sums_of(team.sample, head) + offset + column);
      pair = {own_share * sum[word].x + earlier_share * pair.x,
              own_share * sum[word].y + earlier_share * pair.y};
    }
    return;
  }
  uint32_t words[4];
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    words[word] = ptx::pack<Element>(own_share * sum[word].x, own_share * sum[word].y);
  }
  const uint4 rounded = gather_vector(words);
  if (exists && vector * kVectorElements < result.width) {
    reinterpret_cast<uint4*>(result.head(team.sample, head) + offset)[vector] = rounded;
  }
}

template <bool kIsOutput>
cudaError_t merge(const AttentionParams& params, const Chunk& chunk, const TensorView& result,
                  bool starts_early, cudaStream_t stream) {
  const int vectors = (chunk.teams() << chunk.team_bits) * (chunk.dim / kVectorElements);
  return with_element(params, [&]<class Element>(Element) {
    const auto kernel = merge_kernel<Element, kIsOutput>;
    // Kernels share a multiprocessor only if they divide its memory alike.
    SEQWEAVE_TRY(cudaFuncSetAttribute(
        kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
        starts_early ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault));
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{.gridDim = dim3(ceil_div(vectors, kThreads)),
                                    .blockDim = dim3(kThreads),
                                    .dynamicSmemBytes = 0,
                                    .stream = stream,
                                    .attrs = &early,
                                    .numAttrs = starts_early ? 1U : 0U};
    return cudaLaunchKernelEx(&config, kernel, params, chunk, result);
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
