// The first step of backward: each query's log-sum-exp in base 2, and its out . dout.
#include <climits>
#include <cmath>

#include "attention/kernels/sm80/tile.cuh"

namespace seqweave::kernels::sm80 {
namespace {

constexpr int kLanesPerRow = 8;

template <class Element>
__global__ __launch_bounds__(kThreads) void row_statistics_kernel(
    const __grid_constant__ AttentionParams params, const __grid_constant__ GradientParams grads,
    int64_t rows) {
  struct alignas(16) Vector {
    Element x[kVectorElements];
  };
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanesPerRow;
  float dot = 0;
  if (row < rows) {
    const int tokens = params.mask.queries.count;
    const int head = row / tokens % params.heads.count;
    const int sample = row / tokens / params.heads.count;
    const auto vectors = [&](const TensorView& tensor) {
      return reinterpret_cast<const Vector*>(tensor.head(sample, head) +
                                             row % tokens * tensor.token_stride);
    };
    for (int n = lane() % kLanesPerRow; n * kVectorElements < params.head_dim; n += kLanesPerRow) {
      const Vector out = vectors(params.out)[n];
      const Vector grad = vectors(grads.grad_out)[n];
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) {
        dot += static_cast<float>(out.x[i]) * static_cast<float>(grad.x[i]);
      }
    }
  }
#pragma unroll
  for (int distance = 1; distance < kLanesPerRow; distance *= 2) {
    dot += __shfl_xor_sync(ptx::kAllLanes, dot, distance);
  }
  if (row < rows && lane() % kLanesPerRow == 0) {
    // All scores of a query with no key are -inf, and -inf minus -inf would give NaN.
    const float lse = params.lse[row];
    grads.statistics[row] = {lse == -INFINITY ? 0 : lse * kLog2E, dot};
  }
}

}  // namespace

bool runs_on_current_device() {
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, row_statistics_kernel<__half>) == cudaSuccess) return true;
  cudaGetLastError();  // Otherwise the caller's next launch would report it.
  return false;
}

cudaError_t row_statistics(const AttentionParams& params, const GradientParams& grads,
                           cudaStream_t stream) {
  const int64_t rows = int64_t{params.batch} * params.heads.count * params.mask.queries.count;
  const int64_t blocks = (rows * kLanesPerRow + kThreads - 1) / kThreads;
  if (blocks == 0) return cudaSuccess;
  if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  const auto kernel = params.dtype == DataType::kFloat16 ? row_statistics_kernel<__half>
                                                         : row_statistics_kernel<__nv_bfloat16>;
  kernel<<<blocks, kThreads, 0, stream>>>(params, grads, rows);
  return cudaGetLastError();
}

}  // namespace seqweave::kernels::sm80
