#include "attention/definition.h"

#include <ATen/Context.h>

#include "attention/arguments.h"
#include "attention/kv_groups.h"
#include "attention/operators.h"
#include "support/check.h"
#include "support/differentiable.h"

namespace seqweave::detail {
namespace {

using RoutePointer = std::shared_ptr<const Route>;
using Direction = Tensors (Route::*)(const Tensors&) const;

Tensors exchange(const RoutePointer& route, Direction forward, Direction backward,
                 const Tensors& tensors) {
  return differentiable(
      tensors, [&] { return Recorded{.outputs = (*route.*forward)(tensors)}; },
      [route, backward](const Tensors& grads, const Tensors& /*saved*/) {
        return (*route.*backward)(grads);
      });
}

at::Tensor call_plain(const AttentionDefinition& attention, Tensors qkv,
                      const AttentionOptions& options, Placement placement) {
  for (at::Tensor& tensor : qkv) {
    if (tensor.stride(3) != 1) tensor = tensor.clone(at::MemoryFormat::Contiguous);
  }
  const at::Tensor& q = qkv[0];
  if (!attention::has_even_groups(placement, q.size(2))) {
    qkv[1] = attention::repeat_kv_heads(qkv[1], placement, q.size(2));
    qkv[2] = attention::repeat_kv_heads(qkv[2], placement, q.size(2));
    placement.kv_heads_repeated = true;
  }
  at::Tensor out = attention.plain(q, qkv[1], qkv[2], options, placement);
  require(out.defined() && out.sizes() == q.sizes() && out.scalar_type() == q.scalar_type() &&
              out.device() == q.device(),
          "attention '{}' must return a tensor like q, {}, but returned {}", attention.name, q,
          out);
  return out;
}

at::Tensor run_plain(const AttentionDefinition& attention, const Tensors& qkv,
                     const AttentionOptions& options, const Placement& placement,
                     const RoutePointer& route) {
  if (!route) return call_plain(attention, qkv, options, placement);
  const Tensors heads = exchange(route, &Route::to_heads, &Route::to_tokens, qkv);
  at::Tensor out;
  route->together("attention forward",
                  [&] { out = call_plain(attention, heads, options, placement); });
  return exchange(route, &Route::to_tokens, &Route::to_heads, {out}).front();
}

/// The tensors of the options follow these.
enum Saved : uint8_t { kQ, kK, kV, kOut, kLse, kFirstOption };

bool wants_gradient(const at::Tensor& option) {
  return option.defined() && option.requires_grad();
}

at::Tensor run_stepwise(const Tensors& qkv, const AttentionOptions& options,
                        const Placement& placement, const RoutePointer& route) {
  const bool wants_bias_gradient = wants_gradient(options.bias);
  const bool wants_sinks_gradient = wants_gradient(options.sinks);
  Tensors inputs = qkv;
  if (wants_bias_gradient) inputs.push_back(options.bias);
  if (wants_sinks_gradient) inputs.push_back(options.sinks);

  const auto forward = [&] {
    const Tensors heads = route->to_heads(qkv);
    attention::ForwardResult result;
    route->together("attention forward", [&] {
      result = attention::attention_forward(heads[kQ], heads[kK], heads[kV], options, placement);
    });
    Tensors saved{heads[kQ], heads[kK], heads[kV], result.out, result.lse};
    for (const auto& [name, tensor] : attention::kTensorOptions) saved.push_back(options.*tensor);
    return Recorded{.outputs = route->to_tokens({result.out}), .saved = saved};
  };

  // The options' tensors come back through `saved`, so that autograd manages them.
  AttentionOptions rest = options;
  for (const auto& [name, tensor] : attention::kTensorOptions) (rest.*tensor).reset();
  const auto backward = [=](const Tensors& grad_outputs, const Tensors& saved) {
    AttentionOptions restored = rest;
    size_t next = kFirstOption;
    for (const auto& [name, tensor] : attention::kTensorOptions) restored.*tensor = saved[next++];
    const attention::BackwardInputs given{.grad_out = route->to_heads(grad_outputs).front(),
                                          .forward = {.out = saved[kOut], .lse = saved[kLse]},
                                          .wants_bias_gradient = wants_bias_gradient};
    attention::Gradients grads;
    route->together("attention backward", [&] {
      grads = attention::attention_backward(saved[kQ], saved[kK], saved[kV], restored, placement,
                                            given);
    });
    Tensors grad_inputs = route->to_tokens({grads.q, grads.k, grads.v});
    if (wants_bias_gradient) grad_inputs.push_back(grads.bias);
    if (wants_sinks_gradient) grad_inputs.push_back(grads.sinks);
    return grad_inputs;
  };
  return differentiable(inputs, forward, backward).front();
}

void check_accepted(const AttentionDefinition& attention, const AttentionOptions& options) {
  const auto check = [&](const char* option, bool is_set, bool is_accepted) {
    require(
        !is_set || is_accepted, "{} attention does not take the option {}; {}", attention.name,
        option,
        attention.is_built_in ? "flash does" : "a plug-in that honours it says so in its Accepts");
  };
  const Accepts& accepts = attention.accepts;
  check("softcap", options.softcap.has_value(), accepts.softcap);
  check("alibi_slopes", options.alibi_slopes.defined(), accepts.alibi_slopes);
  check("sinks", options.sinks.defined(), accepts.sinks);
  check("deterministic", options.deterministic.value_or(false), accepts.deterministic);
}

}  // namespace

AttentionOptions AttentionDefinition::with_defaults(const AttentionOptions& options) const {
  AttentionOptions merged = attention::merge(options, defaults);
  require(!needs_layout || merged.layout || merged.sparsity,
          "{} attention needs a layout or a sparsity pattern", name);
  if (plain) check_accepted(*this, merged);
  // PyTorch's own operations in an attention that lacks the mode follow its setting by themselves.
  if (!merged.deterministic) {
    merged.deterministic =
        (!plain || accepts.deterministic) && at::globalContext().deterministicAlgorithms();
  }
  if (!is_built_in) return merged;
  if (!merged.extras.empty()) {
    fail("{} attention takes no extras, but got '{}'", name, merged.extras.begin()->first);
  }
  const Kernel kernel = merged.kernel.value_or(Kernel::kAuto);
  require(!plain || kernel == Kernel::kAuto, "{} attention cannot run on the {} kernel", name,
          kernel_name(kernel));
  return merged;
}

at::Tensor AttentionDefinition::run(const Tensors& qkv, const AttentionOptions& options,
                                    const Placement& placement, const RoutePointer& route) const {
  if (plain) return run_plain(*this, qkv, options, placement, route);
  return run_stepwise(qkv, options, placement, route ? route : std::make_shared<const Route>());
}

}  // namespace seqweave::detail
