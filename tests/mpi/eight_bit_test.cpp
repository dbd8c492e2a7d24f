// The Hopper forward with 8-bit products, against float64.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

#include <cmath>
#include <utility>

#include "seqweave/distributed_attention.h"
#include "tests/mpi/harness.h"
#include "tests/mpi/poison.h"

namespace seqweave::test {
namespace {

/// Rounding the weights and the values to E4M3 gives 0.035 on Gaussian inputs.
constexpr double kGaussianError = 0.04;
/// Small problems scatter around that, and single rows more so.
constexpr double kSmallProblemError = 0.05;
constexpr double kRowError = 0.15;
constexpr double kLseError = 0.15;

AttentionOptions in_eight_bits(const AttentionOptions& options) {
  AttentionOptions call = on_device(options);
  call.precision = ProductPrecision::kEightBit;
  return call;
}

AttentionResult attend(const Case& problem) {
  const at::NoGradGuard inference;
  AttentionOptions options = in_eight_bits(problem.options);
  const auto poison = poison_new_memory(options);
  return flash_attention().forward_with_lse(problem.q.to(device()), problem.k.to(device()),
                                            problem.v.to(device()), options);
}

AttentionResult exact(const Case& problem) {
  const Tensors results = plain_attention(problem.with_lse(), at::kDouble, device());
  return {results[0], results[4]};
}

/// Checks each row, so one with no key must be exact. Returns the relative error of all together.
double error_of(const AttentionResult& actual, const AttentionResult& expected) {
  const at::Tensor difference = actual.out.to(at::kCPU, at::kDouble).sub(expected.out);
  const at::Tensor row_errors = difference.norm(2, -1);
  const at::Tensor row_sizes = expected.out.norm(2, -1);
  // A sink can leave a row too small for float16.
  const at::Tensor underflow = row_sizes.sign().mul(1e-6);
  EXPECT_TRUE(row_errors.le(row_sizes.mul(kRowError).add(underflow)).all().item<bool>())
      << "a row is off by " << row_errors.div(row_sizes.add(1e-300)).max().item<double>();
  const at::Tensor lse = actual.lse.to(at::kCPU, at::kDouble);
  EXPECT_TRUE(lse.allclose(expected.lse, 0, kLseError))
      << lse.sub(expected.lse).nan_to_num().abs().max().item<double>();
  return difference.norm().item<double>() / (expected.out.norm().item<double>() + 1e-300);
}

double error_of(const Case& problem) {
  SCOPED_TRACE(problem.describe());
  return error_of(attend(problem), exact(problem));
}

/// Gives each KV head's columns a large offset, and a few of them eight times the spread.
Case with_odd_keys(Case problem, double outlier = 8) {
  const Shape& shape = problem.shape;
  const at::Tensor offsets =
      at::randn({shape.batch, 1, shape.kv_heads, shape.dim}, at::detail::createCPUGenerator(5));
  const at::Tensor spread = at::arange(shape.dim).remainder(32).eq(5).mul(outlier - 1).add(1);
  problem.k = problem.k.mul(spread).add(offsets.mul(10)).to(problem.type);
  return problem;
}

/// With any masks that have 8-bit products, and keys whose offsets the log-sum-exp must get back.
Case random_case(Random& random, Shape shape) {
  shape = varied(random, shape);
  shape.dim = random.pick({40, 64, 64, 100, 128, 128});
  shape.value_dim = random.one_in(3) ? random.pick({44, 64, 128}) : shape.dim;
  Case problem = Case::random(random, shape, random.pick({at::kBFloat16, at::kHalf}));
  AttentionOptions& options = problem.options;
  options.softcap = options.dropout = std::nullopt;
  options.alibi_slopes = options.bias = options.dropout_seed = options.document_ids = at::Tensor();
  const at::Generator generator = at::detail::createCPUGenerator(random.between(0, 1000));
  const int64_t batch = problem.shape.batch;
  if (!options.layout && !options.sparsity && random.one_in(2)) {
    const int64_t block = random.pick({16, 64, 128});
    const at::Tensor indices =
        at::randint(-1, shape.keys / block + 1,
                    {batch, shape.heads, (shape.length - 1) / block + 1, 5}, generator);
    options.selection = Selection{indices.to(at::kInt), block, block};
  }
  if (random.one_in(6)) {
    options.seen_by = at::randint(shape.length + 1, {1, shape.keys, 2, 2}, generator).to(at::kInt);
  }
  return with_odd_keys(problem, 1);
}

class EightBits : public OneRank {
 protected:
  void SetUp() override {
    OneRank::SetUp();
    if (!IsSkipped() && !is_hopper()) GTEST_SKIP() << "needs a Hopper GPU";
  }
};

TEST_F(EightBits, KeepTheirBoundWithOddKeysAndManyKeys) {
  for (const int64_t dim : {64, 128}) {
    const Case gaussian({1, 1024, 2, 2, dim}, at::kBFloat16);
    const double error = error_of(gaussian);
    EXPECT_LT(error, kGaussianError);
    EXPECT_GT(error, 0.01) << "the 16-bit kernel ran";
    EXPECT_LT(error_of(Case({1, 32, 1, 1, dim, 128 << 10}, at::kBFloat16)), 1.5 * error);
    // The mean of so many keys is taken from a sample.
    const Case odd = with_odd_keys({{1, 256, 2, 2, dim, 5000}, at::kBFloat16});
    const at::Tensor expected = exact(odd).out;
    EXPECT_LT(attend(odd).out.cpu().sub(expected).norm().div(expected.norm()).item<double>(),
              1.5 * error);
  }
}

TEST_F(EightBits, LetTheErrorsOfValuesCancelUnderEvenWeights) {
  Case even({1, 16, 4, 4, 128, 1024}, at::kBFloat16);
  even.q.zero_();
  // Rounding each to the nearest gives 0.026.
  EXPECT_LT(error_of(even), 0.02);
}

TEST_F(EightBits, MatchFloat64UnderAnyMask) {
  Random random(160);
  for (int trial = 0; trial < 60; ++trial) {
    SCOPED_TRACE(fmt::format("trial {}", trial));
    const int64_t kv_heads = random.between(1, 2);
    const int length = trial % 5 == 0 ? random.between(700, 1300) : random.between(1, 400);
    const Shape shape{random.between(1, 2), length, kv_heads * random.between(1, 3), kv_heads};
    EXPECT_LT(error_of(random_case(random, shape)), kSmallProblemError);
  }
}

TEST_F(EightBits, ServeManyItemsAndSplitOnes) {
  for (const int64_t dim : {64, 128}) {
    for (const Shape& shape : {Shape{3, 150, 120, 40, dim}, Shape{1, 37, 2, 1, dim, 9001}}) {
      EXPECT_LT(error_of(Case(shape, at::kHalf, {.causal = true})), kGaussianError);
    }
    // More queries than keys, so the first rows are empty.
    EXPECT_LT(error_of(Case({1, 701, 2, 1, dim, 333}, at::kHalf, {.causal = true})),
              kGaussianError);
  }
}

TEST_F(EightBits, SeeTheBlocksThatTopKChooses) {
  Case problem({1, 2000, 2, 1, 128}, at::kBFloat16, {.top_k = TopK{4, 128, 128}});
  const auto [out, lse] = flash_attention().forward_with_lse(
      problem.q.to(device()), problem.k.to(device()), problem.v.to(device()), problem.options);
  EXPECT_LT(error_of(attend(problem), {out.cpu().to(at::kDouble), lse.cpu().to(at::kDouble)}),
            kGaussianError);
}

TEST_F(EightBits, TakeAnyMagnitudes) {
  Case problem({1, 500, 2, 2, 128}, at::kBFloat16);
  problem.q.mul_(0x1p50);
  problem.k.mul_(0x1p-50);
  problem.v.mul_(at::arange(-64, 64).exp2());
  AttentionResult actual = attend(problem);
  AttentionResult expected = exact(problem);
  for (at::Tensor* out : {&actual.out, &expected.out})
    *out = out->cpu().mul(at::arange(64, -64, -1).exp2());
  EXPECT_LT(error_of(actual, expected), kGaussianError);

  for (const auto input : {&Case::q, &Case::k, &Case::v}) {
    Case zeros({1, 300, 1, 1, 64}, at::kHalf, {.causal = true});
    (zeros.*input).zero_();
    EXPECT_LT(error_of(zeros), kGaussianError);
  }

  // Each query's own key has all the weight, with a score of 10^13.
  Case sharp({1, 500, 1, 1, 128}, at::kBFloat16);
  sharp.q = sharp.k.mul_(0x1p20);
  EXPECT_LT(attend(sharp).out.cpu().sub(sharp.v).norm().div(sharp.v.norm()).item<double>(),
            kGaussianError);
}

TEST_F(EightBits, KeepTheWeightsBesideASink) {
  // The first key takes nearly all the weight and has no value, so the output comes from the rest.
  Case problem({1, 64, 1, 1, 128, 8192}, at::kBFloat16);
  problem.q.select(3, 0).fill_(4);
  problem.k.select(1, 0).zero_().select(2, 0).fill_(50);
  problem.v.select(1, 0).zero_();
  const at::Tensor expected = exact(problem).out;
  // The 127 keys in its step may be lost, which costs the root of their share.
  EXPECT_LT(attend(problem).out.cpu().sub(expected).norm().div(expected.norm()).item<double>(),
            0.2);
}

TEST_F(EightBits, IgnoreWhatPaddingHolds) {
  Case problem({2, 333, 2, 1, 128}, at::kBFloat16);
  problem.options.key_mask = at::arange(666).remainder(100).lt(70).view({2, 333});
  const AttentionResult clean = attend(problem);
  const at::Tensor padding = problem.options.key_mask.logical_not().view({2, 333, 1, 1});
  for (const double value : {double{NAN}, HUGE_VAL, 1e30}) {
    problem.k.masked_fill_(padding, value);
    problem.v.masked_fill_(padding, value);
    const AttentionResult dirty = attend(problem);
    EXPECT_TRUE(dirty.out.equal(clean.out) && dirty.lse.equal(clean.lse)) << value;
  }
}

TEST_F(EightBits, LeaveTheRowsThatDoNotSeeAWildQueryOrKey) {
  constexpr int64_t kWild = 290;
  for (const auto input : {&Case::q, &Case::k, &Case::v}) {
    for (const double value : {double{NAN}, -HUGE_VAL, 1e15}) {
      SCOPED_TRACE(value);
      Case problem({1, 400, 1, 1, 128}, at::kBFloat16, {.causal = true});
      const AttentionResult expected = exact(problem);
      (problem.*input)[0][kWild][0][3] = value;
      const AttentionResult actual = attend(problem);
      EXPECT_EQ(actual.out[0][kWild].isfinite().all().item<bool>(), std::isfinite(value));
      // A column of the values has one scale.
      if (input == &Case::v) continue;
      const auto earlier = [](const AttentionResult& all) {
        return AttentionResult{all.out.narrow(1, 0, kWild), all.lse.narrow(2, 0, kWild)};
      };
      EXPECT_LT(error_of(earlier(actual), earlier(expected)), kGaussianError);
    }
  }
}

TEST_F(EightBits, KeepTheirBoundWithDocumentsWhoseKeysLieFarApart) {
  Case problem({1, 1024, 2, 2, 128}, at::kHalf);
  const at::Tensor ids = at::arange(1024).ge(500).to(at::kLong);
  problem.options.document_ids = ids.unsqueeze(0);
  problem.k.add_(ids.mul(100).view({1, -1, 1, 1}));
  EXPECT_LT(error_of(problem), kGaussianError);
}

TEST_F(EightBits, GiveAHeadTheSameBitsBesideAnyOthers) {
  Case problem = with_odd_keys({{2, 1500, 6, 3, 128}, at::kBFloat16, {.deterministic = true}});
  const at::Tensor all = attend(problem).out;
  problem.q = problem.q.narrow(0, 1, 1).narrow(2, 5, 1);
  problem.k = problem.k.narrow(0, 1, 1).narrow(2, 2, 1);
  problem.v = problem.v.narrow(0, 1, 1).narrow(2, 2, 1);
  EXPECT_TRUE(attend(problem).out.equal(all.narrow(0, 1, 1).narrow(2, 5, 1)));
}

TEST_F(EightBits, GiveWayToSixteenAndSaySo) {
  const auto expect = [](const Case& problem, const std::string& reason) {
    const at::Tensor q = problem.q.to(device());
    const AttentionOptions options = in_eight_bits(problem.options);
    const std::string text = flash_attention().explain(q, q, q, options);
    EXPECT_NE(text.find(reason), std::string::npos) << text;
    EXPECT_EQ(flash_attention()(q, q, q, options)
                  .equal(flash_attention()(q, q, q, on_device(problem.options))),
              reason != "with 8-bit products");
  };
  const Shape shape{1, 200, 2, 2, 64};
  expect({shape, at::kHalf}, "with 8-bit products");
  expect({shape, at::kHalf, {.softcap = 30}}, "no 8-bit products with softcap");
  expect({shape, at::kHalf, {.top_k = TopK{2, 1, 64}}},
         "no 8-bit products with a selection by token");
  expect({shape, at::kHalf, {.document_ids = at::arange(200).ge(70).to(at::kInt).unsqueeze(0)}},
         "no 8-bit products with document_ids");
  expect({{1, 200, 2, 2, 136}, at::kHalf}, "no 8-bit products at head dims above 128");
  expect({shape, at::kHalf, {.kernel = Kernel::kPortable}}, "portable kernel, which has no 8-bit");
}

TEST(EightBitsOnMeshes, MatchFloat64) {
  if (world_size() == 1 || !is_hopper()) GTEST_SKIP() << "needs several ranks on Hopper GPUs";
  Random random(161);
  for (int trial = 0; trial < 16; ++trial) {
    const int ranks = world_size();
    const int ring = ranks % (trial % ranks + 1) == 0 ? trial % ranks + 1 : ranks;
    const Mesh on = with_ring(mesh(ranks), ring);
    const int64_t kv_heads = random.between(1, 3);
    const int64_t group = ranks / ring / kv_heads + random.between(1, 2);
    const Case problem =
        random_case(random, {1, random.between(200, 900), kv_heads * group, kv_heads});
    const Shape& shape = problem.shape;
    SCOPED_TRACE(fmt::format("trial {}, ring {}: {}", trial, ring, problem.describe()));
    const AttentionResult expected = exact(problem);

    const at::NoGradGuard inference;
    DistributedAttention layer(on, {.num_heads = shape.heads, .num_kv_heads = shape.kv_heads});
    AttentionOptions options = in_eight_bits(problem.options);
    // A balanced sharding gives a rank two runs of tokens.
    std::optional<Sharding> sharding;
    if (shape.keys == shape.length) {
      const at::Tensor tokens = problem.q.select(3, 0).select(2, 0).to(device(), at::kLong);
      sharding =
          shard_batch(on, {.tokens = tokens, .key_mask = std::exchange(options.key_mask, {})})
              .sharding;
    }
    const auto shard = [&](const at::Tensor& whole) {
      return sharding ? sharding->shard(whole) : whole.tensor_split(ranks, 1)[world_rank()];
    };
    const at::Tensor q = shard(problem.q).to(device());
    const at::Tensor k = shard(problem.k).to(device());
    const at::Tensor v = shard(problem.v).to(device());
    const AttentionResult actual = sharding ? layer->forward_with_lse(q, k, v, options, *sharding)
                                            : layer->forward_with_lse(q, k, v, options);
    const double error = error_of(actual, {shard(expected.out), shard(expected.lse.mT()).mT()});
    EXPECT_LT(error, kSmallProblemError);
    EXPECT_TRUE(trial > 0 || error > 0.01) << "the 16-bit kernel ran";
  }
}

}  // namespace
}  // namespace seqweave::test
