// What backends and the layer derive from a spec.
#pragma once

#include <array>
#include <cstdint>

#include "attention/layout/tile_plan.h"
#include "attention/spec/spec.h"

namespace seqweave::attention {

/// How many tokens the tensors of a side hold.
int64_t held_tokens(const Extent& extent);

inline bool holds_whole_sequences(const AttentionSpec& spec) {
  return held_tokens(spec.queries) == spec.queries.length &&
         held_tokens(spec.keys) == spec.keys.length;
}

/// Of an operand's tensor, and of the log-sum-exp.
std::array<int64_t, 4> sizes_of(const AttentionSpec& spec, const Operand& operand);
std::array<int64_t, 3> lse_sizes(const AttentionSpec& spec);

/// An uninitialised tensor for `ForwardResult::lse`.
at::Tensor empty_lse(const AttentionSpec& spec);

/// What causal masks, windows and ALiBi add to a query's position, so that both sides end together.
inline int64_t query_offset(const AttentionSpec& spec) {
  return spec.keys.length - spec.queries.length;
}

/// The offset is folded in: it pairs the positions of `spec.queries` and `spec.keys` as they are.
kernels::Band band_of(const AttentionSpec& spec);
kernels::Heads heads_of(const AttentionSpec& spec);
kernels::Tokens tokens_of(const Extent& extent);
layout::PlanRequest plan_request(const AttentionSpec& spec, Side side, layout::ItemShape shape);

/// This call's part of a [heads] or [batch, heads] array over the model's heads. It is contiguous,
/// and in float32 or wider.
at::Tensor of_own_heads(const AttentionSpec& spec, const at::Tensor& array);

/// [batch, heads, queries] in float32 or wider: what softmax's backward takes from the gradient of
/// each of a query's weights.
at::Tensor softmax_offsets(const BackwardInputs& inputs);

/// The gradient of `sinks`, from each query's share of it: [batch, heads, queries].
at::Tensor sinks_gradient(const AttentionSpec& spec, const at::Tensor& shares);

/// k or v with zeros for padded keys, whose contents must not matter even if they are NaN.
at::Tensor without_padding(const AttentionSpec& spec, const at::Tensor& kv);

/// Int64 [batch, sequence length] that rises by one with each new document.
at::Tensor document_numbers(const at::Tensor& document_ids);

/// Int32 [batch, sequence length, 2]: where each token's document begins and ends.
at::Tensor document_bounds(const at::Tensor& document_ids);

inline bool is_ring_step(const StepContext& context) {
  return context.result_sums.out.defined() || context.gradient_sums.q.defined();
}

}  // namespace seqweave::attention
