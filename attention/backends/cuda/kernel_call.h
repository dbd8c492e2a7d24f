// From tensors to the parameters of our kernels.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <string>

#include "attention/backends/cuda/device_plan.h"
#include "attention/kernels/params.h"

namespace seqweave::attention {

/// The shapes that neither of our kernel families takes, or that this one has no code for the GPU.
std::string own_refusal(const AttentionSpec& spec, int max_head_dim,
                        bool (*runs_on_current_device)());

void check_launch(cudaError_t status);

/// Holds the tensors that its parameters point into, and makes their device the current one.
class KernelCall {
 public:
  /// For forward. `k` and `v` stand in for the problem's.
  KernelCall(const Problem& problem, const at::Tensor& k, const at::Tensor& v);
  /// For backward.
  KernelCall(const Problem& problem, const at::Tensor& k, const at::Tensor& v,
             const BackwardInputs& inputs);

  [[nodiscard]] const kernels::AttentionParams& params() const { return params_; }
  /// Without indices unless the problem has a selection.
  [[nodiscard]] const kernels::BlockSelection& selection() const { return selection_; }
  [[nodiscard]] kernels::GradientParams gradient_params() const;
  [[nodiscard]] std::shared_ptr<const DevicePlan> plan(kernels::Pass pass,
                                                       layout::ItemShape shape) const;
  [[nodiscard]] at::Tensor workspace(size_t bytes) const;
  [[nodiscard]] static cudaStream_t stream();

  /// For backward, before its kernels: sets the `row_shifts`, for which it may call `forward`.
  void shift_huge_rows(const std::function<void(const kernels::AttentionParams&)>& forward);

  [[nodiscard]] ForwardResult result() const;
  [[nodiscard]] Gradients gradients() const;

 private:
  KernelCall(const Problem& problem, const at::Tensor& k, const at::Tensor& v,
             const ForwardResult* given);
  void describe_mask(kernels::Mask& mask);
  void describe_scores();

  const Problem& problem_;
  c10::cuda::CUDAGuard device_;
  at::Tensor q_, k_, v_, documents_, key_mask_, alibi_slopes_, sinks_, grad_out_, sink_shares_;
  at::Tensor bias_, row_shifts_, has_row_shifts_, grad_lse_, spans_;
  ForwardResult result_;
  Gradients grads_;
  kernels::AttentionParams params_{};
  kernels::BlockSelection selection_{};
};

}  // namespace seqweave::attention
