// Kernels for what a decoder layer does to each token between its matrix products. Each enqueues
// its work and returns the status of the launch.
//
// Arrays are contiguous and aligned to 16 bytes, and widths are multiples of `kVector`. Those
// without a type are float16 or bfloat16.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace seqweave::launcher::token_kernels {

constexpr int kVector = 8;
/// A norm's backward keeps a float for each column in shared memory.
constexpr int kMaxNormWidth = 11 * 1024;

struct Launch {
  bool is_float16;
  cudaStream_t stream;
};

bool runs_on_current_device();

struct Rotation {
  const void* input;  ///< [batch, tokens, heads, 2, pairs]
  void* output;
  const float* cos;  ///< [tokens, pairs]
  const float* sin;
  float direction;  ///< 1, or -1 to turn back.
  int64_t batch, tokens, heads, pairs;
};

cudaError_t rotate(const Rotation& of, Launch on);

/// silu(gate) * up. With `grad`, `output` gets the gradient of `gate` instead.
struct Gating {
  const void *gate, *up, *grad;
  void *output, *grad_up;
  int64_t size;
};

cudaError_t gate(const Gating& of, Launch on);

struct Norm {
  const float* input;  ///< [rows, width]
  const void* branch;  ///< Unless it is null, it is added first, and `sum` gets the result.
  const float* gain;
  float* sum;
  void* output;
  float* inverse_rms;  ///< [rows]
  float epsilon;
  int64_t rows;
  int width;
};

cudaError_t normalise(const Norm& of, Launch on);

struct NormGradient {
  const float* sum;  ///< What was normalised.
  const float* gain;
  const float* inverse_rms;
  const void* grad_output;
  const float* grad_sum;  ///< This and `grad_branch` are null without a branch.
  float* grad_input;
  void* grad_branch;
  float* gain_terms;  ///< [parts, width]. They add up to the gain's gradient.
  int64_t rows;
  int width;
  int parts;
};

cudaError_t differentiate(const NormGradient& of, Launch on);

}  // namespace seqweave::launcher::token_kernels
