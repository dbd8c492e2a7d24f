// From run-time parameters to a compiled Hopper kernel.
#pragma once

#include <algorithm>

#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/common/schedule.cuh"
#include "attention/kernels/sm90/hopper.h"

#define SEQWEAVE_TRY(call) \
  if (const cudaError_t status = (call); status != cudaSuccess) return status

namespace seqweave::kernels::sm90 {

/// The head dim that a kernel is compiled for; TMA fills the columns past the real one with zeros.
SEQWEAVE_HOST_DEVICE constexpr int padded_head_dim(int head_dim) {
  return head_dim <= 64 ? 64 : 128;
}

/// Returns `launch(Element{}, head dim as a constant)`.
template <class Launch>
cudaError_t with_variant(const AttentionParams& params, Launch launch) {
  return with_element(params, [&](auto element) {
    return padded_head_dim(params.head_dim) == 64
               ? launch(element, std::integral_constant<int, 64>{})
               : launch(element, std::integral_constant<int, 128>{});
  });
}

/// Starts one block per SM. Each takes the item of its own index, then those that `next_item`
/// counts.
template <class Shared, class Arguments>
cudaError_t launch_persistent(void (*kernel)(Arguments), int threads, const Arguments& arguments,
                              cudaStream_t stream) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  if (arguments.schedule.num_items > INT_MAX / 2) return cudaErrorInvalidConfiguration;
  int device = 0;
  int multiprocessors = 0;
  SEQWEAVE_TRY(cudaGetDevice(&device));
  SEQWEAVE_TRY(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  SEQWEAVE_TRY(
      cudaMemsetAsync(arguments.scratch.next_item, 0, arguments.scratch.counter_bytes, stream));
  const int64_t blocks = std::min<int64_t>(multiprocessors, arguments.schedule.num_items);
  return launch(kernel, {blocks, threads, sizeof(Shared)}, stream, arguments);
}

}  // namespace seqweave::kernels::sm90
