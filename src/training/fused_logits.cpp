#include "src/training/fused_logits.h"

#include <c10/cuda/CUDAGuard.h>

#include "seqweave/sharding.h"
#include "src/training/logits_kernel.h"
#include "support/check.h"
#include "support/gpu_memory.h"

namespace seqweave::detail {

std::optional<at::Tensor> consume_logits_on_gpu(const at::Tensor& logits, const at::Tensor& labels,
                                                std::optional<double> softcap,
                                                const at::Tensor& scale) {
  if (!is_in_gpu_memory(logits) || logits.element_size() != 2 ||
      logits.size(1) % logits_kernel::kVector != 0) {
    return std::nullopt;
  }
  const c10::cuda::CUDAGuard device(logits.device());
  if (!logits_kernel::runs_on_current_device()) return std::nullopt;

  const at::Tensor ids = labels.to(at::kLong).contiguous();
  // It also fails on a label outside the vocabulary.
  const at::Tensor picked =
      logits.gather(1, ids.masked_fill(ids.eq(kIgnoredLabel), 0).unsqueeze(1)).to(at::kFloat);
  const at::Tensor losses = picked.new_empty({logits.size(0)});
  const cudaError_t status =
      logits_kernel::run({.logits = logits.data_ptr(),
                          .is_float16 = logits.scalar_type() == at::kHalf,
                          .rows = logits.size(0),
                          .vocabulary = static_cast<int>(logits.size(1)),
                          .labels = ids.const_data_ptr<int64_t>(),
                          .picked = picked.const_data_ptr<float>(),
                          .softcap = static_cast<float>(softcap.value_or(0)),
                          .scale = scale.defined() ? scale.const_data_ptr<float>() : nullptr,
                          .losses = losses.data_ptr<float>()},
                         c10::cuda::getCurrentCUDAStream());
  require(status == cudaSuccess, "the kernel of the loss did not start: {}",
          cudaGetErrorString(status));
  return losses.sum();
}

}  // namespace seqweave::detail
