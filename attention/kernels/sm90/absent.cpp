// Stands in for the Hopper kernels in a build for other GPUs.
#include "attention/kernels/per_token/chunk.h"
#include "attention/kernels/sm90/eight_bit.h"
#include "attention/kernels/sm90/hopper.h"

namespace seqweave::kernels::sm90 {

bool runs_on_current_device() {
  return false;
}

size_t forward_workspace_bytes(const AttentionParams& /*params*/, const PlanView& /*plan*/) {
  return 0;
}

size_t backward_workspace_bytes(const AttentionParams& /*params*/, const BackwardPlans& /*plans*/) {
  return 0;
}

cudaError_t forward(const AttentionParams& /*params*/, const PlanView& /*plan*/,
                    void* /*workspace*/, const Streams& /*streams*/) {
  return cudaErrorNoKernelImageForDevice;
}

cudaError_t backward(const AttentionParams& /*params*/, const GradientParams& /*grads*/,
                     const BackwardPlans& /*plans*/, void* /*workspace*/,
                     const Streams& /*streams*/) {
  return cudaErrorNoKernelImageForDevice;
}

size_t eight_bit_workspace_bytes(const AttentionParams& /*params*/, const PlanView& /*plan*/) {
  return 0;
}

cudaError_t eight_bit_forward(const AttentionParams& /*params*/, const PlanView& /*plan*/,
                              void* /*workspace*/, const Streams& /*streams*/) {
  return cudaErrorNoKernelImageForDevice;
}

}  // namespace seqweave::kernels::sm90

namespace seqweave::kernels::per_token {

cudaError_t hopper_steps(const AttentionParams& /*params*/, const Chunk& /*chunk*/,
                         const Backward* /*backward*/, cudaStream_t /*stream*/) {
  return cudaErrorNoKernelImageForDevice;
}

}  // namespace seqweave::kernels::per_token
