// The cross-entropy of 16-bit logits, with its gradient in their place.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace seqweave::detail::logits_kernel {

constexpr int kVector = 8;

struct Arguments {
  void* logits;  ///< [rows, vocabulary], contiguous and aligned to 16 bytes.
  bool is_float16;
  int64_t rows;
  int vocabulary;         ///< A multiple of `kVector`.
  const int64_t* labels;  ///< Negative for a row that is ignored.
  const float* picked;    ///< The logit of each row's label.
  float softcap;          ///< 0 for none.
  const float* scale;     ///< Of the gradient. If it is null, the logits stay.
  float* losses;          ///< [rows]
};

bool runs_on_current_device();

/// Enqueues the kernel, and returns the status of the launch.
cudaError_t run(const Arguments& arguments, cudaStream_t stream);

}  // namespace seqweave::detail::logits_kernel
