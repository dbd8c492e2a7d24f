#include "src/exchange/plain_exchange.h"

#include <memory>

#include "support/check.h"
#include "support/differentiable.h"

namespace seqweave::detail {
namespace {

constexpr const char* kBackward = "attention backward";

struct Exchanges {
  Call call;
  /// Whether the other ranks will wait for this one after the attention's own backward.
  bool is_awaited = false;

  void report_failure() const {
    if (!is_awaited) return;
    try {
      call.together(kBackward, [] { fail("the attention threw; that rank's error says why"); });
    } catch (const std::exception&) {
      return;  // The first error is already on its way to the caller.
    }
  }
};

}  // namespace

Tensors exchange_all(const Call& call, Direction direction, const std::vector<Operand>& operands,
                     const Tensors& tensors, const char* content) {
  Pipeline pipeline(call.group, tensors.front().device(),
                    static_cast<int>(call.schedule.peers.size()));
  HeadExchange exchange(call.schedule, pipeline, operands, content);
  Tensors results;
  if (direction == Direction::kToHeads) {
    call.allocating([&] { results = exchange.to_heads(tensors, 0); });
    pipeline.stage();
    return results;
  }
  call.allocating([&] { exchange.to_tokens(tensors, 0); });
  pipeline.stage();
  call.allocating([&] { results = exchange.take_shards(call.token_major); });
  return results;
}

ForwardResult run_between_exchanges(const Call& call, const AttentionSpec& spec, const Tensors& qkv,
                                    const std::function<ForwardResult(const Tensors&)>& attend) {
  using enum Direction;
  const auto shared = std::make_shared<Exchanges>(Exchanges{.call = call});
  std::vector inputs{spec.q, spec.k, spec.v};
  const Tensors heads = differentiable(
      qkv,
      [&] {
        return Recorded{.outputs = exchange_all(call, kToHeads, inputs, qkv, content::kInputs)};
      },
      [shared, inputs](const Tensors& grads, const Tensors& /*saved*/) {
        shared->is_awaited = false;
        shared->call.together(kBackward, [] {});
        return exchange_all(shared->call, kToTokens, inputs, grads, content::kInputGradients);
      });
  ForwardResult result;
  call.together("attention forward", [&] { result = attend(heads); });
  std::vector outputs{spec.out};
  Tensors own{result.out};
  if (result.lse.defined()) {
    outputs.push_back(lse_operand(spec));
    own.push_back(lse_as_heads(result.lse));
  }
  const Tensors shards = differentiable(
      own,
      [&] {
        return Recorded{.outputs = exchange_all(call, kToTokens, outputs, own, content::kOutput)};
      },
      [shared, outputs, returns = heads.front().requires_grad()](const Tensors& grads,
                                                                 const Tensors& /*saved*/) {
        shared->call.together(kBackward, [] {});
        Tensors of_heads =
            exchange_all(shared->call, kToHeads, outputs, grads, content::kOutputGradient);
        shared->is_awaited = returns;
        shared->call.group.transport().catch_up =
            on_later_failure([shared] { shared->report_failure(); });
        return of_heads;
      });
  return {.out = shards.front(),
          .lse = result.lse.defined() ? lse_from_heads(shards.back()) : at::Tensor()};
}

}  // namespace seqweave::detail
