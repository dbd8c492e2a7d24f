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

per_token::Call describe(const AttentionSpec& spec, const KernelCall& call, Kernel kernel) {
  return {.params = call.params(),
          .selection = call.selection(),
          .rows_are_tokens = spec.options.selection.value().sharded,
          .family = kernel == Kernel::kHopper ? per_token::Family::kHopper
                                              : per_token::Family::kPortable};
}

}  // namespace

std::string per_token_refusal(const AttentionSpec& spec, Kernel kernel,
                              bool (*runs_on_current_device)()) {
  static const Features served({"selection", "causal", "scale", "window", "window_sides",
                                "key_mask", "document_ids", "seen_by", "sinks", "softcap",
                                "alibi_slopes", "sample_slopes", "dropout", "deterministic",
                                "unequal_lengths", "value_dim"});
  if (const auto missing = served.first_missing(spec)) {
    return fmt::format("takes no {} with a selection per token", missing->name);
  }
  const int max_head_dim =
      kernel == Kernel::kHopper ? per_token::kHopperHeadDim : per_token::kCommonHeadDim;
  if (std::max(spec.q.width, spec.v.width) > max_head_dim) {
    return fmt::format("takes a selection per token at head dims up to {}", max_head_dim);
  }
  if (spec.heads.count > per_token::kMaxHeads) {
    return fmt::format("takes a selection per token for up to {} heads", per_token::kMaxHeads);
  }
  const Selection& selection = spec.options.selection.value();
  // A block that is longer than the keys selects the same as one of their length.
  const int64_t key_block = std::min(selection.key_block, spec.keys.length);
  const int64_t tiles = selection.indices.size(3) * count_blocks(key_block, per_token::kNarrowTile);
  if (tiles > per_token::kMaxTokenPartials / std::max<int64_t>(spec.k.group_size, 1)) {
    return "takes a selection of fewer keys for each token";
  }
  return own_refusal(spec, max_head_dim, runs_on_current_device);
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
  const kernels::GradientParams grads = call.gradient_params();
  const at::Tensor workspace =
      call.workspace(per_token::backward_workspace_bytes(described, grads));
  check_launch(per_token::backward(described, grads, workspace.data_ptr(), KernelCall::stream()));
  return call.gradients();
}

}  // namespace seqweave::attention
