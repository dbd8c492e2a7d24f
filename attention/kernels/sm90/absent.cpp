// Stands in for the Hopper kernels in a build for other GPUs. The names are qualified, so that
// a changed declaration fails to compile here, and not only to link in such a build.
#include "attention/kernels/per_token/chunk.h"
#include "attention/kernels/sm90/eight_bit.h"
#include "attention/kernels/sm90/hopper.h"

namespace seqweave::kernels {

bool sm90::runs_on_current_device() {
  return false;
}

size_t sm90::forward_workspace_bytes(const AttentionParams& /*params*/, const PlanView& /*plan*/) {
  return 0;
}

size_t sm90::backward_workspace_bytes(const AttentionParams& /*params*/,
                                      const BackwardPlans& /*plans*/) {
  return 0;
}

cudaError_t sm90::forward(const AttentionParams& /*params*/, const PlanView& /*plan*/,
                          void* /*workspace*/, const Streams& /*streams*/) {
  return cudaErrorNoKernelImageForDevice;
}

cudaError_t sm90::backward(const AttentionParams& /*params*/, const GradientParams& /*grads*/,
                           const BackwardPlans& /*plans*/, void* /*workspace*/,
                           const Streams& /*streams*/) {
  return cudaErrorNoKernelImageForDevice;
}

size_t sm90::eight_bit_workspace_bytes(const AttentionParams& /*params*/,
                                       const PlanView& /*plan*/) {
  return 0;
}

cudaError_t sm90::eight_bit_forward(const AttentionParams& /*params*/, const PlanView& /*plan*/,
                                    void* /*workspace*/, const Streams& /*streams*/) {
  return cudaErrorNoKernelImageForDevice;
}

cudaError_t per_token::hopper_steps(const AttentionParams& /*params*/, const Chunk& /*chunk*/,
                                    const Backward* /*backward*/, bool /*starts_early*/,
                                    cudaStream_t /*stream*/) {
  return cudaErrorNoKernelImageForDevice;
}

}  // namespace seqweave::kernels
