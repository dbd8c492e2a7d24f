// Masks that are new in each call: spans, selections and TopK, against float64.
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include "seqweave/experimental/backend.h"
#include "src/layer/layer.h"
#include "tests/mpi/harness.h"
#include "tests/mpi/random_masks.h"

namespace seqweave::test {
namespace {

/// On a GPU, one that the fused kernels take.
at::ScalarType fast_type() {
  return device().is_cuda() ? at::kBFloat16 : at::kFloat;
}

using Selections = OneRank;

TEST_F(Selections, MatchFloat64OnEachAttentionThatTakesThem) {
  Random random(130);
  for (int trial = 0; trial < 150; ++trial) {
    const int64_t kv_heads = random.between(1, 2);
    const int length = trial % 10 == 0 ? random.between(600, 900) : random.between(1, 200);
    const Shape shape = varied(
        random, {random.between(1, 2), length, kv_heads * random.between(1, 2), kv_heads, 8});
    const auto [problem, call] = random_case(random, shape, random.pick({at::kFloat, at::kDouble}));
    SCOPED_TRACE(fmt::format("trial {}: {}", trial, problem.describe()));
    const Expected expected(problem);
    Case called = problem;
    called.options = call;
    expected.check(run_local(dense_attention(), called));
    called.options.kernel = Kernel::kTiled;
    called.options.deterministic = trial % 3 == 0;
    expected.check(run_local(flash_attention(), called));
  }
}

TEST_F(Selections, KeepSixteenBitInputsWithinTheirBound) {
  Random random(131);
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    Case problem({2, 300, 4, 2}, type, {.causal = true});
    problem.options.seen_by = random_spans(random, problem.shape);
    Case called = problem;
    called.options.top_k = TopK{4, 1, 16};
    problem.options.selection = plain_choice(problem, TopK{4, 1, 16});
    Expected(problem).check(run_local(flash_attention(), called));
  }
}

TEST_F(Selections, KeepTheBestOfManyBlocks) {
  for (const TopK& rule : {TopK{37, 1, 16}, TopK{100, 16, 16}, TopK{500, 16, 16}}) {
    Case problem({1, 70, 2, 1, 40, 2500}, at::kFloat);
    Case called = problem;
    called.options.top_k = rule;
    problem.options.selection = plain_choice(problem, rule);
    Expected(problem).check(run_local(flash_attention(), called));
  }
}

// A GPU settles most rows with 16-bit products. Here the keys differ so little that those cannot
// settle some rows, or any.
TEST_F(Selections, ChooseAlikeInEveryTypeAmongCloseScores) {
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    for (const int64_t dim : {40, 128}) {
      for (const double spread : {1.0, 0.004, 0.0}) {
        SCOPED_TRACE(fmt::format("dim {}, spread {}", dim, spread));
        Case problem({2, 140, 2, 1, dim, 700}, type, {.causal = true, .top_k = TopK{5, 1, 16}});
        problem.k = problem.k.mul(spread).add(problem.v.narrow(1, 0, 1));
        Case wide = problem;
        for (at::Tensor* x : {&wide.q, &wide.k, &wide.v, &wide.grad_out}) *x = x->to(at::kFloat);
        const at::Tensor out = run_local(flash_attention(), problem)[0].to(at::kFloat);
        const at::Tensor expected = run_local(flash_attention(), wide)[0];
        // One wrong block moves a row by 0.1 or more.
        EXPECT_LT(out.sub(expected).abs().max().item<float>(), 0.02);
      }
    }
  }
}

TEST(SelectionsOnMeshes, MatchFloat64) {
  if (world_size() == 1) GTEST_SKIP() << "needs several ranks";
  const AttentionFunction hand_on = [](auto&&... arguments) {
    return flash_attention()(arguments...);
  };
  const LocalAttention plug_in("plug-in", hand_on,
                               {.softcap = true,
                                .alibi_slopes = true,
                                .sinks = true,
                                .options = {"window_sides", "seen_by", "selection",
                                            "unequal_lengths", "value_dim", "sample_slopes"}});
  Random random(132);
  for (const auto& [sequence, model] : mesh_sizes()) {
    for (int trial = 0; trial < (world_size() > 4 ? 8 : 30); ++trial) {
      SCOPED_TRACE(trial);
      int ring = random.between(1, sequence);
      while (sequence % ring != 0) --ring;
      const Mesh on = with_ring(mesh(sequence, model), ring);
      const int kv_heads = random.between(1, 3);
      const int heads = kv_heads * model * random.between(sequence / ring, sequence / ring + 1);
      const int length = random.one_in(8) ? random.between(1, sequence) : random.between(20, 130);
      const Shape shape = varied(random, {on.data().size(), length, heads, kv_heads, 8});
      const auto [problem, call] =
          random_case(random, shape, random.pick({fast_type(), at::kDouble, fast_type()}));
      Split split = random_split(random, sequence, problem.shape);
      if (random.one_in(2)) split.balanced_for = ring;
      split.head_chunks = random.between(1, 3);
      split.shards_selection =
          call.selection && call.selection->query_block == 1 && !random.one_in(4);
      const LocalAttention function = problem.grad_lse.defined() ? dense_attention() : plug_in;
      check_distributed(on, ring == 1 && random.one_in(3) ? function : flash_attention(), problem,
                        split, call);
    }
  }
}

/// The output of the whole sequence.
at::Tensor attend_on(const Mesh& on, const Case& problem) {
  const Sharding sharding = Sharding::from_length(on, problem.shape.length);
  Tensors qkv{problem.q, problem.k, problem.v};
  for (at::Tensor& x : qkv) x = sharding.shard(x).to(device());
  const detail::Layer layer(on, problem.shape.heads, problem.shape.kv_heads, false,
                            flash_attention());
  return gather_sequence(on, layer.forward(qkv, on_device(problem.options), &sharding, true),
                         sharding);
}

TEST(SelectionsOnMeshes, HaveTheBitsOfOneRankInDeterministicMode) {
  Random random(133);
  for (int trial = 0; trial < 6; ++trial) {
    Case problem({1, 700, int64_t{2} * world_size(), 2}, fast_type(), {.deterministic = true});
    if (trial % 3 == 0) problem.options.seen_by = random_spans(random, problem.shape);
    if (trial % 3 == 1) problem.options.selection = random_selection(random, problem.shape);
    if (trial % 3 == 2) problem.options.top_k = TopK{5, trial == 2 ? 1 : 16, 64};
    EXPECT_TRUE(
        attend_on(with_ring(mesh(world_size()), 1), problem).equal(attend_on(mesh(1), problem)))
        << trial;
  }
}

TEST(SelectionsOnMeshes, BreakTiesTowardsEarlierBlocks) {
  Case problem({1, 200, world_size()}, at::kFloat, {.causal = true, .top_k = TopK{3, 1, 16}});
  problem.k = problem.k.narrow(1, 0, 1).expand_as(problem.k);
  const at::Tensor indices =
      drawn({1, 1, 200, 3}, [](int64_t n) { return n % 3 == 2 ? n / 3 / 16 : n % 3; });
  const at::Tensor right = dense_attention()(
      problem.q, problem.k, problem.v, {.causal = true, .selection = Selection{indices, 1, 16}});
  for (const int ring : {1, world_size()}) {
    EXPECT_LT(distance(attend_on(with_ring(mesh(world_size()), ring), problem), right), 1e-5);
  }
}

TEST(SelectionsOnMeshes, NeverLookAheadUnderACausalMask) {
  const Mesh on = with_ring(mesh(world_size()), world_size());
  Case problem({1, 150, 2}, fast_type(), {.causal = true, .top_k = TopK{2, 1, 16}});
  at::Tensor before = attend_on(on, problem);
  for (const int64_t token : {149, 96, 95, 70, 33}) {
    for (const at::Tensor& x : {problem.q, problem.k, problem.v}) x.select(1, token).mul_(-50);
    const at::Tensor after = attend_on(on, problem);
    EXPECT_TRUE(after.narrow(1, 0, token).equal(before.narrow(1, 0, token))) << token;
    EXPECT_GT(distance(after, before), 1);
    before = after;
  }
}

TEST(SelectionsOnMeshes, WithTheWrongRowsOnOneRankFailOnAll) {
  const detail::Layer layer(mesh(world_size()), world_size(), world_size(), false,
                            flash_attention());
  const at::Tensor x = at::zeros({1, 8, world_size(), 16}, device());
  const at::Tensor indices = x.new_zeros({1, 1, world_rank() == 0 ? 7 : 8, 2}, at::kInt);
  expect_error(
      [&] {
        static_cast<void>(layer.forward({x, x, x}, {.selection = Selection{indices, 1, 16, true}},
                                        nullptr, true));
      },
      {"a row for each token of q", "[1, 1, 7, 2]"});
}

TEST_F(Selections, RefuseWhatHasNoMeaning) {
  const at::Tensor x = at::zeros({2, 40, 4, 16});
  const auto refused = [&](const AttentionOptions& options,
                           std::initializer_list<std::string_view> parts) {
    expect_error([&] { flash_attention()(x, x, x, options); }, parts);
  };
  const auto zeros = [](at::IntArrayRef sizes) { return at::zeros(sizes, at::kInt); };
  refused({.seen_by = zeros({2, 40, 3, 2})}, {"seen_by", "[2 or 1, 40, 1 or 2, 2]"});
  refused({.seen_by = zeros({2, 20, 1, 2})}, {"seen_by", "whole sequence"});
  refused({.seen_by = at::zeros({2, 40, 1, 2})}, {"seen_by", "integer"});
  refused({.selection = Selection{zeros({2, 2, 3, 1}), 16, 16}}, {"[2, 1 or 4, 3, k]"});
  refused({.selection = Selection{zeros({2, 4, 2, 1}), 16, 16}}, {"40 queries in blocks of 16"});
  refused({.selection = Selection{{}, 16, 16}}, {"indices", "undefined"});
  refused({.selection = Selection{zeros({2, 4, 5, 1}), 8, 16}}, {"query_block", "got 8"});
  refused({.selection = Selection{zeros({2, 4, 40, 1}), 1, 1}}, {"key_block", "got 1"});
  refused({.selection = Selection{zeros({2, 4, 3, 1}), 16, 16, true}},
          {"sharded", "query_block of 1"});
  refused({.selection = Selection{zeros({2, 4, 40, 1})}, .top_k = TopK{1}}, {"not both"});
  refused({.top_k = TopK{0}}, {"at least 1 block"});
  refused({.causal = true, .top_k = TopK{2, 16, 16}}, {"look ahead"});
  refused({.window_sides = WindowSides{9, 0}, .top_k = TopK{2, 16, 16}}, {"look ahead"});
  refused({.top_k = TopK{1, 32, 16}}, {"own positions", "up to 2"});
  expect_error(
      [&] {
        flash_attention()(x, x, x, {.top_k = TopK{1}}, {4, 0, 1, 0, 80, {{0, 40}}, {{0, 40}}});
      },
      {"whole sequences"});
}

TEST_F(Selections, InOneFormReplaceADefaultInTheOther) {
  const Case problem({1, 64, 2}, at::kFloat,
                     {.selection = Selection{at::ones({1, 1, 4, 1}, at::kInt), 16, 16}});
  Expected(problem).check(run_local(flash_attention().with_defaults({.top_k = TopK{1}}), problem));
}

}  // namespace
}  // namespace seqweave::test
