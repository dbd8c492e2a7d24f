// Launches the kernels of kernels/sm90 on tensors.
#include "attention/kernels/sm90/hopper.h"

#include "attention/cuda/backends.h"
#include "attention/cuda/kernel_call.h"
#include "support/check.h"

namespace seqweave::attention {
namespace {

namespace sm90 = kernels::sm90;
using kernels::Pass;

std::shared_ptr<const DevicePlan> plan(const KernelCall& call, Pass pass) {
  return call.plan(
      pass, {.owned_slots = sm90::owned_slots(pass, call.params().head_dim), .may_split = true});
}

std::string refusal(const Problem& problem) {
  if (std::string refusal = own_refusal(problem, sm90::runs_on_current_device); !refusal.empty()) {
    return refusal;
  }
  if (problem.q.size(3) > sm90::kMaxHeadDim)
    return fmt::format("takes head dims up to {}", sm90::kMaxHeadDim);
  if (problem.deterministic) return "is not deterministic";
  return problem.dropout > 0 ? "takes no dropout" : "";
}

ForwardResult forward(const Problem& problem) {
  const KernelCall call(problem, problem.without_padding(problem.k),
                        problem.without_padding(problem.v));
  const auto items = plan(call, Pass::kForward);
  const at::Tensor workspace =
      call.workspace(sm90::forward_workspace_bytes(call.params(), items->view));
  check_launch(
      sm90::forward(call.params(), items->view, workspace.data_ptr(), KernelCall::stream()));
  return call.result();
}

Gradients backward(const Problem& problem, const BackwardInputs& inputs) {
  const KernelCall call(problem, problem.without_padding(problem.k),
                        problem.without_padding(problem.v), inputs);
  const auto items = plan(call, Pass::kKeyValueGradient);
  const at::Tensor workspace =
      call.workspace(sm90::backward_workspace_bytes(call.params(), items->view));
  check_launch(sm90::backward(call.params(), call.gradient_params(), items->view,
                              workspace.data_ptr(), KernelCall::stream()));
  return call.gradients();
}

}  // namespace

Backend hopper_backend() {
  return {.kernel = Kernel::kHopper, .refusal = refusal, .forward = forward, .backward = backward};
}

}  // namespace seqweave::attention
