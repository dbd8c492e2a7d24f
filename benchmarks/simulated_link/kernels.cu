#include <cuda_bf16.h>

#include "benchmarks/simulated_link/kernels.h"
#include "support/transfer_blocks.h"

namespace seqweave::simulated {
namespace {

constexpr int kLinkThreads = 1024;
/// More than half of a multiprocessor's, so that each block takes one of its own.
constexpr int kLinkSharedBytes = 120 << 10;

__device__ uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ __launch_bounds__(kLinkThreads) void link_kernel(const __grid_constant__ Copies copies,
                                                            uint64_t duration) {
  constexpr int kInFlight = 8;
  constexpr int kStride = kTransferBlocks * kLinkThreads;
  const uint64_t start = nanoseconds();
  for (int n = 0; n < copies.count; ++n) {
    const auto* from = static_cast<const uint4*>(copies.at[n].from);
    auto* to = static_cast<uint4*>(copies.at[n].to);
    const int64_t vectors = copies.at[n].bytes / sizeof(uint4);
    for (int64_t first = blockIdx.x * kLinkThreads + threadIdx.x; first < vectors;
         first += kInFlight * kStride) {
      uint4 values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kStride < vectors) values[i] = from[first + i * kStride];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kStride < vectors) to[first + i * kStride] = values[i];
      }
    }
  }
  if (threadIdx.x == 0) {
    while (nanoseconds() - start < duration) {
    }
  }
  __syncthreads();
}

__device__ uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

__global__ void generate_kernel(Region region, uint32_t series) {
  const int64_t width = region.heads * region.dim;
  const int64_t token = blockIdx.x;
  for (int64_t column = threadIdx.x; column < width; column += blockDim.x) {
    const uint64_t bits = mix(mix((region.first_position + token) << 8 | series) +
                              region.first_head * region.dim + column);
    const float radius = sqrtf(-2 * __logf(((bits >> 40) + 1) * 0x1p-24F));
    static_cast<__nv_bfloat16*>(region.data)[token * region.token_stride + column] =
        radius * cospif((bits & 0xffffff) * 0x1p-23F);
  }
}

}  // namespace

cudaError_t occupy_link(const Copies& copies, double seconds, cudaStream_t stream) {
  cudaFuncSetAttribute(link_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kLinkSharedBytes);
  // On Hopper NCCL's blocks come in clusters of four, which need neighbouring multiprocessors.
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension,
                              .val = {.clusterDim = {4, 1, 1}}};
  int device = 0;
  int has_clusters = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&has_clusters, cudaDevAttrClusterLaunch, device);
  const cudaLaunchConfig_t config{kTransferBlocks, kLinkThreads, kLinkSharedBytes,
                                  stream,          &cluster,     has_clusters != 0};
  return cudaLaunchKernelEx(&config, link_kernel, copies, static_cast<uint64_t>(seconds * 1e9));
}

cudaError_t generate(const Region& region, uint32_t series, cudaStream_t stream) {
  if (region.tokens > 0) generate_kernel<<<region.tokens, 128, 0, stream>>>(region, series);
  return cudaGetLastError();
}

}  // namespace seqweave::simulated
