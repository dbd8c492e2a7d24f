#include "src/training/linear_cross_entropy.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/mul.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "seqweave/sharding.h"
#include "src/training/fused_logits.h"
#include "src/training/sizes.h"
#include "support/check.h"
#include "support/differentiable.h"

namespace seqweave::detail {
namespace {

enum Operand : uint8_t { kHidden, kWeight, kBias };
using Wanted = std::array<bool, 3>;

struct Head {
  at::Tensor hidden, weight, bias, labels;
  std::optional<double> softcap;
};

struct Pass {
  at::Tensor sum;
  Tensors gradients;  ///< By Operand. Those of the weight and the bias are in float32 or wider.
};

void check(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& labels,
           const LinearLossOptions& options) {
  require(hidden.defined() && hidden.is_floating_point() && hidden.dim() == labels.dim() + 1 &&
              hidden.sizes().slice(0, labels.dim()) == labels.sizes() &&
              hidden.device() == labels.device(),
          "hidden must be shaped like the labels with the width added, and on their device, got {} "
          "for {}",
          hidden, labels);
  const auto is_beside_hidden = [&](const at::Tensor& x) {
    return x.defined() && x.is_floating_point() && x.device() == hidden.device();
  };
  require(is_beside_hidden(weight) && weight.dim() == 2 && weight.size(0) > 0 &&
              weight.size(1) == hidden.size(-1),
          "weight must be floats [vocabulary, {}] on the device of hidden, got {}", hidden.size(-1),
          weight);
  const at::Tensor& bias = options.bias;
  require(!bias.defined() ||
              (is_beside_hidden(bias) && bias.dim() == 1 && bias.size(0) == weight.size(0)),
          "bias must be floats [{}] on the device of hidden, got {}", weight.size(0), bias);
  const double softcap = options.softcap.value_or(1);
  require(softcap > 0 && std::isfinite(softcap), "softcap must be positive and finite, got {}",
          softcap);
}

/// By the operators' out= forms, which selective checkpointing does not keep. It would hold every
/// tile's products, and hand back logits that have since been overwritten.
at::Tensor product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {}) {
  at::Tensor result = a.new_empty({a.size(0), b.size(1)});
  return bias.defined() ? at::addmm_out(result, bias, a, b) : at::mm_out(result, a, b);
}

/// Returns the rows' loss. Given `scale`, it overwrites the logits with their gradient times that.
at::Tensor consume_logits(at::Tensor logits, const at::Tensor& labels,
                          std::optional<double> softcap, const at::Tensor& scale) {
  const at::Tensor ignored = labels.eq(kIgnoredLabel).unsqueeze(1);
  const at::Tensor columns = labels.unsqueeze(1).masked_fill(ignored, 0);
  const at::Tensor squashed = softcap ? widened(logits).div(*softcap).tanh_() : at::Tensor();
  const at::Tensor part = (softcap ? squashed.mul(*softcap) : widened(logits)).log_softmax(1);
  const at::Tensor picked = part.gather(1, columns);
  if (scale.defined()) {
    part.exp_().scatter_(1, columns, picked.expm1());
    if (softcap) part.mul_(squashed.square_().neg_().add_(1));
    at::mul_out(logits, part, scale.expand_as(picked).masked_fill(ignored, 0));
  }
  return picked.masked_fill_(ignored, 0).sum().neg_();
}

/// The loss, and the wanted gradients times `scale`, which is undefined if none is wanted.
Pass run(const Head& head, const Wanted& wanted, const at::Tensor& scale) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType type = head.hidden.scalar_type();
  const at::Tensor weight = head.weight.to(type);
  const at::Tensor bias = head.bias.defined() ? head.bias.to(type) : at::Tensor();
  const auto zeros = [&](at::IntArrayRef sizes) { return weight.new_zeros(sizes, sum_type(type)); };
  Pass pass{.sum = zeros({}), .gradients = Tensors(wanted.size())};
  Tensors& gradients = pass.gradients;
  if (wanted[kHidden]) gradients[kHidden] = head.hidden.new_empty(head.hidden.sizes());
  if (wanted[kWeight]) gradients[kWeight] = zeros(weight.sizes());
  if (wanted[kBias]) gradients[kBias] = zeros(bias.sizes());

  const int64_t rows = std::max<int64_t>(kWidenedLogits / weight.size(0), 1);
  for (int64_t first = 0; first < head.hidden.size(0); first += kLossTileTokens) {
    const auto tile = [&](const at::Tensor& x) {
      return x.slice(0, first, first + kLossTileTokens);
    };
    const at::Tensor logits = product(tile(head.hidden), weight.t(), bias);
    const at::Tensor labels = tile(head.labels);
    if (const auto sum = consume_logits_on_gpu(logits, labels, head.softcap, scale)) {
      pass.sum.add_(*sum);
    } else {
      for (int64_t row = 0; row < logits.size(0); row += rows) {
        pass.sum.add_(consume_logits(logits.slice(0, row, row + rows),
                                     labels.slice(0, row, row + rows), head.softcap, scale));
      }
    }
    const at::Tensor& grad_logits = logits;
    if (wanted[kHidden]) tile(gradients[kHidden]).copy_(product(grad_logits, weight));
    if (wanted[kWeight]) gradients[kWeight].add_(product(grad_logits.t(), tile(head.hidden)));
    if (wanted[kBias]) gradients[kBias].add_(grad_logits.sum(0, false, sum_type(type)));
  }
  return pass;
}

/// Computes the gradients while it has each tile's logits, which saves one product in four.
at::Tensor with_early_gradients(const Tensors& inputs, const Head& head, const Wanted& wanted) {
  std::vector<at::ScalarType> types;
  for (const at::Tensor& input : inputs) types.push_back(input.scalar_type());
  const auto forward = [&] {
    Pass pass = run(head, wanted, head.hidden.new_ones({}, sum_type(types[kHidden])));
    return Recorded{.outputs = {pass.sum}, .saved = std::move(pass.gradients)};
  };
  const auto backward = [types](const Tensors& grads, const Tensors& saved) {
    Tensors scaled(types.size());
    for (size_t n = 0; n < types.size(); ++n) {
      if (!saved[n].defined()) continue;
      scaled[n] = saved[n].new_empty(saved[n].sizes(), types[n]);
      // A factor without dimensions would be rounded to 16 bits first.
      at::mul_out(scaled[n], saved[n], grads.front().reshape({1}));
    }
    return scaled;
  };
  return differentiable(inputs, forward, backward).front();
}

/// Computes the logits again in backward.
at::Tensor with_late_gradients(const Tensors& inputs, const Head& head, const Wanted& wanted) {
  const auto forward = [&] {
    return Recorded{.outputs = {run(head, {}, {}).sum},
                    .saved = {head.hidden, head.weight, head.bias, head.labels}};
  };
  const auto backward = [wanted, softcap = head.softcap, count = inputs.size()](
                            const Tensors& grads, const Tensors& saved) {
    Pass pass = run({saved[0], saved[1], saved[2], saved[3], softcap}, wanted, grads.front());
    pass.gradients.resize(count);
    return std::move(pass.gradients);
  };
  return differentiable(inputs, forward, backward).front();
}

}  // namespace

at::Tensor linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                const at::Tensor& labels, const LinearLossOptions& options) {
  check(hidden, weight, labels, options);
  const Head head{.hidden = hidden.reshape({labels.numel(), hidden.size(-1)}),
                  .weight = weight,
                  .bias = options.bias,
                  .labels = labels.reshape({-1}),
                  .softcap = options.softcap};
  Tensors inputs{head.hidden, weight};
  if (head.bias.defined()) inputs.push_back(head.bias);
  Wanted wanted{};
  for (size_t n = 0; n < inputs.size(); ++n) {
    wanted.at(n) = c10::GradMode::is_enabled() && inputs[n].requires_grad();
  }
  // Float16 holds a gradient only under the loss scale, which forward does not know.
  const bool is_early = wanted != Wanted{} && hidden.scalar_type() != at::kHalf;
  return (is_early ? with_early_gradients : with_late_gradients)(inputs, head, wanted);
}

}  // namespace seqweave::detail
