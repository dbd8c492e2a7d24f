// The decoder's operations on single tokens, against their plain forms in float64.
#include "launcher/model/token_ops.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>

#include "tests/mpi/harness.h"

namespace seqweave::test {
namespace {

using launcher::TokenOps;
using Operation = std::function<Tensors(const TokenOps&, const Tensors&)>;

at::Tensor drawn(at::IntArrayRef sizes, at::ScalarType type, uint64_t seed) {
  return at::randn(sizes, at::detail::createCPUGenerator(seed)).mul(3).to(type);
}

/// The outputs, and then the gradients of the inputs.
Tensors results_of(const Operation& operation, const TokenOps& ops, Tensors inputs,
                   at::ScalarType type) {
  for (at::Tensor& input : inputs)
    input = leaf(ops.type == at::kDouble ? input.to(at::kDouble) : input);
  Tensors results = operation(ops, inputs);
  at::Tensor loss = inputs[0].new_zeros({}, at::kDouble);
  for (size_t n = 0; n < results.size(); ++n) {
    const at::Tensor grad = drawn(results[n].sizes(), type, 100 + n).to(device(), at::kDouble);
    loss = loss.add(results[n].mul(grad).sum());
  }
  loss.backward();
  for (const at::Tensor& input : inputs) results.push_back(input.grad());
  return results;
}

void check(at::ScalarType type, const Tensors& inputs, const Operation& operation) {
  constexpr double kEpsilon = 0.3;
  const auto ops = launcher::fastest_token_ops(device(), type, kEpsilon);
  const Tensors actual = results_of(operation, *ops, inputs, type);
  const Tensors exact = results_of(operation, TokenOps(at::kDouble, kEpsilon), inputs, type);
  // Two roundings of the largest value.
  const double rounding = type == at::kHalf ? 0x1p-10 : 0x1p-7;
  for (size_t n = 0; n < exact.size(); ++n) {
    EXPECT_LE(distance(actual[n], exact[n]), rounding * exact[n].abs().max().item<double>())
        << "result " << n << " for " << inputs[0].sizes();
  }
}

using TokenOperations = OneRank;

TEST_F(TokenOperations, MatchFloat64AtWidthsThatAreFusedAndThatAreNot) {
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    for (const auto& [tokens, width] :
         {std::pair{700, 48}, {3, 2576}, {5, 18}, {1, 11264}, {2, 11280}}) {
      const auto per_token = [&](at::ScalarType each, uint64_t seed) {
        return drawn({2, tokens + 1, width}, each, seed).to(device()).slice(1, 1);
      };
      const at::Tensor gain = drawn({width}, at::kFloat, 1);
      check(type, {per_token(at::kFloat, 2), gain}, [](const TokenOps& ops, const Tensors& x) {
        return Tensors{ops.normalise(x[0], {}, x[1]).output};
      });
      check(type, {per_token(at::kFloat, 2), per_token(type, 3), gain},
            [](const TokenOps& ops, const Tensors& x) {
              const auto [sum, output] = ops.normalise(x[0], x[1], x[2]);
              return Tensors{sum, output};
            });
      check(type, {per_token(type, 4), per_token(type, 5)},
            [](const TokenOps& ops, const Tensors& x) { return Tensors{ops.gated(x[0], x[1])}; });
      const at::Tensor angles = drawn({tokens, width / 2}, at::kFloat, 6).to(device());
      check(type, {drawn({2, tokens, 3, width}, type, 7)},
            [&](const TokenOps& ops, const Tensors& x) {
              return Tensors{ops.rotate(x[0], angles.cos(), angles.sin())};
            });
    }
  }
}

}  // namespace
}  // namespace seqweave::test
