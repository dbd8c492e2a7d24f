#include "attention/spec/derived.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>

#include <vector>

#include "attention/spec/option_table.h"
#include "support/tensors.h"

namespace seqweave::attention {

int64_t held_tokens(const Extent& extent) {
  int64_t count = 0;
  for (const TokenRun& run : extent.positions) count += run.length;
  return count;
}

std::array<int64_t, 4> sizes_of(const AttentionSpec& spec, const Operand& operand) {
  return {spec.batch, held_tokens(spec.tokens(operand.side)), operand.heads_for(spec.heads).count,
          operand.width};
}

std::array<int64_t, 3> lse_sizes(const AttentionSpec& spec) {
  return {spec.batch, spec.heads.count, held_tokens(spec.queries)};
}

at::Tensor empty_lse(const AttentionSpec& spec) {
  return at::empty(lse_sizes(spec), at::device(spec.device).dtype(sum_type(spec.q.type)));
}

kernels::Band band_of(const AttentionSpec& spec) {
  return kernels::Band::of(spec.options.causal.value(), sides_of_window(spec.options),
                           query_offset(spec));
}

kernels::Heads heads_of(const AttentionSpec& spec) {
  return {.count = static_cast<int>(spec.heads.count),
          .first = static_cast<int>(spec.heads.first),
          .group_size = static_cast<int>(spec.k.group_size)};
}

kernels::Tokens tokens_of(const Extent& extent) {
  kernels::Tokens tokens{};
  for (const TokenRun& run : extent.positions) {
    tokens.append({static_cast<int>(run.first), static_cast<int>(run.first + run.length)});
  }
  return tokens;
}

layout::PlanRequest plan_request(const AttentionSpec& spec, Side side, layout::ItemShape shape) {
  return {.side = side,
          .shape = shape,
          .heads = heads_of(spec),
          .queries = tokens_of(spec.queries),
          .keys = tokens_of(spec.keys),
          .band = band_of(spec)};
}

at::Tensor of_own_heads(const AttentionSpec& spec, const at::Tensor& array) {
  return array.narrow(-1, spec.heads.first, spec.heads.count)
      .to(sum_type(spec.q.type))
      .contiguous();
}

at::Tensor softmax_offsets(const BackwardInputs& inputs) {
  const at::Tensor dots = widened(inputs.forward.out).mul(inputs.grad_out).sum(-1).transpose(1, 2);
  return inputs.grad_lse.defined() ? dots.sub(inputs.grad_lse) : dots;
}

at::Tensor sinks_gradient(const AttentionSpec& spec, const at::Tensor& shares) {
  at::Tensor gradient = spec.options.sinks.new_zeros(spec.options.sinks.sizes());
  gradient.narrow(0, spec.heads.first, spec.heads.count).copy_(shares.sum(at::IntArrayRef{0, 2}));
  return gradient;
}

at::Tensor without_padding(const AttentionSpec& spec, const at::Tensor& kv) {
  const at::Tensor& key_mask = spec.options.key_mask;
  if (!key_mask.defined() || kv.numel() == 0) return kv;
  std::vector<at::Tensor> real;
  real.reserve(spec.keys.positions.size());
  for (const TokenRun& run : spec.keys.positions) {
    real.push_back(key_mask.narrow(1, run.first, run.length));
  }
  return kv.masked_fill(at::cat(real, 1).logical_not().unsqueeze(2).unsqueeze(3), 0);
}

at::Tensor document_numbers(const at::Tensor& document_ids) {
  return document_ids.ne(document_ids.roll(1, 1)).cumsum(1);
}

at::Tensor document_bounds(const at::Tensor& document_ids) {
  const at::Tensor numbers = document_numbers(document_ids).contiguous();
  const auto bound = [&](bool end) {
    return at::searchsorted(numbers, numbers, /*out_int32=*/true, /*right=*/end);
  };
  return at::stack({bound(false), bound(true)}, 2);
}

}  // namespace seqweave::attention
