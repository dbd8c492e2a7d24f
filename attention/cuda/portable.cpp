// Launches the kernels of kernels/sm80 on tensors.
#include "attention/kernels/sm80/portable.h"

#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "attention/cuda/backends.h"
#include "attention/cuda/device_plan.h"
#include "attention/kernels/dropout.h"
#include "support/check.h"
#include "support/tensors.h"

namespace seqweave::attention {
namespace {

namespace sm80 = kernels::sm80;
using kernels::Pass;
using kernels::Side;

void check_launch(cudaError_t status) {
  require(status == cudaSuccess, "the portable attention kernel did not start: {}",
          cudaGetErrorString(status));
}

kernels::TensorView view_of(const at::Tensor& heads) {
  return {.data = static_cast<uint16_t*>(heads.data_ptr()),
          .sample_stride = heads.stride(0),
          .head_stride = heads.stride(2),
          .token_stride = static_cast<int>(heads.stride(1))};
}

/// Int32 [batch, sequence length, 2]: where each token's document begins and ends.
at::Tensor document_bounds(const Problem& problem) {
  const at::Tensor numbers = problem.document_numbers().contiguous();
  const auto bound = [&](bool end) {
    return at::searchsorted(numbers, numbers, /*out_int32=*/true, /*right=*/end);
  };
  return at::stack({bound(false), bound(true)}, 2);
}

/// The kernel parameters of a problem, and the tensors that they point into.
class Launch {
 public:
  explicit Launch(const Problem& problem)
      : problem_(problem),
        device_(problem.q.device()),
        q(vectorised(problem.q)),
        k(vectorised(problem.k)),
        v(vectorised(problem.v)) {
    params.dtype =
        q.scalar_type() == at::kHalf ? kernels::DataType::kFloat16 : kernels::DataType::kBfloat16;
    params.batch = static_cast<int>(q.size(0));
    params.head_dim = static_cast<int>(q.size(3));
    params.scale = static_cast<float>(problem.scale);
    params.heads = problem.heads();
    params.q = view_of(q);
    params.k = view_of(k);
    params.v = view_of(v);
    describe_mask(params.mask);
    if (problem.dropout > 0) {
      params.dropout = {.seed = problem.dropout_seed.const_data_ptr<int64_t>(),
                        .threshold = kernels::dropout::threshold(problem.dropout),
                        .keep_scale = static_cast<float>(1 / (1 - problem.dropout)),
                        .first_sample = static_cast<int>(problem.placement.first_sample)};
    }
  }

  void set_result(const ForwardResult& result) {
    params.out = view_of(result.out);
    params.lse = result.lse.data_ptr<float>();
  }

  [[nodiscard]] std::shared_ptr<const DevicePlan> plan(Pass pass) const {
    return device_plan(problem_, kernels::owned_side(pass),
                       sm80::owned_slots(pass, params.head_dim));
  }

  /// Without the columns that `vectorised` added.
  [[nodiscard]] at::Tensor unpadded(const at::Tensor& heads) const {
    const int64_t dim = problem_.q.size(3);
    return heads.size(3) == dim ? heads : heads.narrow(3, 0, dim).contiguous();
  }

 private:
  void describe_mask(kernels::Mask& mask) {
    mask.queries = problem_.tokens(Side::kQueries);
    mask.keys = problem_.tokens(Side::kKeys);
    mask.band = problem_.band();
    mask.sequence_length = static_cast<int>(problem_.placement.sequence_length);
    if (problem_.document_ids.defined()) {
      documents_ = document_bounds(problem_);
      mask.documents = static_cast<const kernels::Interval*>(documents_.const_data_ptr());
    }
    if (problem_.key_mask.defined()) {
      key_mask_ = problem_.key_mask.contiguous();
      mask.key_mask = key_mask_.const_data_ptr<bool>();
    }
  }

  const Problem& problem_;
  c10::cuda::CUDAGuard device_;
  at::Tensor documents_;
  at::Tensor key_mask_;

 public:
  at::Tensor q, k, v;
  kernels::AttentionParams params{};
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
};

std::string refusal(const Problem& problem) {
  if (std::string refusal = fused_refusal(problem); !refusal.empty()) return refusal;
  const at::Tensor& q = problem.q;
  if (q.size(0) * q.size(2) * kernels::kMaxHeadDim >= kernels::kMaxTokenStride) {
    return "takes fewer samples times heads";
  }
  const c10::cuda::CUDAGuard device(q.device());
  if (!sm80::runs_on_current_device()) {
    return "was not compiled for this GPU (see SEQWEAVE_CUDA_ARCHITECTURES)";
  }
  return {};
}

ForwardResult forward(const Problem& problem) {
  Launch launch(problem);
  const at::Tensor& q = launch.q;
  const ForwardResult result{.out = empty_heads_like(q),
                             .lse = q.new_empty({q.size(0), q.size(2), q.size(1)}, at::kFloat)};
  launch.set_result(result);
  check_launch(sm80::forward(launch.params, launch.plan(Pass::kForward)->view, launch.stream));
  return {.out = launch.unpadded(result.out), .lse = result.lse};
}

Gradients backward(const Problem& problem, const BackwardInputs& inputs) {
  Launch launch(problem);
  const ForwardResult result{.out = vectorised(inputs.forward.out),
                             .lse = inputs.forward.lse.contiguous()};
  launch.set_result(result);
  const at::Tensor grad_out = vectorised(inputs.grad_out);
  const at::Tensor statistics = result.lse.new_empty({result.lse.numel(), 2});
  const Gradients grads{.q = empty_heads_like(launch.q),
                        .k = empty_heads_like(launch.k),
                        .v = empty_heads_like(launch.v)};
  const kernels::GradientParams views{
      .grad_out = view_of(grad_out),
      .grad_q = view_of(grads.q),
      .grad_k = view_of(grads.k),
      .grad_v = view_of(grads.v),
      .statistics = static_cast<kernels::RowStatistics*>(statistics.data_ptr())};
  check_launch(sm80::row_statistics(launch.params, views, launch.stream));
  check_launch(sm80::query_gradient(launch.params, views, launch.plan(Pass::kQueryGradient)->view,
                                    launch.stream));
  check_launch(sm80::key_value_gradient(launch.params, views,
                                        launch.plan(Pass::kKeyValueGradient)->view, launch.stream));
  return {
      .q = launch.unpadded(grads.q), .k = launch.unpadded(grads.k), .v = launch.unpadded(grads.v)};
}

}  // namespace

Backend portable_backend() {
  return {
      .kernel = Kernel::kPortable, .refusal = refusal, .forward = forward, .backward = backward};
}

}  // namespace seqweave::attention
