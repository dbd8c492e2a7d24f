// Steps and merges take turns on a stream. From sm_90 on, each may start while the last is ending.
#pragma once

#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/status.h"

namespace seqweave::kernels::per_token {

/// Until the launch before this one has ended.
__device__ __forceinline__ void await_last_launch() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

/// A launch that starts early does so once all blocks of the one before it have called this.
__device__ __forceinline__ void admit_next_launch() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <class... Arguments>
cudaError_t launch_in_turn(void (*kernel)(Arguments...), Grid grid, bool starts_early,
                           cudaStream_t stream, const Arguments&... arguments) {
  SEQWEAVE_TRY(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = stream,
                                  .attrs = &early,
                                  .numAttrs = starts_early ? 1U : 0U};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace seqweave::kernels::per_token
