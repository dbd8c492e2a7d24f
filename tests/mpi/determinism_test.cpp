// The deterministic mode: the same bits on every run, and the same output on every mesh.
#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>

#include "seqweave/distributed_attention.h"
#include "tests/mpi/harness.h"

namespace seqweave::test {
namespace {

constexpr int64_t kHeads = 6;

/// Masks whose kernels, splits and orders would otherwise depend on the heads of the call.
std::vector<Case> cases(int64_t length, at::ScalarType type, int64_t heads = kHeads) {
  const at::Tensor per_head = at::arange(1, heads + 1).mul(0.01);
  const std::vector<AttentionOptions> options{
      {},
      {.causal = true,
       .dropout = 0.1,
       .dropout_seed = at::full({1}, 5, at::kLong),
       .softcap = 20,
       .alibi_slopes = per_head,
       .sinks = per_head},
      {.sparsity = SparsityConfig{.mode = SparsityMode::kBigBird,
                                  .block = 32,
                                  .different_layout_per_head = true,
                                  .num_random_blocks = 2}},
      {.sparsity =
           SparsityConfig{.different_layout_per_head = true, .num_different_global_patterns = 4}}};
  std::vector<Case> all;
  for (AttentionOptions each : options) {
    each.deterministic = true;
    all.emplace_back(Shape{1, length, heads, 2, all.size() % 2 == 0 ? 128 : 64}, type, each);
  }
  return all;
}

class Deterministic : public KernelFixture {
 protected:
  static int64_t length() { return GetParam() == Kernel::kTiled ? 300 : 4500; }
};

TEST_P(Deterministic, GivesTheSameBitsOnEveryRun) {
  for (Case problem : cases(length(), type())) {
    SCOPED_TRACE(problem.describe());
    for (at::Tensor* tensor : {&problem.q, &problem.k, &problem.v, &problem.grad_out})
      *tensor = tensor->to(device());
    const Tensors first = run(problem);
    for (int repeat = 0; repeat < (GetParam() == Kernel::kTiled ? 2 : 100); ++repeat) {
      const Tensors again = run(problem);
      for (size_t n = 0; n < first.size(); ++n) ASSERT_TRUE(again[n].equal(first[n])) << n;
    }
  }
}

TEST_P(Deterministic, GivesAHeadTheSameOutputWhicheverHeadsShareItsCall) {
  const std::vector<TokenRun> all{{0, length()}};
  for (const Case& problem : cases(length(), type())) {
    SCOPED_TRACE(problem.describe());
    const at::Tensor whole = run(problem).front();
    for (const int64_t heads : {1, 2, 3}) {
      for (int64_t first = 0; first < kHeads; first += heads) {
        const auto used = [&](const at::Tensor& kv) {
          return kv.slice(2, first / 3, (first + heads - 1) / 3 + 1).to(device());
        };
        const at::Tensor out = attention()(
            problem.q.narrow(2, first, heads).to(device()), used(problem.k), used(problem.v),
            on_device(problem.options), {kHeads, first, 3, 0, length(), all, all});
        EXPECT_TRUE(out.equal(whole.narrow(2, first, heads))) << heads << " heads from " << first;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Deterministic,
                         testing::Values(Kernel::kTiled, Kernel::kHopper, Kernel::kPortable),
                         KernelFixture::name_of);

TEST(DeterministicLayer, GivesTheOutputOfOneRank) {
  const int64_t shard = (device().is_cuda() ? 4416 : 192) / world_size();
  const int64_t heads = world_size() <= kHeads ? kHeads : int64_t{2} * world_size();
  DistributedAttention layer(mesh(world_size()), {.num_heads = heads, .num_kv_heads = 2},
                             flash_attention());
  for (const Case& problem : cases(shard * world_size(), at::kBFloat16, heads)) {
    SCOPED_TRACE(problem.describe());
    const auto own = [&](const at::Tensor& whole) {
      return whole.narrow(1, world_rank() * shard, shard).to(device());
    };
    const at::Tensor out =
        layer->forward(own(problem.q), own(problem.k), own(problem.v), on_device(problem.options));
    EXPECT_TRUE(out.equal(own(run_local(flash_attention(), problem).front())));
  }
}

TEST(DeterministicLayer, FollowsPyTorchAndKeepsAwayFromVendorKernels) {
  if (!device().is_cuda()) GTEST_SKIP() << "needs a GPU";
  const at::Tensor x = at::full({1, 256, 1, 64}, 1, at::device(device()).dtype(at::kBFloat16));
  const LocalAttention vendor =
      flash_attention().with_defaults({.kernel = Kernel::kFlashAttention});
  at::globalContext().setDeterministicAlgorithms(true, false);
  const auto restore =
      c10::make_scope_exit([] { at::globalContext().setDeterministicAlgorithms(false, false); });
  expect_error([&] { vendor(x, x, x); }, {"flash_attention", "not deterministic"});
  EXPECT_TRUE(vendor(x, x, x, {.deterministic = false}).equal(x));
}

}  // namespace
}  // namespace seqweave::test
