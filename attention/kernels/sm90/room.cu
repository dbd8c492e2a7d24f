#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/sm90/room.h"

namespace seqweave::kernels::sm90 {
namespace {

/// A transfer and the attention beside it become ready at the same moment. NCCL's blocks come in
/// clusters, each within one GPC, and may find no such place once the attention's are spread out.
__global__ void head_start_kernel() {
  __nanosleep(3000);
}

}  // namespace

cudaError_t make_room(const Streams& streams) {
  const cudaError_t status = wait_for_stream(streams.late, streams.main);
  return status == cudaSuccess ? launch(head_start_kernel, {1, 1}, streams.main) : status;
}

cudaError_t wait_for_stream(cudaStream_t waiting, cudaStream_t other) {
  cudaEvent_t event;
  cudaError_t result = cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  if (result != cudaSuccess) return result;
  result = cudaEventRecord(event, other);
  if (result == cudaSuccess) result = cudaStreamWaitEvent(waiting, event);
  cudaEventDestroy(event);
  return result;
}

}  // namespace seqweave::kernels::sm90
