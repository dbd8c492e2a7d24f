// Launches the kernels of kernels/sm90 on tensors.
#include "attention/kernels/sm90/hopper.h"

#include <algorithm>
#include <map>

#include "attention/backends/cuda/eight_bit.h"
#include "attention/backends/cuda/fused.h"
#include "attention/backends/cuda/kernel_call.h"
#include "attention/backends/cuda/per_token.h"
#include "attention/kernels/sm90/eight_bit.h"
#include "attention/layout/layout_state.h"
#include "attention/layout/strategy.h"
#include "support/check.h"
#include "support/transfer_blocks.h"

namespace seqweave::attention {
namespace {

namespace sm90 = kernels::sm90;
using kernels::Pass;

layout::HopperStrategy strategy(const Problem& problem, const KernelCall& call) {
  if (call.selection().indices != nullptr) {
    return layout::hopper_strategy(call.params(), call.selection());
  }
  if (!problem.spec.options.layout) return layout::hopper_strategy(call.params(), nullptr);
  const layout::BlockTable table = problem.spec.options.layout->state().table();
  return layout::hopper_strategy(call.params(), &table);
}

std::shared_ptr<const DevicePlan> plan(const KernelCall& call, Pass pass, int owned_slots) {
  return call.plan(pass, {.owned_slots = owned_slots, .may_split = call.params().may_split(pass)});
}

/// The streams for a call on the current device.
sm90::Streams streams(const Problem& problem) {
  if (!problem.context.await_transfer) return {.main = KernelCall::stream()};
  // A MIG slice may have no more multiprocessors than a transfer takes.
  const int half = device_attribute(problem.q.device(), cudaDevAttrMultiProcessorCount) / 2;
  thread_local std::map<c10::DeviceIndex, c10::cuda::CUDAStream> late_streams;
  const c10::DeviceIndex device = problem.q.device().index();
  if (!late_streams.contains(device)) late_streams.emplace(device, c10::cuda::getStreamFromPool());
  const sm90::Streams both{.main = KernelCall::stream(),
                           .late = late_streams.at(device),
                           .late_multiprocessors = std::min(kTransferBlocks, half)};
  const c10::cuda::CUDAStreamGuard late(late_streams.at(device));
  problem.context.await_transfer();
  return both;
}

void run_forward(const Problem& problem, const KernelCall& call,
                 const kernels::AttentionParams& params, const sm90::Streams& on) {
  const auto items = plan(call, Pass::kForward, strategy(problem, call).forward_slots);
  const at::Tensor workspace = call.workspace(sm90::forward_workspace_bytes(params, items->view));
  check_launch(sm90::forward(params, items->view, workspace.data_ptr(), on));
}

ForwardResult forward_in_eight_bits(const Problem& problem) {
  const KernelCall call(problem, problem.k, problem.v);
  const auto items = plan(call, Pass::kForward, strategy(problem, call).forward_slots);
  const at::Tensor workspace =
      call.workspace(sm90::eight_bit_workspace_bytes(call.params(), items->view));
  check_launch(
      sm90::eight_bit_forward(call.params(), items->view, workspace.data_ptr(), streams(problem)));
  return call.result();
}

class HopperBackend final : public GpuBackend {
 public:
  HopperBackend() : GpuBackend(Kernel::kHopper) {}

  [[nodiscard]] std::string refusal(const AttentionSpec& spec) const override {
    if (selects_per_token(spec)) {
      return per_token_refusal(spec, Kernel::kHopper, sm90::runs_on_current_device);
    }
    const AttentionOptions& options = spec.options;
    const kernels::Terms terms =
        kernels::terms_for(options.softcap.has_value() || options.alibi_slopes.defined(),
                           options.bias.defined(), options.dropout.value() > 0);
    if (terms == kernels::Terms::kAll) return "takes no bias with a softcap or alibi_slopes";
    const int max_head_dim = sm90::max_head_dim(terms);
    if (terms != kernels::Terms::kPlain && std::max(spec.q.width, spec.v.width) > max_head_dim) {
      return fmt::format("takes {} at head dims up to {}",
                         options.bias.defined() ? "a bias" : "softcap, alibi_slopes and dropout",
                         max_head_dim);
    }
    return own_refusal(spec, max_head_dim, sm90::runs_on_current_device);
  }

  [[nodiscard]] ForwardResult forward(const Problem& problem) const override {
    if (selects_per_token(problem.spec)) return per_token_forward(problem, Kernel::kHopper);
    if (runs_in_eight_bits(problem.spec)) return forward_in_eight_bits(problem);
    const KernelCall call(problem, without_padding(problem.spec, problem.k),
                          without_padding(problem.spec, problem.v));
    run_forward(problem, call, call.params(), streams(problem));
    return call.result();
  }

  [[nodiscard]] Gradients backward(const Problem& problem,
                                   const BackwardInputs& inputs) const override {
    if (selects_per_token(problem.spec))
      return per_token_backward(problem, inputs, Kernel::kHopper);
    KernelCall call(problem, without_padding(problem.spec, problem.k),
                    without_padding(problem.spec, problem.v), inputs);
    call.shift_huge_rows([&](const auto& params) {
      run_forward(problem, call, params, {.main = KernelCall::stream()});
    });
    const layout::HopperStrategy chosen = strategy(problem, call);
    const auto keys = plan(call, Pass::kKeyValueGradient, chosen.key_slots);
    const auto queries =
        chosen.query_slots > 0 ? plan(call, Pass::kQueryGradient, chosen.query_slots) : nullptr;
    sm90::BackwardPlans plans{.keys = keys->view, .queries = std::nullopt};
    if (queries) plans.queries = queries->view;
    const at::Tensor workspace =
        call.workspace(sm90::backward_workspace_bytes(call.params(), plans));
    check_launch(sm90::backward(call.params(), call.gradient_params(), plans, workspace.data_ptr(),
                                streams(problem)));
    return call.gradients();
  }
};

}  // namespace

std::shared_ptr<const Backend> hopper_backend() {
  return std::make_shared<HopperBackend>();
}

}  // namespace seqweave::attention
