// TopK's choice in steps between which ranks can add up their shares. Where no GPU kernel serves a
// step, ATen operations do it.
//
// Sums and scores are float64, and a score is rounded to float32 before it is compared. So how the
// work is divided, which moves only the last bits, does not move the choice.
#pragma once

#include <vector>

#include "attention/spec/spec.h"

namespace seqweave::attention {

/// Float64 [batch, blocks of the whole sequence, heads, dim]: for the blocks of the spec's `top_k`,
/// the sums over the tokens that q or k holds. Padded keys are left out.
at::Tensor block_sums(const AttentionSpec& spec, Side side, const at::Tensor& tensor);

/// Int32 [batch, heads, rows, k], or fewer than k if there are no more blocks. `queries` are tokens
/// or blocks' sums, and `rows` say which of the whole sequence's. `key_sums` are over all keys.
at::Tensor best_blocks(const AttentionSpec& spec, const at::Tensor& queries,
                       const std::vector<TokenRun>& rows, const at::Tensor& key_sums);

/// The selection that has these blocks for the spec's heads. By token it is sharded, and by block
/// they must cover the whole sequence.
Selection selection_of(const AttentionSpec& spec, const at::Tensor& blocks);

/// All of that, for tensors that hold all keys.
Selection choose_blocks(const AttentionSpec& spec, const at::Tensor& q, const at::Tensor& k);

}  // namespace seqweave::attention
