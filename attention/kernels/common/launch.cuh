// From run-time parameters to a compiled kernel.
#pragma once

#include <climits>
#include <utility>

#include "attention/kernels/common/fragment.cuh"

namespace seqweave::kernels {

/// Returns `launch(Element{})` for the type of `params`.
template <class Launch>
cudaError_t with_element(const AttentionParams& params, Launch launch) {
  return params.dtype == DataType::kFloat16 ? launch(__half{}) : launch(__nv_bfloat16{});
}

/// Returns `launch(std::bool_constant<flag>{})`.
template <class Launch>
cudaError_t with_constant(bool flag, Launch launch) {
  return flag ? launch(std::true_type{}) : launch(std::false_type{});
}

template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int column_parts = 1;
};

template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), Grid grid, cudaStream_t stream,
                   const Arguments&... arguments) {
  if (grid.blocks == 0) return cudaSuccess;
  if (grid.blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes);
  if (status != cudaSuccess) return status;
  kernel<<<dim3(grid.blocks, grid.column_parts), grid.threads, grid.shared_bytes, stream>>>(
      arguments...);
  return cudaGetLastError();
}

/// Whether this build holds code for `kernel` that the current device can run.
template <class Kernel>
bool is_loadable(Kernel kernel) {
  // Every call asks, and the driver is slow to answer. Each thread must ask once, because that
  // also gives it the context in which tensor maps are made.
  thread_local std::pair<Kernel, int> last_loaded{};
  int device = 0;
  cudaFuncAttributes attributes;
  if (cudaGetDevice(&device) == cudaSuccess &&
      (last_loaded == std::pair(kernel, device) ||
       cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess)) {
    last_loaded = {kernel, device};
    return true;
  }
  cudaGetLastError();  // Otherwise the caller's next launch would report it.
  return false;
}

}  // namespace seqweave::kernels
