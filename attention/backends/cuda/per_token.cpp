// Launches the kernels of kernels/per_token on tensors.
#include "attention/backends/cuda/per_token.h"

#include <algorithm>

#include "attention/backends/cuda/kernel_call.h"
#include "attention/kernels/per_token/per_token.h"
#include "attention/spec/options.h"
#include "attention/spec/selection.h"
#include "support/check.h"

namespace seqweave::attention {
namespace {

namespace per_token = kernels::per_token;

/// A block that is longer than the keys selects the same as one of their length.
int64_t key_block(const AttentionSpec& spec) {
  return std::min(spec.options.selection.value().key_block, std::max<int64_t>(spec.keys.length, 1));
}

per_token::Call describe(const AttentionSpec& spec, const KernelCall& call, Kernel kernel) {
  const Selection& selection = spec.options.selection.value();
  const at::Tensor& indices = selection.indices;
  const int64_t heads = indices.size(1);
  const bool has_all_heads = heads == (selection.sharded ? spec.heads.count : spec.num_heads);
  return {.params = call.params(),
          .indices = {.data = indices.select(1, selection_head(spec, 0)).const_data_ptr(),
                      .is_int64 = indices.scalar_type() == at::kLong,
                      .by_query_head = heads > 1 && has_all_heads,
                      .by_position = !selection.sharded,
                      .count = static_cast<int>(indices.size(3)),
                      .key_block = static_cast<int>(key_block(spec)),
                      .sample_stride = indices.stride(0),
                      .head_stride = heads > 1 ? indices.stride(1) : 0,
                      .row_stride = indices.stride(2),
                      .column_stride = indices.stride(3)},
          .family = kernel == Kernel::kHopper ? per_token::Family::kHopper
                                              : per_token::Family::kPortable};
}

}  // namespace

std::string per_token_refusal(const AttentionSpec& spec, bool (*runs_on_current_device)()) {
  static const Features served({"selection", "causal", "scale", "window", "window_sides",
                                "key_mask", "document_ids", "sinks", "deterministic",
                                "unequal_lengths", "value_dim", "seen_by"});
  if (const auto missing = served.first_missing(spec)) {
    return fmt::format("takes no {} with a selection per token", missing->name);
  }
  if (std::max(spec.q.width, spec.v.width) > per_token::kMaxHeadDim) {
    return fmt::format("takes a selection per token at head dims up to {}", per_token::kMaxHeadDim);
  }
  if (spec.heads.count > per_token::kMaxHeads) {
    return fmt::format("takes a selection per token for up to {} heads", per_token::kMaxHeads);
  }
  const int64_t tiles = spec.options.selection.value().indices.size(3) *
                        count_blocks(key_block(spec), per_token::kNarrowTile);
  if (tiles > per_token::kMaxTokenPartials / std::max<int64_t>(spec.k.group_size, 1)) {
    return "takes a selection of fewer keys for each token";
  }
  return own_refusal(spec, per_token::kMaxHeadDim, runs_on_current_device);
}

ForwardResult per_token_forward(const Problem& problem, Kernel kernel) {
  const KernelCall call(problem, problem.k, problem.v);
  const per_token::Call described = describe(problem.spec, call, kernel);
  const at::Tensor workspace = call.workspace(per_token::forward_workspace_bytes(described));
  check_launch(per_token::forward(described, workspace.data_ptr(), KernelCall::stream()));
  return call.result();
}

Gradients per_token_backward(const Problem& problem, const BackwardInputs& inputs, Kernel kernel) {
  const KernelCall call(problem, problem.k, problem.v, inputs);
  const per_token::Call described = describe(problem.spec, call, kernel);
  const at::Tensor workspace = call.workspace(per_token::backward_workspace_bytes(described));
  check_launch(per_token::backward(described, call.gradient_params(), workspace.data_ptr(),
                                   KernelCall::stream()));
  return call.gradients();
}

}  // namespace seqweave::attention
