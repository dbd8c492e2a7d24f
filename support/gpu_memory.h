#pragma once

#include <ATen/core/Tensor.h>

namespace seqweave {

/// A tensor that Python stands in for, as under torch.compile, has no memory to read.
inline bool is_in_gpu_memory(const at::Tensor& tensor) {
  return tensor.is_cuda() && tensor.has_storage() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

}  // namespace seqweave
