// Launches the kernels of token_kernels.h on tensors.
#include <c10/cuda/CUDAStream.h>

#include <algorithm>

#include "launcher/model/token_kernels.h"
#include "launcher/model/token_ops.h"
#include "support/check.h"
#include "support/differentiable.h"

namespace seqweave::launcher {
namespace {

namespace kernels = token_kernels;

/// As the kernels need it. An undefined tensor stays so.
at::Tensor dense(const at::Tensor& tensor) {
  if (!tensor.defined() ||
      (tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0)) {
    return tensor;
  }
  return tensor.clone(at::MemoryFormat::Contiguous);
}

at::Tensor room_like(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.new_empty(tensor.sizes(), type);
}

template <class Element = void>
Element* data(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<Element*>(tensor.data_ptr()) : nullptr;
}

template <class Arguments>
void run(cudaError_t (*kernel)(const Arguments&, kernels::Launch), at::ScalarType type,
         const Arguments& arguments) {
  const cudaError_t status = kernel(
      arguments, {.is_float16 = type == at::kHalf, .stream = c10::cuda::getCurrentCUDAStream()});
  require(status == cudaSuccess, "a kernel of the decoder did not start: {}",
          cudaGetErrorString(status));
}

/// `saved` are the sum, the gain and the inverse RMS. Returns the gradients of stream and gain, and
/// with `grad_sum` that of the branch.
Tensors norm_backward(const at::Tensor& grad_output, const at::Tensor& grad_sum,
                      const Tensors& saved) {
  constexpr int64_t kMostParts = 1024;  // About as many blocks as run at once.
  const at::Tensor& gain = saved[1];
  const int64_t parts = std::min(saved[2].numel(), kMostParts);
  const at::Tensor grad_input = room_like(grad_output, at::kFloat);
  const at::Tensor grad_branch =
      grad_sum.defined() ? room_like(grad_output, grad_output.scalar_type()) : at::Tensor();
  const at::Tensor gain_terms = gain.new_empty({parts, gain.size(0)});
  run(kernels::differentiate, grad_output.scalar_type(),
      {.sum = data<float>(saved[0]),
       .gain = data<float>(gain),
       .inverse_rms = data<float>(saved[2]),
       .grad_output = data(grad_output),
       .grad_sum = data<float>(grad_sum),
       .grad_input = data<float>(grad_input),
       .grad_branch = data(grad_branch),
       .gain_terms = data<float>(gain_terms),
       .rows = saved[2].numel(),
       .width = static_cast<int>(gain.size(0)),
       .parts = static_cast<int>(parts)});
  Tensors grads{grad_input, gain_terms.sum(0)};
  if (grad_branch.defined()) grads.push_back(grad_branch);
  return grads;
}

class FusedTokenOps final : public TokenOps {
 public:
  using TokenOps::TokenOps;

  [[nodiscard]] Normalised normalise(const at::Tensor& stream, const at::Tensor& branch,
                                     const at::Tensor& gain) const override {
    const int64_t width = gain.size(0);
    if (width % kernels::kVector != 0 || width > kernels::kMaxNormWidth) {
      return TokenOps::normalise(stream, branch, gain);
    }
    const bool adds = branch.defined();
    const auto forward = [&] {
      const at::Tensor input = dense(stream);
      const at::Tensor term = dense(branch);
      const at::Tensor sum = adds ? room_like(input, at::kFloat) : input;
      const Tensors saved{sum, dense(gain), input.new_empty({input.numel() / width})};
      const at::Tensor output = room_like(input, type);
      run(kernels::normalise, type,
          {.input = data<float>(input),
           .branch = data(term),
           .gain = data<float>(saved[1]),
           .sum = data<float>(sum),
           .output = data(output),
           .inverse_rms = data<float>(saved[2]),
           .epsilon = static_cast<float>(epsilon),
           .rows = saved[2].numel(),
           .width = static_cast<int>(width)});
      return Recorded{.outputs = adds ? Tensors{output, sum} : Tensors{output}, .saved = saved};
    };
    const Tensors results = differentiable(
        adds ? Tensors{stream, gain, branch} : Tensors{stream, gain}, forward,
        [adds](const Tensors& grads, const Tensors& saved) {
          return norm_backward(dense(grads[0]), adds ? dense(grads[1]) : at::Tensor(), saved);
        });
    return {.sum = adds ? results[1] : stream, .output = results[0]};
  }

  [[nodiscard]] at::Tensor rotate(const at::Tensor& heads, const at::Tensor& cos,
                                  const at::Tensor& sin) const override {
    if (cos.size(1) % kernels::kVector != 0) return TokenOps::rotate(heads, cos, sin);
    const auto turning = [cos = dense(cos), sin = dense(sin)](float direction) {
      return [cos, sin, direction](const at::Tensor& given) {
        const at::Tensor input = dense(given);
        at::Tensor output = room_like(input, input.scalar_type());
        run(kernels::rotate, input.scalar_type(),
            {.input = data(input),
             .output = data(output),
             .cos = data<float>(cos),
             .sin = data<float>(sin),
             .direction = direction,
             .batch = input.size(0),
             .tokens = input.size(1),
             .heads = input.size(2),
             .pairs = cos.size(1)});
        return output;
      };
    };
    return differentiable(heads, turning(1), turning(-1));
  }

  [[nodiscard]] at::Tensor gated(const at::Tensor& gate, const at::Tensor& up) const override {
    if (gate.numel() % kernels::kVector != 0) return TokenOps::gated(gate, up);
    const auto gating = [type = type](const at::Tensor& grad, const Tensors& factors) {
      Tensors results{room_like(factors[0], type)};
      if (grad.defined()) results.push_back(room_like(factors[1], type));
      run(kernels::gate, type,
          {.gate = data(factors[0]),
           .up = data(factors[1]),
           .grad = data(grad),
           .output = data(results.front()),
           .grad_up = data(results.back()),
           .size = factors[0].numel()});
      return results;
    };
    const auto forward = [&] {
      const Tensors factors{dense(gate), dense(up)};
      return Recorded{.outputs = gating({}, factors), .saved = factors};
    };
    return differentiable({gate, up}, forward,
                          [gating](const Tensors& grads, const Tensors& saved) {
                            return gating(dense(grads.front()), saved);
                          })
        .front();
  }
};

}  // namespace

std::unique_ptr<const TokenOps> fastest_token_ops(c10::Device device, at::ScalarType type,
                                                  double epsilon) {
  if (device.is_cuda() && c10::elementSize(type) == 2 && kernels::runs_on_current_device()) {
    return std::make_unique<FusedTokenOps>(type, epsilon);
  }
  return std::make_unique<TokenOps>(type, epsilon);
}

}  // namespace seqweave::launcher
