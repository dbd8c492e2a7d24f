// The device side of the simulated link. It knows nothing of torch.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace seqweave::simulated {

struct Copy {
  void* to;
  const void* from;
  int64_t bytes;  ///< A multiple of 16, like the addresses.
};

struct Copies {
  static constexpr int kMost = 64;
  Copy at[kMost];
  int count;
};

/// Makes the copies on as many multiprocessors as NCCL may take, and holds those until the time is
/// up.
cudaError_t occupy_link(const Copies& copies, double seconds, cudaStream_t stream);

/// Some heads of some consecutive tokens of a bfloat16 tensor with one sample.
struct Region {
  void* data;
  int64_t token_stride;  ///< In elements.
  int64_t first_position, tokens, first_head, heads, dim;
};

/// Normal values that depend only on `series`, position, head and column.
cudaError_t generate(const Region& region, uint32_t series, cudaStream_t stream);

}  // namespace seqweave::simulated
