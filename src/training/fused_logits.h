#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace seqweave::detail {

/// Returns the summed loss of [rows, vocabulary] logits, from one GPU kernel. Given `scale`, it
/// overwrites them with their gradient times that. Where the kernel does not serve, it does
/// nothing.
std::optional<at::Tensor> consume_logits_on_gpu(const at::Tensor& logits, const at::Tensor& labels,
                                                std::optional<double> softcap,
                                                const at::Tensor& scale);

}  // namespace seqweave::detail
