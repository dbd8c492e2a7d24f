// Each kernel on its own, against float64.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>

#include <cmath>

#include "tests/mpi/harness.h"

namespace seqweave::test {
namespace {

class EachKernel : public KernelFixture {};

/// The kernels that take every mask.
class OurKernel : public EachKernel {};

at::Tensor random_blocks(int64_t heads, int64_t n) {
  return at::rand({heads, n, n}, at::detail::createCPUGenerator(3)).lt(0.5);
}

TEST_P(OurKernel, MatchesFloat64OverRandomShapesAndOptions) {
  Random random(10);
  const bool is_tiled = GetParam() == Kernel::kTiled;
  for (int trial = 0; trial < (is_tiled ? 90 : 220); ++trial) {
    SCOPED_TRACE(trial);
    const int64_t kv_heads = random.between(1, 2);
    const Shape shape{
        .batch = random.between(1, 2),
        .length = random.between(1, random.pick({40, 300, 600})),
        .heads = kv_heads * random.between(1, 3),
        .kv_heads = kv_heads,
        .dim = is_tiled ? random.pick({5, 16, 24})
                        : std::min(random.pick<int64_t>({8, 20, 64, 80, 128, 128, 160, 256}),
                                   max_dim())};
    Case problem =
        Case::random(random, fitted(varied(random, shape)),
                     is_tiled ? random.pick({at::kDouble, at::kFloat, at::kBFloat16, at::kHalf})
                              : random.pick({at::kBFloat16, at::kHalf}));
    problem.options.deterministic = random.one_in(4);
    check(fitted(problem));
  }
}

// On Hopper only long lists get wide items, a backward in one pass, and a split last wave.
TEST_P(OurKernel, MatchesFloat64OverRandomLongLists) {
  Random random(12);
  for (int trial = 0; trial < (GetParam() == Kernel::kTiled ? 2 : 32); ++trial) {
    SCOPED_TRACE(trial);
    const Shape shape{1, random.between(1400, 2400), random.between(1, 2), 1,
                      random.pick({56, 64, 96, 128})};
    Case problem = fitted(Case::random(random, fitted(varied(random, shape)),
                                       random.pick({at::kBFloat16, at::kHalf})));
    AttentionOptions& options = problem.options;
    if (trial % 4 != 0) {
      options.softcap = options.dropout = std::nullopt;
      options.alibi_slopes.reset();
    }
    options.deterministic = random.one_in(4);
    check(fitted(problem));
  }
}

// The same at head dim 192, whose kernels have no softcap, dropout, ALiBi or bias.
TEST_P(OurKernel, MatchesFloat64OverRandomLongListsOfLatentHeads) {
  Random random(14);
  for (int trial = 0; trial < (GetParam() == Kernel::kTiled ? 1 : 16); ++trial) {
    SCOPED_TRACE(trial);
    Shape shape{1, random.between(2000, 2800), random.between(1, 2), 1, random.pick({136, 192})};
    shape.value_dim = random.pick({72, 128});
    Case problem = Case::random(random, shape, random.pick({at::kBFloat16, at::kHalf}));
    AttentionOptions& options = problem.options;
    options.softcap = options.dropout = std::nullopt;
    options.alibi_slopes.reset();
    options.bias.reset();
    options.deterministic = random.one_in(4);
    check(fitted(problem));
  }
}

TEST_P(OurKernel, KeepsTheGradientsOfWeightsBelowFloat16UnderAScaledLoss) {
  constexpr int64_t kTokens = 2048;
  constexpr double kLead = 18;
  const auto centred = [](uint64_t seed) {
    return at::rand({1, kTokens, 1, 128}, at::detail::createCPUGenerator(seed)).sub(0.5);
  };
  const at::Tensor q = at::ones({1, kTokens, 1, 192});
  const at::Tensor k = q.new_zeros(q.sizes());
  k.select(1, 0).fill_(kLead / std::sqrt(192.0));
  const auto gradient_of_later_keys = [&](at::ScalarType type, Kernel kernel) {
    const auto as = [&](const at::Tensor& x) { return x.to(at::kHalf).to(device(), type); };
    const at::Tensor keys = leaf(as(k));
    flash_attention()(as(q), keys, as(centred(1)), {.kernel = kernel, .deterministic = true})
        .backward(as(centred(2).mul(8192)));
    return keys.grad().slice(1, 1).to(at::kDouble);
  };
  const at::Tensor exact = gradient_of_later_keys(at::kDouble, Kernel::kTiled);
  const at::Tensor error = gradient_of_later_keys(at::kHalf, GetParam()).sub(exact);
  EXPECT_LT(error.norm().div(exact.norm()).item<double>(), 0.01);
}

TEST_P(OurKernel, GivesFiniteGradientsIfAQuerySeesOnlyAVeryLowSink) {
  const at::Tensor x = leaf(
      at::rand({1, 2048, 1, 128}, at::detail::createCPUGenerator(1)).to(device(), at::kBFloat16));
  AttentionOptions options{.causal = true, .kernel = GetParam(), .deterministic = true};
  options.key_mask = x.new_ones({1, 2048}, at::kBool);
  options.key_mask.narrow(1, 0, 5).fill_(false);
  options.sinks = x.new_full({1}, -1e38, at::kFloat);
  flash_attention()(x, x, x, options).sum().backward();
  EXPECT_TRUE(x.grad().isfinite().all().item<bool>());
}

TEST_P(OurKernel, MatchesFloat64AtTheHeadDimsOfCurrentModels) {
  Random random(13);
  const bool is_tiled = GetParam() == Kernel::kTiled;
  for (const auto& [dim, value_dim] : {std::pair{192, 128}, {256, 256}, {512, 512}}) {
    if (GetParam() == Kernel::kPortable && dim > max_dim()) continue;
    for (int trial = 0; trial < (is_tiled ? 2 : 24); ++trial) {
      SCOPED_TRACE(trial);
      const int longest = is_tiled ? 100 : random.pick({100, 700, 2400});
      Shape shape{1, random.between(1, longest), random.between(1, 4), 1, dim};
      if (random.one_in(2)) shape.keys = random.between(1, longest);
      shape.value_dim = value_dim;
      Case problem = Case::random(random, shape, random.pick({at::kBFloat16, at::kHalf}));
      problem.options.deterministic = random.one_in(4);
      check(fitted(problem));
    }
  }
}

TEST_P(EachKernel, MatchesFloat64OnPlainCallsOfNewerShapesOrRefusesThem) {
  const WindowSides sides{.left = 70, .right = 9};
  const auto shape = [](int64_t queries, int64_t keys) {
    return Shape{2, queries, 4, 2, 64, keys};
  };
  const Shape latent{1, 300, 2, 2, 192, 300, 128};
  for (const Case& problem :
       std::vector<Case>{{shape(130, 400), at::kBFloat16},
                         {shape(400, 130), at::kHalf},
                         {shape(130, 400), at::kBFloat16, {.causal = true}},
                         {shape(400, 130), at::kBFloat16, {.causal = true}},
                         {shape(130, 400), at::kHalf, {.window_sides = sides}},
                         {shape(400, 130), at::kHalf, {.window_sides = sides}},
                         {shape(200, 200), at::kHalf, {.window_sides = WindowSides{.right = 9}}},
                         {shape(200, 200), at::kHalf, {.window_sides = WindowSides{.left = 9}}},
                         {latent, at::kBFloat16, {.causal = true}},
                         Case(shape(200, 200), at::kBFloat16).with_lse()}) {
    const AttentionOptions& options = problem.options;
    const int64_t offset = problem.shape.keys - problem.shape.length;
    const bool cannot_mask = (options.causal.has_value() || options.window_sides.has_value()) &&
                             ((GetParam() == Kernel::kCudnn && offset != 0) ||
                              (GetParam() == Kernel::kFlashAttention && offset < 0));
    if (declares(GetParam(), problem) && !cannot_mask) {
      check(problem);
    } else {
      expect_error([&] { run(problem); }, {kernel_name(GetParam()), "was asked for"});
    }
  }
}

TEST_P(OurKernel, TakesABiasWithAnyBroadcast) {
  Case problem = Case({2, 150, 4, 2, 64, 203}, at::kBFloat16, {.causal = true}).with_lse();
  // It is all the gradient that a bias gets which is the same for all keys, so it must stand out.
  problem.grad_lse.abs_().mul_(64);
  const at::Tensor whole =
      at::rand({2, 4, 150, 203}, at::detail::createCPUGenerator(4)).mul(3).to(at::kBFloat16);
  problem.options.bias = whole;
  if (!declares(GetParam(), problem)) GTEST_SKIP() << "the kernel does not declare all of it";
  for (int broadcast = 0; broadcast < 16; ++broadcast) {
    problem.options.bias = narrowed(whole, broadcast);
    check(problem);
  }
}

// Too few items to fill a GPU, so that Hopper's kernels split them.
TEST_P(OurKernel, MatchesFloat64WithFewKvHeadsKeysOrQueries) {
  const int64_t many = GetParam() == Kernel::kTiled ? 300 : 3000;
  for (const bool deterministic : {false, true}) {
    for (const int64_t dim : {128, 256}) {
      check({{1, many, 4, 1, dim}, type(), {.causal = true, .deterministic = deterministic}});
      check({{1, many, 2, 2, dim, 77}, type(), {.deterministic = deterministic}});
      check({{1, 70, 2, 1, dim, 2 * many}, type(), {.deterministic = deterministic}});
    }
  }
}

// The number of parts, and where they fall among the waves of items, changes with every length.
TEST_P(OurKernel, MatchesFloat64OverTheLengthsOfOneKvGroup) {
  const int64_t longest = GetParam() == Kernel::kTiled ? 512 : 2560;
  for (int64_t length = 384; length <= longest; length += 128) {
    for (const int64_t heads : {4, 7}) {
      check({{1, length, heads, 1, length % 256 == 0 ? 128 : 192, length, 128},
             type(),
             {.causal = heads == 4 || length % 512 != 0}});
    }
  }
}

TEST_P(OurKernel, TakesABiasInAnyOrderAndBroadcastAlongAnyAxes) {
  const Shape shape{2, 150, 4, 2, 128, 264};
  const at::Tensor around = at::rand({2, 4, 150, 272}, at::detail::createCPUGenerator(4)).mul(3);
  for (const at::ScalarType bias_type : {at::kBFloat16, at::kFloat}) {
    const at::Tensor all = around.to(device(), bias_type);
    const at::Tensor aligned = all.narrow(3, 8, shape.keys);
    for (const at::Tensor& bias :
         {aligned, all.narrow(3, 3, shape.keys), aligned.mT().contiguous().mT(),
          aligned.narrow(0, 0, 1), aligned.narrow(1, 0, 1), aligned.narrow(2, 0, 1),
          aligned.narrow(3, 0, 1)}) {
      check(Case(shape, at::kBFloat16, {.causal = true, .bias = bias}).with_lse());
    }
  }
}

// Such a bias swallows the scores even in float64, so a row that has no other is a plain mean.
TEST_P(OurKernel, StaysExactWhereAHugeBiasCoversWholeRows) {
  for (const double huge : {-1e30, -3.3e38, 1e25}) {
    const at::Tensor bias = at::full({1, 1, 200, 2400}, 0, at::kBFloat16);
    bias.slice(2, 20, 150).fill_(huge);
    bias.slice(3, 0, 300).fill_(huge);
    check({{1, 200, 2, 1, 64, 2400}, at::kBFloat16, {.causal = true, .bias = bias}});
  }
}

TEST_P(OurKernel, GivesAllWeightToTheSinkOfAQueryWithNoKey) {
  const at::Tensor real = at::ones({1, 200}, at::kBool);
  real.slice(1, 0, 150).zero_();
  const at::Tensor sinks = at::full({4}, 1.5);
  sinks[1].fill_(-INFINITY);
  sinks[2].fill_(-60);
  sinks[3].fill_(12);
  const Tensors results =
      check({{1, 200, 4, 2, 32}, type(), {.causal = true, .key_mask = real, .sinks = sinks}});
  EXPECT_FALSE(results[0].slice(1, 0, 150).any().item<bool>());
}

TEST_P(OurKernel, CountsASinkOnceInAGlobalRowThatIsSplit) {
  check({{1, 4200, 1, 1, 16},
         type(),
         {.sparsity = SparsityConfig{.mode = SparsityMode::kLongformer},
          .sinks = at::full({1}, 8.0)}});
}

TEST_P(OurKernel, KeepsNearKeysExactAfterFarOnesUnderAlibi) {
  // Each query meets the global block first, at scores thousands below those of its window.
  check({{1, 4200, 1, 1, 32},
         GetParam() == Kernel::kTiled ? at::kFloat : at::kHalf,
         {.sparsity = SparsityConfig{.mode = SparsityMode::kLongformer},
          .alibi_slopes = at::full({1}, 2.0)}});
}

TEST_P(EachKernel, MatchesFloat64OnPlainMasks) {
  for (const bool causal : {false, true}) {
    check({{2, 333, 4, 2, 64}, at::kBFloat16, {.causal = causal}});
    check({{1, 257, 3, 1, 128}, at::kHalf, {.causal = causal, .scale = 0.05}});
    if (GetParam() == Kernel::kCudnn) continue;
    check({{1, 500, 2, 2, 32}, at::kBFloat16, {.causal = causal, .window = 77}});
    check({{1, 200, 2, 1, max_dim()}, at::kHalf, {.causal = causal, .window = 199}});
  }
}

TEST_P(OurKernel, WalksListsOfSeveralThousandKeys) {
  Case problem({1, 2500, 2, 1, 16}, type(), {.causal = true});
  check(problem);
  problem.options = {.sparsity = SparsityConfig{.horizontal_global_attention = true}};
  check(problem);
}

TEST_P(OurKernel, MergesThePartsOfAGlobalRowAndColumn) {
  // Padding empties one part of the second sample's global row.
  const at::Tensor real = at::ones({2, 4200}, at::kBool);
  real[1].slice(0, 1900).zero_();
  check({{2, 4200, 1, 1, 16},
         type(),
         {.sparsity = SparsityConfig{.mode = SparsityMode::kLongformer}, .key_mask = real}});
}

TEST_P(OurKernel, AddsNoBlocksToRandomPerHeadLayoutsUnderGqa) {
  check(
      {{1, 384, 8, 2, 32}, type(), {.layout = BlockLayout::from_dense(random_blocks(8, 24), 16)}});
}

TEST_P(OurKernel, GivesExactZerosForAnEmptyRowAndColumn) {
  const at::Tensor blocks = random_blocks(2, 20);
  blocks.slice(1, 8, 17).zero_();  // More than a whole work item.
  blocks.select(2, 3).zero_();
  const Tensors results =
      check({{1, 320, 2, 2, 32}, type(), {.layout = BlockLayout::from_dense(blocks, 16)}});
  for (const int n : {0, 1}) EXPECT_FALSE(results[n].slice(1, 128, 272).any().item<bool>());
  for (const int n : {2, 3}) EXPECT_FALSE(results[n].slice(1, 48, 64).any().item<bool>());
  check({{1, 320, 2, 2, 32}, type(), {.layout = BlockLayout::from_dense(blocks.zero_(), 16)}});
}

TEST_P(OurKernel, TakesCausalWrittenAsALayoutAtEveryHeadDim) {
  const BlockLayout lower = BlockLayout::from_dense(at::ones({1, 9, 9}).tril(), 16);
  for (int64_t dim = 16; dim <= max_dim(); dim += 16) {
    check({{1, 144, 1, 1, dim}, type(), {.causal = true, .layout = lower}});
  }
}

TEST_P(OurKernel, KeepsAUnidirectionalLayoutFromSeeingAheadInsideABlock) {
  Case problem({1, 128, 2, 2, 32}, type(), {.sparsity = SparsityConfig{.unidirectional = true}});
  const at::Tensor before = run(problem).front();
  constexpr int64_t kChanged = 71;
  problem.k.select(1, kChanged).add_(5);
  problem.v.select(1, kChanged).add_(5);
  const at::Tensor after = run(problem).front();
  EXPECT_TRUE(before.slice(1, 0, kChanged).equal(after.slice(1, 0, kChanged)));
  EXPECT_FALSE(before.select(1, kChanged).equal(after.select(1, kChanged)));
}

TEST_P(OurKernel, IgnoresWhatPaddedKeysHold) {
  const at::Tensor real = at::ones({2, 150}, at::kBool);
  real[0].slice(0, 97).zero_();
  real[1].zero_();
  Case problem({2, 150, 2, 1, 32}, type(), {.key_mask = real});
  const Expected expected(problem);
  for (const at::Tensor& kv : {problem.k, problem.v}) {
    kv.masked_fill_(real.logical_not().view({2, 150, 1, 1}), NAN);
  }
  expected.check(run(problem));
}

TEST_P(OurKernel, SurvivesScoresHundredsApart) {
  const Case problem({1, 300, 1, 1, 32}, type(), {.causal = true});
  problem.k.slice(1, 130, 140).mul_(64);
  check(problem);
}

TEST_P(EachKernel, ReadsNothingOutsideStridedRows) {
  for (const int64_t dim : {48, 80, 112}) {
    for (const int64_t offset : {8, 3}) {
      Case problem({2, 131, 2, 1, dim}, type(), {.causal = true});
      const Expected expected(problem);
      for (at::Tensor* tensor : {&problem.q, &problem.k, &problem.v, &problem.grad_out}) {
        const at::Tensor around =
            at::full({2, 133, 3, dim + 16}, NAN, at::device(device()).dtype(type()));
        *tensor = around.narrow(1, 1, 131)
                      .narrow(2, 1, tensor->size(2))
                      .narrow(3, offset, dim)
                      .copy_(*tensor);
      }
      expected.check(run(problem));
    }
  }
}

TEST_P(EachKernel, TakesViewsOfAFusedTensorPastTwoToThe31Elements) {
  Case problem({1, 520, 1, 1, 64}, at::kBFloat16, {.causal = true});
  const Expected expected(problem);
  const at::Tensor fused =
      at::empty({1, 520, 66000, 64}, at::device(device()).dtype(at::kBFloat16));
  int64_t head = 65990;
  for (at::Tensor* tensor : {&problem.q, &problem.k, &problem.v, &problem.grad_out}) {
    *tensor = fused.narrow(2, head++, 1).copy_(*tensor);
  }
  expected.check(run(problem));
}

TEST_P(EachKernel, TakesHeadsThatCutThroughKvGroups) {
  Case whole({1, 160, 9, 3, 64}, type(), {.causal = true});
  whole.grad_out.slice(2, 0, 5).zero_();
  const Tensors qkv{leaf(whole.q.slice(2, 5)), leaf(whole.k.slice(2, 1)),
                    leaf(whole.v.slice(2, 1))};
  const at::Tensor out =
      attention()(qkv[0], qkv[1], qkv[2], whole.options, {9, 5, 3, 0, 160, {{0, 160}}, {{0, 160}}});
  out.backward(whole.grad_out.slice(2, 5).to(device()));
  Expected(whole).check(
      {out, qkv[0].grad(), qkv[1].grad(), qkv[2].grad()},
      [](size_t n, const at::Tensor& all) { return all.slice(2, n < 2 ? 5 : 1); });
}

TEST_P(OurKernel, TakesPositionsThatStartInsideBlocks) {
  const std::vector<TokenRun> queries{{5, 70}, {77, 2}, {200, 99}};
  const std::vector<TokenRun> keys{{3, 41}, {130, 170}};
  const auto take = [](const at::Tensor& whole, const std::vector<TokenRun>& runs) {
    Tensors parts;
    for (const TokenRun& run : runs) parts.push_back(whole.narrow(1, run.first, run.length));
    return at::cat(parts, 1);
  };
  const auto held = [](const std::vector<TokenRun>& runs) {
    at::Tensor mask = at::full({1, 300}, 0, at::kBool);
    for (const TokenRun& run : runs) mask.narrow(1, run.first, run.length).fill_(1);
    return mask;
  };
  Random random(11);
  for (int trial = 0; trial < 20; ++trial) {
    Case whole = fitted(Case::random(random, {1, 300, 2, 1, 32}, type()));
    whole.grad_lse.reset();
    SCOPED_TRACE(whole.describe());
    const Tensors qkv{leaf(take(whole.q, queries)), leaf(take(whole.k, keys)),
                      leaf(take(whole.v, keys))};
    const at::Tensor out = attention()(qkv[0], qkv[1], qkv[2], on_device(whole.options),
                                       {2, 0, 2, 0, 300, queries, keys});
    out.backward(take(whole.grad_out, queries).to(device()));
    // The whole problem gives the same if the other keys are padding and the other queries unused.
    at::Tensor& mask = whole.options.key_mask;
    mask = mask.defined() ? mask.logical_and(held(keys)) : held(keys);
    whole.grad_out.mul_(held(queries).view({1, 300, 1, 1}));
    Expected(whole).check(
        {out, qkv[0].grad(), qkv[1].grad(), qkv[2].grad()},
        [&](size_t n, const at::Tensor& all) { return take(all, n < 2 ? queries : keys); });
  }
}

TEST_P(OurKernel, HandlesALengthWhoseScoresCouldNeverBeStored) {
  constexpr int64_t kLength = 1 << 18;
  constexpr int64_t kTail = 256;
  const AttentionOptions options{
      .sparsity = SparsityConfig{.mode = SparsityMode::kVariable, .global_block_indices = {}}};
  const Case problem({1, kLength, 1, 1, 16}, type(), options);
  Tensors results = run(problem);
  // Windows do not see each other, so the last few are a problem of their own.
  Case tail({1, kTail, 1, 1, 16}, type(), options);
  for (const auto tensor : {&Case::q, &Case::k, &Case::v, &Case::grad_out}) {
    tail.*tensor = (problem.*tensor).slice(1, -kTail);
  }
  for (at::Tensor& result : results) result = result.slice(1, -kTail);
  Expected(tail).check(results);
}

INSTANTIATE_TEST_SUITE_P(Kernels, OurKernel,
                         testing::Values(Kernel::kTiled, Kernel::kHopper, Kernel::kPortable),
                         KernelFixture::name_of);
INSTANTIATE_TEST_SUITE_P(Kernels, EachKernel,
                         testing::Values(Kernel::kTiled, Kernel::kHopper, Kernel::kPortable,
                                         Kernel::kFlashAttention, Kernel::kCudnn),
                         KernelFixture::name_of);

}  // namespace
}  // namespace seqweave::test
