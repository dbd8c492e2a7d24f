// Launches the kernels of kernels/top_k, for the steps of aten/top_k.h. Each function returns
// false, and does nothing, where they do not serve.
#pragma once

#include <vector>

#include "attention/spec/spec.h"

namespace seqweave::attention {

/// `sums` are contiguous.
bool add_block_sums_on_gpu(const AttentionSpec& spec, Side side, const at::Tensor& tensor,
                           const at::Tensor& sums);

/// `best` is contiguous.
bool choose_on_gpu(const AttentionSpec& spec, const at::Tensor& queries,
                   const std::vector<TokenRun>& rows, const at::Tensor& key_sums,
                   const at::Tensor& best);

}  // namespace seqweave::attention
