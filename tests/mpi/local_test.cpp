// Local attention as a caller meets it: dense, dispatch, defaults and refusals.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <cmath>
#include <limits>

#include "tests/mpi/harness.h"

namespace seqweave::test {
namespace {

using Local = OneRank;

TEST_F(Local, DenseMatchesFloat64OverRandomShapesAndOptions) {
  Random random(20);
  for (int trial = 0; trial < 90; ++trial) {
    const int64_t kv_heads = random.between(1, 3);
    const Case problem = Case::random(
        random,
        varied(random, {random.between(1, 2), random.between(1, 150), 2 * kv_heads, kv_heads, 12}),
        random.pick({at::kDouble, at::kFloat, at::kBFloat16, at::kHalf}));
    SCOPED_TRACE(problem.describe());
    Expected(problem).check(run_local(dense_attention(), problem));
  }
}

TEST_F(Local, TakesALayoutAndABiasAt1025Tokens) {
  const at::Tensor bias = at::randn({1, 2, 1025, 1025}, at::detail::createCPUGenerator(1));
  const Case problem({1, 1025, 2, 2, 16}, at::kFloat, {.sparsity = SparsityConfig{}, .bias = bias});
  Expected(problem).check(run_local(block_sparse_attention(), problem));
}

TEST_F(Local, GivesZerosWhereABiasHidesEveryKey) {
  const at::Tensor bias = at::zeros({1, 1, 20, 1});
  bias.select(2, 7).fill_(-INFINITY);
  for (const LocalAttention& attention : {dense_attention(), flash_attention()}) {
    const Tensors results = run_local(attention, {{1, 20, 2}, at::kFloat, {.bias = bias}});
    EXPECT_FALSE(results.front().select(1, 7).any().item<bool>());
    for (const at::Tensor& result : results) EXPECT_TRUE(result.isfinite().all().item<bool>());
  }
}

TEST_F(Local, KeepsGradientsRightUnderAHugeFiniteBiasOnWholeRows) {
  const at::Tensor bias = at::zeros({1, 1, 64, 64});
  bias.select(2, 3).fill_(-1e30);
  bias.select(2, 9).fill_(std::numeric_limits<float>::lowest());
  const Case problem({1, 64, 2}, at::kFloat, {.bias = bias});
  Expected(problem).check(run_local(flash_attention(), problem));
}

TEST_F(Local, TakesNoTokensAndNoSamples) {
  for (const LocalAttention& attention : {dense_attention(), flash_attention()}) {
    for (const Shape& shape : {Shape{2, 0, 2, 1}, Shape{0, 5, 2, 1}}) {
      const Case problem(shape, at::kBFloat16, {.sparsity = SparsityConfig{}});
      const Tensors results = run_local(attention, problem);
      EXPECT_EQ(results[0].sizes(), problem.q.sizes());
      EXPECT_EQ(results[2].sizes(), problem.k.sizes());
    }
  }
}

TEST_F(Local, TakesNoQueriesOrNoKeys) {
  for (const LocalAttention& attention : {dense_attention(), flash_attention()}) {
    for (const Shape& shape : {Shape{2, 0, 2, 1, 8, 5, 4}, Shape{2, 5, 2, 1, 8, 0, 4}}) {
      for (const at::Tensor& sinks : {at::Tensor(), at::ones({2})}) {
        const Case problem = Case(shape, at::kFloat, {.causal = true, .sinks = sinks}).with_lse();
        SCOPED_TRACE(problem.describe());
        Expected(problem).check(run_local(attention, problem));
      }
    }
  }
}

// With literal counts, so that the reference is not the only witness.
TEST_F(Local, EndsTheQueriesAndTheKeysTogether) {
  const auto keys_seen = [](int64_t queries, int64_t keys, const AttentionOptions& options) {
    const at::Tensor k = at::zeros({1, keys, 1, 8}, at::kDouble);
    const at::Tensor lse =
        flash_attention().forward_with_lse(k.new_zeros({1, queries, 1, 8}), k, k, options).lse;
    const at::Tensor counts = lse.exp().round().to(at::kLong);
    return std::vector(counts.const_data_ptr<int64_t>(),
                       counts.const_data_ptr<int64_t>() + queries);
  };
  using Counts = std::vector<int64_t>;
  EXPECT_EQ(keys_seen(2, 5, {.causal = true}), (Counts{4, 5}));
  EXPECT_EQ(keys_seen(5, 2, {.causal = true}), (Counts{0, 0, 0, 1, 2}));
  EXPECT_EQ(keys_seen(5, 3, {.window_sides = WindowSides{0, 1}}), (Counts{0, 1, 2, 2, 1}));
  EXPECT_EQ(keys_seen(2, 5, {.window_sides = WindowSides{3, -1}}), (Counts{5, 4}));
  EXPECT_EQ(keys_seen(5, 2, {.window_sides = WindowSides{-1, 3}}), (Counts{1, 2, 2, 2, 2}));
  EXPECT_EQ(keys_seen(2, 5, {.window_sides = WindowSides{INT64_MAX, INT64_MAX}}), (Counts{5, 5}));
}

TEST_F(Local, IgnoresTheGradientOfTheLogSumExpOfAQueryWithNoKey) {
  const Case problem = Case({1, 40, 2, 1, 8, 25}, at::kFloat, {.causal = true}).with_lse();
  const Expected expected(problem);
  problem.grad_lse.slice(2, 0, 15).fill_(NAN);
  for (const LocalAttention& attention : {dense_attention(), flash_attention()}) {
    expected.check(run_local(attention, problem));
  }
}

TEST_F(Local, DifferentiatesTheLogSumExpAlone) {
  const Case problem = Case({1, 40, 2}, at::kFloat).with_lse();
  problem.grad_out.zero_();
  const Tensors qkv{leaf(problem.q), leaf(problem.k), leaf(problem.v)};
  const auto [out, lse] = flash_attention().forward_with_lse(qkv[0], qkv[1], qkv[2]);
  lse.backward(problem.grad_lse.to(device()));
  Expected(problem).check({out, qkv[0].grad(), qkv[1].grad(), qkv[2].grad(), lse});
}

TEST_F(Local, TakesAnyStridesAndAGradientThatIsBroadcast) {
  Case problem({2, 140, 2, 2, 32}, at::kBFloat16, {.causal = true});
  problem.grad_out.fill_(1);
  for (const at::Tensor& q : {problem.q, problem.q.mT().contiguous().mT(),
                              problem.q.transpose(1, 2).contiguous().transpose(1, 2)}) {
    for (const Kernel kernel :
         {Kernel::kAuto, device().is_cuda() ? Kernel::kPortable : Kernel::kTiled}) {
      const Tensors qkv{leaf(q), leaf(problem.k), leaf(problem.v)};
      const at::Tensor out =
          flash_attention()(qkv[0], qkv[1], qkv[2], {.causal = true, .kernel = kernel});
      out.sum().backward();
      Expected(problem).check({out, qkv[0].grad(), qkv[1].grad(), qkv[2].grad()});
    }
  }
}

TEST_F(Local, RunsInInferenceMode) {
  const Case problem({1, 200, 2, 1, 64}, at::kBFloat16, {.causal = true});
  const at::Tensor trained = run_local(flash_attention(), problem).front();
  const c10::InferenceMode inference;
  EXPECT_TRUE(trained.equal(flash_attention()(problem.q.to(device()), problem.k.to(device()),
                                              problem.v.to(device()), problem.options)));
}

TEST_F(Local, ACallsOptionsComeBeforeTheDefaults) {
  const LocalAttention attention = flash_attention().with_defaults({.causal = true, .window = 9});
  Case problem({1, 40, 2}, at::kFloat, {.causal = false});
  const Tensors results = run_local(attention, problem);
  problem.options.window = 9;
  Expected(problem).check(results);
}

TEST_F(Local, AWindowInEitherFormReplacesADefaultInEitherForm) {
  const std::vector<AttentionOptions> windows{
      {.window = 9}, {.window_sides = WindowSides{20, 2}}, {.window_sides = WindowSides{}}};
  for (const AttentionOptions& defaults : windows) {
    for (const AttentionOptions& options : windows) {
      const Case problem({1, 40, 2}, at::kFloat, options);
      Expected(problem).check(run_local(flash_attention().with_defaults(defaults), problem));
    }
  }
}

TEST_F(Local, PicksTheFastestKernelThatHonoursTheOptions) {
  if (!device().is_cuda()) GTEST_SKIP() << "needs a GPU";
  const at::Tensor x = at::zeros({1, 256, 2, 64}, at::device(device()).dtype(at::kBFloat16));
  const auto expect_kernel = [&](const at::Tensor& q, const AttentionOptions& options,
                                 const char* part) {
    const std::string text = flash_attention().explain(q, q, q, options);
    EXPECT_NE(text.find(part), std::string::npos) << text;
  };
  expect_kernel(x, {.window = 9},
                is_hopper() ? "on the hopper kernel" : "on the flash_attention kernel");
  const char* own = is_hopper() ? "on the hopper kernel" : "on the portable kernel";
  const at::Tensor wide = x.repeat({1, 1, 1, 4});
  const at::Tensor per_head = x.new_ones({2});
  for (const AttentionOptions& options :
       std::vector<AttentionOptions>{{.sparsity = SparsityConfig{}},
                                     {.dropout = 0.1},
                                     {.softcap = 30},
                                     {.alibi_slopes = per_head},
                                     {.sinks = per_head},
                                     {.deterministic = true}}) {
    expect_kernel(x, options, own);
    expect_kernel(wide, options, own);
  }
  const at::Tensor bias = x.new_zeros({1, 1, 1, 1});
  expect_kernel(x, {.dropout = 0.1, .bias = bias}, own);
  expect_kernel(wide, {.bias = bias}, "on the portable kernel");
  expect_kernel(x, {.bias = bias, .alibi_slopes = per_head}, "on the portable kernel");
  expect_kernel(x, {.bias = bias, .softcap = 30}, "portable takes no bias with a softcap");
  expect_kernel(x, {.bias = bias, .sinks = per_head}, "on the tiled kernel");
  expect_kernel(x, {.bias = bias, .deterministic = true}, "on the tiled kernel");
  expect_kernel(x, {.bias = bias.to(at::kDouble)}, "on the tiled kernel");
  expect_kernel(x.repeat({1, 1, 1, 8}), {.softcap = 30}, "on the tiled kernel");
  expect_kernel(x.to(at::kFloat), {}, "on the tiled kernel");
  expect_error([&] { flash_attention()(x, x, x, {.dropout = 0.1, .kernel = Kernel::kCudnn}); },
               {"cudnn", "dropout"});
  if (!is_hopper()) return;
  const at::Tensor few_waves = x.repeat({1, 5, 4, 1});
  expect_kernel(few_waves, {.causal = true}, "on the cudnn kernel");
  expect_kernel(few_waves, {.deterministic = true}, own);
  expect_kernel(few_waves, {.precision = ProductPrecision::kEightBit}, own);
  expect_kernel(few_waves.narrow(1, 0, 1279), {}, own);
  expect_kernel(few_waves.repeat({8, 1, 1, 1}), {}, own);
}

TEST_F(Local, NamesTheDeviceThatAGpuKernelCannotServe) {
  const at::Tensor x = at::zeros({1, 32, 2, 16}, at::kBFloat16);
  expect_error([&] { flash_attention()(x, x, x, {.kernel = Kernel::kPortable}); },
               {"portable", "cpu"});
  EXPECT_EQ(flash_attention().explain(x, x, x), "flash on the tiled kernel");
}

TEST_F(Local, RefusesBadTensorsWithTheirShapes) {
  const at::Tensor x = at::zeros({2, 32, 4, 16}, device());
  const auto refused = [&](const at::Tensor& k, std::initializer_list<std::string_view> parts) {
    expect_error([&] { flash_attention()(x, k, k); }, parts);
  };
  refused({}, {"undefined"});
  refused(x[0], {"four dimensions", "[32, 4, 16]"});
  refused(x.to(at::kHalf), {"one type", "Half"});
  refused(x.narrow(2, 0, 3), {"3 KV heads", "4 query heads"});
  expect_error([&] { flash_attention()(x, x, x.narrow(1, 0, 9)); }, {"k and v", "[2, 9, 4, 16]"});
  expect_error([&] { flash_attention()(x, x, x.narrow(3, 0, 0)); }, {"at least 1"});
  refused(x.narrow(3, 0, 8), {"head dim", "[2, 32, 4, 8]"});
  expect_error([&] { flash_attention()(x, x, x, {}, {4, 1, 1, 0, 32, {{0, 32}}, {{0, 32}}}); },
               {"4 heads from head 1"});
  expect_error([&] { flash_attention()(x, x, x, {}, {4, 0, 1, 0, 32, {{1, 32}}, {{0, 32}}}); },
               {"within 32 tokens"});
}

TEST_F(Local, RefusesOptionsThatItCannotHonour) {
  const at::Tensor x = at::zeros({2, 32, 4, 16}, device());
  const auto refused = [&](const AttentionOptions& options,
                           std::initializer_list<std::string_view> parts) {
    for (const LocalAttention& attention : {dense_attention(), flash_attention()}) {
      expect_error([&] { attention(x, x, x, on_device(options)); }, parts);
    }
  };
  refused({.scale = NAN}, {"scale"});
  refused({.window = 0}, {"window"});
  refused({.window_sides = WindowSides{3, -2}}, {"each side", "(3, -2)"});
  refused({.window = 3, .window_sides = WindowSides{3, 0}}, {"not both"});
  refused({.dropout = 1.0}, {"dropout"});
  refused({.layout = BlockLayout::from_config({}, 8, 32)}, {"8 heads", "has 4"});
  refused({.layout = BlockLayout::from_config({}, 4, 64)}, {"64 tokens", "32"});
  refused({.key_mask = at::ones({2, 32})}, {"key_mask", "bool"});
  refused({.document_ids = at::ones({2, 16}, at::kLong)}, {"document_ids", "[2, 32]", "[2, 16]"});
  refused({.bias = at::ones({2, 3, 32, 32})}, {"bias", "[2, 4, 32, 32]"});
  refused({.softcap = 0}, {"softcap", "unset"});
  refused({.softcap = NAN}, {"softcap"});
  refused({.alibi_slopes = at::ones({2})}, {"alibi_slopes", "[4]", "[2]"});
  refused({.alibi_slopes = at::ones({1, 4})}, {"alibi_slopes", "[4] or [2, 4]", "[1, 4]"});
  refused({.alibi_slopes = at::ones({4}).requires_grad_()}, {"alibi_slopes", "no gradient"});
  refused({.sinks = at::ones({4, 1})}, {"sinks", "[4]", "[4, 1]"});
  expect_error([&] { dense_attention()(x, x, x, {.deterministic = true}); },
               {"dense", "deterministic"});
  refused({.extras = {{"softcap", 30.0}}}, {"softcap"});
  expect_error([&] { block_sparse_attention()(x, x, x); }, {"needs a layout"});
  expect_error([&] { dense_attention()(x, x, x, {.kernel = Kernel::kTiled}); }, {"dense", "tiled"});
}

TEST_F(Local, RefusesMasksThatMeanNothingForTwoLengths) {
  const at::Tensor q = at::zeros({1, 32, 2, 16});
  const at::Tensor k = at::zeros({1, 48, 2, 16});
  for (const AttentionOptions& options :
       std::vector<AttentionOptions>{{.document_ids = at::zeros({1, 48}, at::kLong)},
                                     {.sparsity = SparsityConfig{}},
                                     {.layout = BlockLayout::from_config({}, 2, 48)}}) {
    expect_error([&] { flash_attention()(q, k, k, options); },
                 {"as many queries as keys", "32 queries and 48 keys"});
  }
}

TEST_F(Local, RefusesASecondDerivative) {
  const at::Tensor x = leaf(at::ones({1, 4, 1, 8}));
  const at::Tensor loss = flash_attention()(x, x, x).sum();
  expect_error([&] { loss.backward({}, std::nullopt, /*create_graph=*/true); }, {"create_graph"});
}

TEST_F(Local, ALayoutSurvivesTheWayThroughATensor) {
  const BlockLayout layout = BlockLayout::from_config(
      {.mode = SparsityMode::kBigBird, .different_layout_per_head = true, .num_random_blocks = 2},
      3, 500);
  const at::Tensor blocks = layout.to_dense();
  const BlockLayout again = BlockLayout::from_dense(blocks.to(device(), at::kLong), 16, 500);
  EXPECT_TRUE(again.to_dense().equal(blocks));
  EXPECT_EQ(again.seq_len(), 500);
  EXPECT_DOUBLE_EQ(again.density(), blocks.to(at::kDouble).mean().item<double>());
  expect_error([&] { BlockLayout::from_dense(blocks, 24); }, {"multiple of 16", "24"});
  expect_error([&] { BlockLayout::from_dense(blocks, 16, 400); }, {"25 blocks", "32"});
}

}  // namespace
}  // namespace seqweave::test
