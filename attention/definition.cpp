#include "attention/definition.h"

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

enum Saved : uint8_t { kQ, kK, kV, kOut, kLse, kKeyMask, kDocumentIds, kBias, kSeed };

at::Tensor run_stepwise(const Tensors& qkv, const AttentionOptions& options,
                        const Placement& placement, const RoutePointer& route) {
  const bool wants_bias_gradient = options.bias.defined() && options.bias.requires_grad();
  Tensors inputs = qkv;
  if (wants_bias_gradient) inputs.push_back(options.bias);

  const auto forward = [&] {
    const Tensors heads = route->to_heads(qkv);
    attention::ForwardResult result;
    route->together("attention forward", [&] {
      result = attention::attention_forward(heads[kQ], heads[kK], heads[kV], options, placement);
    });
    return Recorded{
        .outputs = route->to_tokens({result.out}),
        .saved = {heads[kQ], heads[kK], heads[kV], result.out, result.lse, options.key_mask,
                  options.document_ids, options.bias, options.dropout_seed}};
  };

  // The options' tensors come back through `saved`, so that autograd manages them.
  AttentionOptions rest = options;
  rest.key_mask = rest.document_ids = rest.bias = rest.dropout_seed = at::Tensor();
  const auto backward = [rest, placement, route, wants_bias_gradient](const Tensors& grad_outputs,
                                                                      const Tensors& saved) {
    AttentionOptions restored = rest;
    restored.key_mask = saved[kKeyMask];
    restored.document_ids = saved[kDocumentIds];
    restored.bias = saved[kBias];
    restored.dropout_seed = saved[kSeed];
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
    return grad_inputs;
  };
  return differentiable(inputs, forward, backward).front();
}

}  // namespace

AttentionOptions AttentionDefinition::with_defaults(const AttentionOptions& options) const {
  AttentionOptions merged = attention::merge(options, defaults);
  require(!needs_layout || merged.layout || merged.sparsity,
          "{} attention needs a layout or a sparsity pattern", name);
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
