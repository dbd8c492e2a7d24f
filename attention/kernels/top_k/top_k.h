// TopK's sums and its choice, for sm_80 and later. Both give the results of float64, as the plain
// path does, so they choose the same blocks.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "attention/kernels/params.h"

namespace seqweave::kernels::top_k {

enum class NumberType { kBfloat16, kFloat16, kFloat32, kFloat64 };

/// A [batch, rows, heads, dim] tensor whose rows are one run of the whole sequence's.
struct Rows {
  const void* data;
  NumberType type;
  int64_t strides[4];
  int batch;
  Interval run;
  int heads;
  int dim;
};

struct SumParams {
  Rows tokens;
  int block;
  int sequence_length;
  const bool* key_mask;  ///< As in `Mask`.
  double* sums;          ///< [batch, blocks of the whole sequence, heads, dim]. They are added to.
};

struct ChoiceParams {
  Rows queries;            ///< Tokens, or the sums of their blocks.
  const double* key_sums;  ///< [batch, key blocks, KV heads, dim]
  Heads heads;
  Mask mask;  ///< Only its band, its documents and the sequence's length are read.
  /// [batch, keys + 1]: how many real keys come before each. Null if there is no padding.
  const int* real_before;
  int query_length;
  int query_block;
  int key_block;
  int k;
  int* chosen;  ///< [batch, heads, rows, k], in rising order, with -1 for no block.
  int64_t chosen_head_stride;
};

/// The largest k on the current device; 0 if this build has no code for it.
int most_blocks();

/// The workspace need not be initialised, and must be aligned to 16 bytes.
size_t workspace_bytes(const ChoiceParams& params);

// Each enqueues its kernels and returns the status of the launches.
cudaError_t add_block_sums(const SumParams& params, cudaStream_t stream);
cudaError_t choose(const ChoiceParams& params, void* workspace, cudaStream_t stream);

}  // namespace seqweave::kernels::top_k
