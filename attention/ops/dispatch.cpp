#include "attention/ops/dispatch.h"

#include <limits>
#include <optional>
#include <utility>

#include "attention/backends/cuda/eight_bit.h"
#include "attention/backends/kv_groups.h"
#include "attention/spec/derived.h"
#include "attention/spec/selection.h"
#include "support/check.h"
#include "support/tensors.h"

namespace seqweave::attention {
namespace {

constexpr double kNoScore = -std::numeric_limits<double>::infinity();

bool is_empty(const Problem& problem) {
  return problem.q.numel() == 0 || problem.k.numel() == 0;
}

/// A window that hides nothing should not keep a call from the backends that have none.
void drop_idle_window(AttentionSpec& spec) {
  const auto [left, right] = sides_of_window(spec.options);
  const auto is_idle = [](int64_t side, int64_t length) { return side < 0 || side >= length - 1; };
  if (is_idle(left, spec.keys.length) &&
      (spec.options.causal.value() || is_idle(right, spec.queries.length))) {
    spec.options.window.reset();
    spec.options.window_sides.reset();
  }
}

/// Gives each query head a KV head of its own if the backend needs that, and returns the groups.
std::optional<KvGroups> even_out(const Candidate& candidate, Problem& problem) {
  if (candidate.features.has(kUnevenGroups)) return std::nullopt;
  KvGroups groups(problem.spec.heads, problem.spec.k.group_size);
  if (groups.are_even()) return std::nullopt;
  select_per_query_head(problem.spec);
  problem.k = groups.repeat(problem.k);
  problem.v = groups.repeat(problem.v);
  problem.spec.k.group_size = problem.spec.v.group_size = 1;
  problem.context.gradient_sums.k.reset();
  problem.context.gradient_sums.v.reset();
  return groups;
}

/// A wrong shape would broadcast into a sum, and a wrong type be misread in a message.
void check_result(const Candidate& from, const AttentionSpec& spec, std::string_view name,
                  const at::Tensor& result, at::IntArrayRef sizes, at::ScalarType type) {
  if (result.defined() && result.sizes() == sizes && result.device() == spec.device &&
      (result.scalar_type() == type || result.scalar_type() == sum_type(type))) {
    return;
  }
  fail("the backend of {} must return {} as {} {} on {}, but returned {}", from.name, name,
       c10::toString(type), sizes.vec(), spec.device.str(), result);
}

at::Tensor in_type(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.scalar_type() == type ? tensor : tensor.to(type);
}

void merge(const ForwardResult& sum, const ForwardResult& term) {
  if (term.out.is_same(sum.out)) {
    if (!term.lse.is_same(sum.lse)) sum.lse.copy_(term.lse);
    return;
  }
  require(!term.lse.is_same(sum.lse), "a backend has joined its lse to a ring's, but not its out");
  // From the larger of the two, so that the shares add up to one however far apart they are.
  const at::Tensor max = sum.lse.maximum(term.lse);
  const at::Tensor shift = max.masked_fill(max.eq(kNoScore), 0);
  const at::Tensor earlier = sum.lse.sub(shift).exp_();
  const at::Tensor later = term.lse.sub(shift).exp_();
  const at::Tensor both = earlier.add(later);
  const auto share = [&](const at::Tensor& weight) {
    return weight.div(both.clamp_min(1)).transpose(1, 2).unsqueeze(3);
  };
  sum.out.mul_(share(earlier)).addcmul_(term.out, share(later));
  sum.lse.copy_(max.add(both.log()));
}

at::Tensor joined(const at::Tensor& sum, const at::Tensor& term, const Operand& operand) {
  if (!sum.defined()) return in_type(term, operand.type);
  return term.is_same(sum) ? sum : sum.add_(term);
}

Gradients gradients_without_pairs(const Problem& problem, const BackwardInputs& inputs) {
  const auto zeros = [](const at::Tensor& like) {
    return like.defined() ? like.new_zeros(like.sizes()) : like;
  };
  const Gradients& sums = problem.context.gradient_sums;
  Gradients grads{.q = sums.q.defined() ? sums.q : zeros(problem.q),
                  .k = sums.k.defined() ? sums.k : zeros(problem.k),
                  .v = sums.v.defined() ? sums.v : zeros(problem.v)};
  const AttentionOptions options = differentiated(problem.spec.options, inputs.wants_bias_gradient);
  for_each_option_in<Gradients>(
      [&](const auto& row) { row.field(grads) = zeros(row.field(options)); });
  // The sinks have a gradient without any key here, if the queries have seen keys elsewhere.
  if (options.sinks.defined() && problem.q.numel() > 0) {
    const at::Tensor& lse = inputs.forward.lse;
    const at::Tensor dots = softmax_offsets(inputs);
    const at::Tensor sinks = of_own_heads(problem.spec, options.sinks).unsqueeze(1);
    grads.sinks = sinks_gradient(
        problem.spec, sinks.sub(lse.masked_fill(lse.eq(kNoScore), 0)).exp_().mul_(dots).neg_());
  }
  return grads;
}

std::string explain_precision(const Candidate& candidate, const AttentionSpec& spec) {
  if (spec.options.precision != ProductPrecision::kEightBit) return {};
  if (&candidate != &built_in(Kernel::kHopper)) return ", which has no 8-bit products";
  if (runs_in_eight_bits(spec)) return ", with 8-bit products";
  return fmt::format(", which has no 8-bit products {}", eight_bit_refusal(spec));
}

}  // namespace

ForwardResult result_without_keys(const AttentionSpec& spec, const at::Tensor& q) {
  const at::Tensor lse = empty_lse(spec).fill_(kNoScore);
  if (spec.options.sinks.defined()) lse.copy_(of_own_heads(spec, spec.options.sinks).unsqueeze(1));
  const at::Tensor out = empty_heads(sizes_of(spec, spec.out), lse.options(), is_token_major(q));
  return {.out = out.zero_(), .lse = lse};
}

ForwardResult dispatch_forward(const Backends& backends, Problem problem) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const AttentionSpec& spec = problem.spec;
  const ForwardResult& sums = problem.context.result_sums;
  const bool in_ring = is_ring_step(problem.context);
  if (is_empty(problem)) {
    if (in_ring) return sums;
    const auto [out, lse] = result_without_keys(spec, problem.q);
    return {.out = in_type(out, spec.out.type), .lse = lse};
  }
  drop_idle_window(problem.spec);
  const Candidate& candidate = backends.choose(spec, {.ring = in_ring});
  even_out(candidate, problem);
  const ForwardResult result = candidate.backend->forward(problem);
  check_result(candidate, spec, "out", result.out, sizes_of(spec, spec.out), spec.out.type);
  check_result(candidate, spec, "lse", result.lse, lse_sizes(spec), sum_type(spec.q.type));
  if (!in_ring) return {.out = in_type(result.out, spec.out.type), .lse = result.lse};
  merge(sums, result);
  return sums;
}

Gradients dispatch_backward(const Backends& backends, Problem problem, BackwardInputs inputs) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (inputs.grad_lse.defined()) {
    // Arithmetic on -inf easily gives such a query a gradient of NaN.
    inputs.grad_lse = inputs.grad_lse.masked_fill(inputs.forward.lse.eq(kNoScore), 0).contiguous();
  }
  if (is_empty(problem)) return gradients_without_pairs(problem, inputs);
  const AttentionSpec& spec = problem.spec;
  const Gradients sums = problem.context.gradient_sums;
  drop_idle_window(problem.spec);
  const bool in_ring = is_ring_step(problem.context);
  const Candidate& candidate =
      backends.choose(spec, {.ring = in_ring, .lse_gradient = inputs.grad_lse.defined()});
  const std::optional<KvGroups> repeated = even_out(candidate, problem);
  const Gradients terms = candidate.backend->backward(problem, inputs);
  check_result(candidate, spec, "dq", terms.q, problem.q.sizes(), spec.q.type);
  check_result(candidate, spec, "dk", terms.k, problem.k.sizes(), spec.k.type);
  check_result(candidate, spec, "dv", terms.v, problem.v.sizes(), spec.v.type);

  Gradients grads{.q = joined(sums.q, terms.q, spec.q),
                  .k = joined(sums.k, repeated ? repeated->sum(terms.k) : terms.k, spec.k),
                  .v = joined(sums.v, repeated ? repeated->sum(terms.v) : terms.v, spec.v)};
  const AttentionOptions options = differentiated(problem.spec.options, inputs.wants_bias_gradient);
  for_each_option_in<Gradients>([&](const auto& row) {
    const at::Tensor& option = row.field(options);
    if (!option.defined()) return;
    const at::Tensor& term = row.field(terms);
    check_result(candidate, spec, fmt::format("the gradient of {}", row.name), term, option.sizes(),
                 option.scalar_type());
    row.field(grads) = in_ring ? term : in_type(term, option.scalar_type());
  });
  return grads;
}

std::string explain_choice(const Backends& backends, AttentionSpec spec) {
  drop_idle_window(spec);
  std::vector<std::string> passed_over;
  const Candidate& candidate = backends.choose(spec, {}, &passed_over);
  if (!backends.are_built_in()) return {};
  const std::string text =
      fmt::format(" on the {} kernel{}", candidate.name, explain_precision(candidate, spec));
  return passed_over.empty() ? text : fmt::format("{} ({})", text, fmt::join(passed_over, "; "));
}

}  // namespace seqweave::attention
