// Stands in for fused_logits.cpp in a build without CUDA.
#include "src/training/fused_logits.h"

namespace seqweave::detail {

std::optional<at::Tensor> consume_logits_on_gpu(const at::Tensor& /*logits*/,
                                                const at::Tensor& /*labels*/,
                                                std::optional<double> /*softcap*/,
                                                const at::Tensor& /*scale*/) {
  return std::nullopt;
}

}  // namespace seqweave::detail
