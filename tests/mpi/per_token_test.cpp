// The fused kernels for selections per token, against float64.
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include "tests/mpi/harness.h"
#include "tests/mpi/random_masks.h"

namespace seqweave::test {
namespace {

/// Unordered, with repeats, and with indices outside the keys, some of them valid in 32 bits.
Selection wild_selection(Random& random, const Shape& shape, int64_t heads, int64_t count,
                         int64_t key_block) {
  const int blocks = static_cast<int>(shape.keys / key_block);
  const at::Tensor indices = drawn({shape.batch, shape.length, count, heads},
                                   [&](int64_t) { return wild_or(random, -1, blocks + 1); });
  const at::Tensor strided = indices.permute({0, 3, 1, 2}).to(random.pick({at::kInt, at::kLong}));
  return {random.one_in(2) ? strided : strided.contiguous(), 1, key_block};
}

int64_t widest_head(Kernel kernel) {
  return kernel == Kernel::kHopper ? 256 : 128;
}

/// With any of the options that the kernel takes.
Case served_case(Random& random, Shape shape, Kernel kernel) {
  shape = varied(random, shape);
  shape.dim = std::min(shape.dim, widest_head(kernel));
  shape.value_dim = std::min(shape.value_dim, widest_head(kernel));
  Case problem = Case::random(random, shape, random.pick({at::kBFloat16, at::kHalf}));
  AttentionOptions& options = problem.options;
  options.kernel = kernel;
  options.layout.reset();
  options.sparsity.reset();
  options.bias = at::Tensor();
  // Otherwise few cases would reach the kernels for plain terms.
  if (random.one_in(2)) {
    options.softcap = options.dropout = std::nullopt;
    options.dropout_seed = options.alibi_slopes = at::Tensor();
  }
  options.deterministic = random.one_in(3);
  if (random.one_in(4)) options.seen_by = random_spans(random, problem.shape);
  options.selection = wild_selection(
      random, problem.shape, random.pick({int64_t{1}, shape.kv_heads, shape.heads}),
      random.between(1, 11), random.pick({16, 48, 64, 64, 80, 128, 128, 144, 256, 1024}));
  return problem;
}

class PerToken : public KernelFixture {};

INSTANTIATE_TEST_SUITE_P(Kernels, PerToken, testing::Values(Kernel::kHopper, Kernel::kPortable),
                         KernelFixture::name_of);

TEST_P(PerToken, MatchesFloat64) {
  Random random(140);
  for (int trial = 0; trial < 70; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t kv_heads = random.between(1, 2);
    const int64_t group = random.pick({1, 1, 2, 3, 6, 8, 32});
    check(served_case(random,
                      {random.between(1, 2), random.between(1, group > 6 ? 150 : 400),
                       kv_heads * group, kv_heads, random.pick({20, 64, 72, 128, 128, 192, 256})},
                      GetParam()));
  }
}

TEST_P(PerToken, AppliesSoftcapAlibiAndDropoutAloneAndTogether) {
  Random random(145);
  for (const int64_t dim : {int64_t{64}, widest_head(GetParam())}) {
    for (const int terms : {1, 2, 4, 7}) {
      Case problem({2, 150, 4, 2, dim, 260}, at::kBFloat16, {.causal = true});
      AttentionOptions& options = problem.options;
      if ((terms & 1) != 0) options.softcap = 1.5;
      if ((terms & 2) != 0) options.alibi_slopes = at::arange(8).view({2, 4}).mul(0.01);
      if ((terms & 4) != 0) {
        options.dropout = 0.3;
        options.dropout_seed = at::zeros({1}, at::kLong).add(0x0123456789abcdef);
      }
      options.selection = wild_selection(random, problem.shape, dim == 64 ? 4 : 2, 5, 80);
      check(problem);
    }
  }
}

// Partial results in bfloat16 share an exponent among 64 columns. A power of two must still pass
// through them unchanged, and a small column must keep its digits beside a large one.
TEST_P(PerToken, KeepsTheRangeOfBfloat16) {
  Random random(147);
  Case problem({1, 200, 4, 2, 128}, at::kBFloat16, {.causal = true});
  problem.options.selection = wild_selection(random, problem.shape, 2, 5, 64);
  const Tensors plain = run(problem);
  const at::Tensor v = problem.v;
  for (const double factor : {0x1p-80, 0x1p110}) {
    problem.v = v.mul(factor);
    const Tensors scaled = run(problem);
    for (const int n : {0, 1}) EXPECT_TRUE(scaled[n].div(factor).equal(plain[n])) << n;
  }

  const at::Tensor factors = at::arange(128).remainder(12).exp2().to(at::kBFloat16);
  problem.v = v.mul(factors);
  const at::Tensor expected = plain[0].cpu().to(at::kFloat).flatten(0, 2);
  const at::Tensor out = run(problem)[0].cpu().to(at::kFloat).flatten(0, 2).div(factors);
  EXPECT_LT(out.sub(expected).norm(2, 0).div(expected.norm(2, 0)).max().item<float>(), 0x1p-8);

  for (const float value : {INFINITY, NAN}) {
    problem.v = v.clone();
    problem.v.select(3, 70).fill_(value);
    const at::Tensor is_finite = run(problem)[0].select(3, 70).isfinite();
    EXPECT_FALSE(is_finite.logical_and(plain[0].ne(0).any(3)).any().item<bool>());
  }
}

// Unused indices count towards a chunk, so these small cases have several: of tokens, and of heads.
// The last has so many that their lists are made in two batches.
TEST_P(PerToken, JoinsItsChunks) {
  Random random(141);
  for (const Shape& shape :
       {Shape{1, 200, 32, 2, 64}, Shape{3, 70, 12, 3, 128},
        Shape{1, 90, 16, 1, widest_head(GetParam())}, Shape{5, 400, 3, 1, 64}}) {
    for (const bool deterministic : {false, true}) {
      Case problem(shape, at::kBFloat16, {.causal = true, .deterministic = deterministic});
      const at::Tensor used = wild_selection(random, shape, shape.kv_heads, 4, 16).indices;
      const at::Tensor all = used.new_full({shape.batch, shape.kv_heads, shape.length, 1024}, -1);
      all.slice(3, 255, 1024, 256).copy_(used);
      problem.options.selection = Selection{used, 1, 16};
      const Expected expected(problem);
      problem.options.selection = Selection{all, 1, 16};
      expected.check(run(problem));
    }
  }
}

// Each thread block then has several steps, and many share the list of the block that all choose.
TEST_P(PerToken, HasTheSameBitsOnEveryRunInDeterministicMode) {
  Random random(142);
  const Shape shape{1, 6000, 4, 1, 128, 300};
  for (const int64_t heads : {1, 4}) {
    Case problem(shape, at::kBFloat16, {.deterministic = true});
    problem.options.selection = wild_selection(random, shape, heads, 4, heads == 1 ? 64 : 128);
    problem.options.selection->indices.select(3, 2).fill_(1);
    const Tensors first = check(problem);
    for (int repeat = 0; repeat < 3; ++repeat) {
      const Tensors again = run(problem);
      for (size_t n = 0; n < first.size(); ++n) EXPECT_TRUE(again[n].equal(first[n])) << n;
    }
  }
}

// `run` fills new memory with NaN. The other call finds there the lists of the last selection.
TEST_P(PerToken, IgnoresWhatEarlierCallsLeftInMemory) {
  Random random(148);
  Case problem({1, 4096, 16, 1, 128}, at::kBFloat16, {.deterministic = true});
  for (int trial = 0; trial < 10; ++trial) {
    const auto any_block = [&](int64_t) { return random.between(0, 63); };
    problem.options.selection = Selection{drawn({1, 1, 4096, 16}, any_block), 1, 64};
    const Tensors in_used_memory = run_local(attention(), problem);
    const Tensors clean = run(problem);
    for (size_t n = 0; n < clean.size(); ++n) {
      EXPECT_TRUE(in_used_memory[n].equal(clean[n])) << "trial " << trial << ", result " << n;
    }
  }
}

TEST_P(PerToken, GivesAHeadTheSameBitsAloneAsInItsGroup) {
  Random random(143);
  Case problem({1, 300, 8, 1, 64}, at::kBFloat16, {.causal = true, .deterministic = true});
  problem.options.selection = wild_selection(random, problem.shape, 1, 9, 48);
  const at::Tensor together = run(problem)[0];
  problem.q = problem.q.narrow(2, 5, 1);
  problem.grad_out = problem.grad_out.narrow(2, 5, 1);
  EXPECT_TRUE(run(problem)[0].equal(together.narrow(2, 5, 1)));
}

TEST_P(PerToken, NeverReadsPaddingOrBlocksThatNobodyChose) {
  Random random(144);
  Case problem({1, 200, 4, 2, 64}, at::kBFloat16);
  const at::Tensor positions = at::arange(200);
  problem.options.key_mask = positions.remainder(7).ne(0).unsqueeze(0);
  problem.options.selection = wild_selection(random, problem.shape, 2, 5, 16);
  const at::Tensor& indices = problem.options.selection->indices;
  indices.masked_fill_(indices.eq(3), -1);
  const Expected expected(problem);
  const at::Tensor unread =
      positions.remainder(7).eq(0).logical_or(positions.floor_divide(16).eq(3));
  for (const at::Tensor& x : {problem.k, problem.v}) x.masked_fill_(unread.view({-1, 1, 1}), NAN);
  expected.check(run(problem));
}

TEST_P(PerToken, GivesZerosIfNothingIsSelected) {
  Case problem({2, 70, 4, 2, 64}, at::kHalf);
  problem.options.selection = Selection{at::zeros({2, 1, 70, 3}, at::kInt).sub(1), 1, 64};
  const Tensors results = run(problem.with_lse());
  for (int n = 0; n < 4; ++n) EXPECT_TRUE(results[n].eq(0).all().item<bool>()) << n;
  EXPECT_TRUE(results[4].isneginf().all().item<bool>());
}

TEST_P(PerToken, RefusesWhatItDoesNotServe) {
  const auto refused = [&](int64_t dim, AttentionOptions options, std::string_view part) {
    Case problem({1, 64, 2, 2, dim}, at::kBFloat16, std::move(options));
    problem.options.selection = Selection{at::zeros({1, 1, 64, 1}, at::kInt), 1, 16};
    expect_error([&] { run(problem); }, {part});
    Expected(problem).check(run_local(flash_attention(), problem));
  };
  const int64_t widest = widest_head(GetParam());
  refused(widest + 8, {}, fmt::format("head dims up to {}", widest));
  refused(64, {.bias = at::zeros({1, 2, 64, 64}, at::kBFloat16)}, "bias");
}

TEST(PerTokenOnMeshes, MatchesFloat64) {
  if (!device().is_cuda()) GTEST_SKIP() << "needs a GPU";
  if (world_size() == 1) GTEST_SKIP() << "needs several ranks";
  Random random(146);
  for (const auto& [sequence, model] : mesh_sizes()) {
    for (int trial = 0; trial < 10; ++trial) {
      SCOPED_TRACE(trial);
      int ring = random.between(1, sequence);
      while (sequence % ring != 0) --ring;
      const Mesh on = with_ring(mesh(sequence, model), ring);
      const int kv_heads = random.between(1, 3);
      const int heads = kv_heads * model * random.between(sequence / ring, sequence / ring + 2);
      const Kernel kernel = is_hopper() && trial % 2 == 0 ? Kernel::kHopper : Kernel::kPortable;
      const Case problem = served_case(random,
                                       {on.data().size(), random.between(64, 300), heads, kv_heads,
                                        random.pick({20, 64, 128, 192})},
                                       kernel);
      Split split = random_split(random, sequence, problem.shape);
      if (random.one_in(2)) split.balanced_for = ring;
      split.head_chunks = random.between(1, 3);
      split.shards_selection = random.one_in(2);
      check_distributed(on, flash_attention(), problem, split);
    }
  }
}

}  // namespace
}  // namespace seqweave::test
