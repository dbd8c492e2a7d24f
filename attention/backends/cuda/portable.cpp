// Launches the kernels of kernels/sm80 on tensors.
#include "attention/kernels/sm80/portable.h"

#include "attention/backends/cuda/fused.h"
#include "attention/backends/cuda/kernel_call.h"
#include "attention/backends/cuda/per_token.h"

namespace seqweave::attention {
namespace {

namespace sm80 = kernels::sm80;
using kernels::Pass;

std::shared_ptr<const DevicePlan> plan(const KernelCall& call, Pass pass) {
  return call.plan(pass, {.owned_slots = sm80::owned_slots(pass, call.params())});
}

void run_forward(const KernelCall& call, const kernels::AttentionParams& params) {
  check_launch(sm80::forward(params, plan(call, Pass::kForward)->view, KernelCall::stream()));
}

class PortableBackend final : public GpuBackend {
 public:
  PortableBackend() : GpuBackend(Kernel::kPortable) {}

  [[nodiscard]] std::string refusal(const AttentionSpec& spec) const override {
    if (selects_per_token(spec)) {
      return per_token_refusal(spec, Kernel::kPortable, sm80::runs_on_current_device);
    }
    return own_refusal(spec, sm80::kMaxHeadDim, sm80::runs_on_current_device);
  }

  [[nodiscard]] ForwardResult forward(const Problem& problem) const override {
    if (selects_per_token(problem.spec)) return per_token_forward(problem, Kernel::kPortable);
    const KernelCall call(problem, problem.k, problem.v);
    run_forward(call, call.params());
    return call.result();
  }

  [[nodiscard]] Gradients backward(const Problem& problem,
                                   const BackwardInputs& inputs) const override {
    if (selects_per_token(problem.spec))
      return per_token_backward(problem, inputs, Kernel::kPortable);
    KernelCall call(problem, problem.k, problem.v, inputs);
    call.shift_huge_rows([&](const auto& params) { run_forward(call, params); });
    const at::Tensor workspace =
        call.workspace(inputs.forward.lse.numel() * sizeof(kernels::RowStatistics));
    auto* statistics = static_cast<kernels::RowStatistics*>(workspace.data_ptr());
    const kernels::GradientParams grads = call.gradient_params();
    cudaStream_t stream = KernelCall::stream();
    check_launch(sm80::row_statistics(call.params(), grads, statistics, stream));
    check_launch(sm80::query_gradient(call.params(), grads, statistics,
                                      plan(call, Pass::kQueryGradient)->view, stream));
    check_launch(sm80::key_value_gradient(call.params(), grads, statistics,
                                          plan(call, Pass::kKeyValueGradient)->view, stream));
    return call.gradients();
  }
};

}  // namespace

std::shared_ptr<const Backend> portable_backend() {
  return std::make_shared<PortableBackend>();
}

}  // namespace seqweave::attention
