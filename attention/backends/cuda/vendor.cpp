// cuDNN and FlashAttention, through ATen.
#include <ATen/native/transformers/sdp_utils_cpp.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <tuple>

#include "attention/backends/cuda/fused.h"
#include "attention/spec/derived.h"
#include "attention/spec/option_table.h"
#include "support/check.h"

// Every PyTorch exports these, but 2.6 does not install their header.
namespace sdp {
bool can_use_cudnn_attention(const sdp_params& params, bool debug);
bool can_use_flash_attention(const sdp_params& params, bool debug);
}  // namespace sdp

namespace seqweave::attention {
namespace {

/// Whether an element's offset within one sample may not fit 32 bits, which not every version of
/// these kernels handles.
bool has_wide_offsets(const at::Tensor& heads) {
  const int64_t last = (heads.size(1) - 1) * heads.stride(1) + heads.size(2) * heads.stride(2);
  return last > std::numeric_limits<int32_t>::max();
}

std::string vendor_refusal(const AttentionSpec& spec) {
  constexpr int kMaxHeadDim = 256;
  if (std::string refusal = fused_refusal(spec, kMaxHeadDim); !refusal.empty()) return refusal;
  if (spec.q.width % 8 != 0 || spec.v.width % 8 != 0) {
    return "needs a head dim that is a multiple of 8";
  }
  const int64_t tokens = std::max(held_tokens(spec.queries), held_tokens(spec.keys));
  const int64_t width = std::max(spec.q.width, spec.v.width);
  if (tokens * spec.heads.count * width > std::numeric_limits<int32_t>::max()) {
    return "is used below 2^31 elements a sample";
  }
  return {};
}

bool has_band(const AttentionSpec& spec) {
  return spec.options.causal.value() || sides_of_window(spec.options) != WindowSides{};
}

/// Whether token n of q stands where token n of k does.
bool is_square(const AttentionSpec& spec) {
  return query_offset(spec) == 0 && spec.queries.positions.size() == 1 &&
         spec.queries.positions == spec.keys.positions;
}

/// Asks one of PyTorch's predicates, which know its build, the GPU and the user's switches.
std::string pytorch_refusal(bool (*predicate)(const sdp::sdp_params&, bool),
                            const AttentionSpec& spec) {
  // Stand-ins: strides and uneven groups get mended, and the answer must hold for backward too.
  const auto stand_in = [&](const Operand& operand) {
    return at::empty({operand.width}, at::device(spec.device).dtype(operand.type))
        .expand(
            {spec.batch, spec.heads.count, held_tokens(spec.tokens(operand.side)), operand.width})
        .detach()
        .requires_grad_(!c10::InferenceMode::is_enabled());
  };
  const at::AutoGradMode training(!c10::InferenceMode::is_enabled());
  // The predicates' causal mask starts at the top left, which is ours only in a square.
  const bool is_causal = spec.options.causal.value() && is_square(spec);
  const bool is_offered = predicate(
      {stand_in(spec.q), stand_in(spec.k), stand_in(spec.v), std::nullopt, 0, is_causal, true},
      false);
  return is_offered ? "" : "is not offered by PyTorch for this shape and GPU";
}

/// q, k and v aligned, as vendor kernels need them.
struct VendorInputs {
  explicit VendorInputs(const Problem& problem)
      : q(prepared(problem.q)), k(prepared(problem.k)), v(prepared(problem.v)) {}

  static at::Tensor prepared(const at::Tensor& heads) {
    return vectorised(has_wide_offsets(heads) ? heads.contiguous() : heads);
  }

  at::Tensor q, k, v;
};

/// Between our [batch, tokens, heads, dim] and cuDNN's [batch, heads, tokens, dim].
at::Tensor swapped(const at::Tensor& heads) {
  return heads.transpose(1, 2);
}

/// Some PyTorch versions give and take cuDNN's log-sum-exp with a last dimension of 1.
std::atomic<bool> cudnn_lse_has_four_dims = true;

class CudnnBackend final : public GpuBackend {
 public:
  CudnnBackend() : GpuBackend(Kernel::kCudnn) {}

  [[nodiscard]] std::string refusal(const AttentionSpec& spec) const override {
    if (std::string refusal = vendor_refusal(spec); !refusal.empty()) return refusal;
    if (has_band(spec) && !is_square(spec)) {
      return "masks only queries and keys at the same consecutive positions";
    }
    // Below this a call takes microseconds on any kernel, and cuDNN compiles for each new shape.
    constexpr int64_t kShortest = 128;
    if (held_tokens(spec.queries) < kShortest || held_tokens(spec.keys) < kShortest) {
      return fmt::format("is used from {} tokens on", kShortest);
    }
    return pytorch_refusal(sdp::can_use_cudnn_attention, spec);
  }

  [[nodiscard]] ForwardResult forward(const Problem& problem) const override {
    const VendorInputs in(problem);
    const auto results = at::_scaled_dot_product_cudnn_attention(
        swapped(in.q), swapped(in.k), swapped(in.v), std::nullopt, /*compute_log_sumexp=*/true,
        /*dropout_p=*/0, problem.spec.options.causal.value(), /*return_debug_mask=*/false,
        problem.spec.options.scale);
    const at::Tensor& lse = std::get<1>(results);
    cudnn_lse_has_four_dims = lse.dim() == 4;
    return {.out = swapped(std::get<0>(results)), .lse = lse.flatten(2)};
  }

  [[nodiscard]] Gradients backward(const Problem& problem,
                                   const BackwardInputs& inputs) const override {
    const VendorInputs in(problem);
    const at::Tensor out = vectorised(inputs.forward.out);
    // PyTorch's cache of cuDNN graphs does not tell the strides of these two apart.
    at::Tensor grad_out = vectorised(inputs.grad_out);
    if (grad_out.strides() != out.strides()) {
      grad_out = out.new_empty_strided(out.sizes(), out.strides()).copy_(grad_out);
    }
    const at::Tensor lse = inputs.forward.lse.contiguous();
    const at::Tensor no_seed = out.new_empty({}, at::kLong);
    const auto [grad_q, grad_k, grad_v] = at::_scaled_dot_product_cudnn_attention_backward(
        swapped(grad_out), swapped(in.q), swapped(in.k), swapped(in.v), swapped(out),
        cudnn_lse_has_four_dims ? lse.unsqueeze(-1) : lse, no_seed, no_seed, /*attn_bias=*/{},
        /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, in.q.size(1), in.k.size(1), /*dropout_p=*/0,
        problem.spec.options.causal.value(), problem.spec.options.scale);
    return {swapped(grad_q), swapped(grad_k), swapped(grad_v)};
  }
};

struct FlashWindow {
  explicit FlashWindow(const Problem& problem) {
    const AttentionOptions& options = problem.spec.options;
    const WindowSides sides = sides_of_window(options);
    if (sides == WindowSides{}) return;
    // PyTorch narrows them to 32 bits.
    const auto limit = [&](int64_t side) { return side < problem.k.size(1) ? side : -1; };
    left = limit(sides.left);
    right = options.causal.value() ? 0 : limit(sides.right);
  }

  std::optional<int64_t> left;
  std::optional<int64_t> right;
};

class FlashAttentionBackend final : public GpuBackend {
 public:
  FlashAttentionBackend() : GpuBackend(Kernel::kFlashAttention) {}

  [[nodiscard]] std::string refusal(const AttentionSpec& spec) const override {
    if (std::string refusal = vendor_refusal(spec); !refusal.empty()) return refusal;
    // Its masks end together as ours do, but a query with no key gets a log-sum-exp of +inf.
    const bool is_wide = holds_whole_sequences(spec) && query_offset(spec) > 0;
    if (has_band(spec) && !is_square(spec) && !is_wide) {
      return "masks only queries that are the last of its consecutive keys";
    }
    return pytorch_refusal(sdp::can_use_flash_attention, spec);
  }

  [[nodiscard]] ForwardResult forward(const Problem& problem) const override {
    const VendorInputs in(problem);
    const FlashWindow window(problem);
    const auto results = at::_flash_attention_forward(
        in.q, in.k, in.v, std::nullopt, std::nullopt, in.q.size(1), in.k.size(1), /*dropout_p=*/0,
        problem.spec.options.causal.value(), /*return_debug_mask=*/false,
        problem.spec.options.scale, window.left, window.right);
    return {.out = std::get<0>(results), .lse = std::get<1>(results)};
  }

  [[nodiscard]] Gradients backward(const Problem& problem,
                                   const BackwardInputs& inputs) const override {
    const VendorInputs in(problem);
    const FlashWindow window(problem);
    const at::Tensor no_seed = in.q.new_empty({2}, at::kUInt64);
    const auto [grad_q, grad_k, grad_v] = at::_flash_attention_backward(
        vectorised(inputs.grad_out), in.q, in.k, in.v, vectorised(inputs.forward.out),
        inputs.forward.lse.contiguous(), /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, in.q.size(1),
        in.k.size(1), /*dropout_p=*/0, problem.spec.options.causal.value(), no_seed, no_seed,
        problem.spec.options.scale, window.left, window.right);
    return {grad_q, grad_k, grad_v};
  }
};

}  // namespace

std::shared_ptr<const Backend> cudnn_backend() {
  return std::make_shared<CudnnBackend>();
}

std::shared_ptr<const Backend> flash_attention_backend() {
  return std::make_shared<FlashAttentionBackend>();
}

}  // namespace seqweave::attention
