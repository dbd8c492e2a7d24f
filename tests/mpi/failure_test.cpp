// A mistake on any rank gives a message on all of them, and leaves the mesh usable.
#include <ATen/ops/zeros.h>

#include <stdexcept>

#include "src/layer.h"
#include "tests/mpi/harness.h"

namespace seqweave::test {
namespace {

class Failure : public testing::Test {
 protected:
  void SetUp() override {
    if (world_size() == 1) GTEST_SKIP() << "needs several ranks";
  }

  void TearDown() override {
    if (!IsSkipped()) check_distributed(all(), flash_attention(), {{1, 9, 8}, at::kFloat});
  }

  static const Mesh& all() { return mesh(world_size()); }
  static at::Tensor shard() { return at::zeros({2, 16, 8, 16}, device()); }
  static bool is_odd_one() { return world_rank() == 1; }

  static void call(const at::Tensor& x, const AttentionOptions& options = {},
                   const LocalAttention& attention = flash_attention()) {
    static_cast<void>(
        detail::Layer(all(), 8, 8, false, attention).forward({x, x, x}, options, nullptr, true));
  }
};

TEST_F(Failure, ABadTensorOnOneRank) {
  const auto with = [](const at::Tensor& odd) {
    return [odd] { call(is_odd_one() ? odd : shard()); };
  };
  expect_error(with(shard().narrow(2, 0, 4)), {"rank 1", "q has 4 heads", "expects 8"});
  expect_error(with(shard()[0]), {"rank 1", "four dimensions"});
  expect_error(with({}), {"rank 1", "undefined"});
  expect_error(with(shard().narrow(0, 0, 1)), {"batch size", "rank 0 has 2", "rank 1 has 1"});
  expect_error(with(shard().to(at::kHalf)), {"dtype", "Float", "Half"});
  expect_error(with(shard().requires_grad_()), {"gradient"});
}

TEST_F(Failure, OptionsThatDifferOnOneRank) {
  const auto with = [](const AttentionOptions& odd) {
    return [odd] { call(shard(), is_odd_one() ? odd : AttentionOptions{}); };
  };
  expect_error(with({.causal = true}), {"causal", "rank 1 has true"});
  expect_error(with({.window = 5}), {"window", "rank 1 has 5"});
  expect_error(with({.dropout = 0.5}), {"dropout", "0.5"});
  expect_error(with({.sparsity = SparsityConfig{}}), {"layout"});
  expect_error(with({.extras = {{"a", 1}}}), {"rank 1", "extras"});
}

TEST_F(Failure, ALayoutOrMaskMadeForOneRanksShare) {
  const int64_t length = int64_t{16} * world_size();
  expect_error([&] { call(shard(), {.layout = BlockLayout::from_config({}, 4, length)}); },
               {"layout has 4 heads", "model has 8"});
  expect_error([&] { call(shard(), {.key_mask = shard().new_ones({2, 16}, at::kBool)}); },
               {"whole sequence", "[2, 16]"});
}

TEST_F(Failure, APlugInThatThrowsOrReturnsNonsenseOnOneRank) {
  const auto throwing = [](const at::Tensor& q, auto&&...) {
    if (is_odd_one()) throw std::runtime_error("out of luck");
    return q;
  };
  expect_error([&] { call(shard(), {}, throwing); }, {"rank 1", "out of luck"});
  const auto short_one = [](const at::Tensor& q, auto&&...) { return is_odd_one() ? q[0] : q; };
  expect_error([&] { call(shard(), {}, short_one); }, {"rank 1", "must return a tensor like q"});
}

TEST_F(Failure, RanksThatCallDifferentOperations) {
  expect_error(
      [] { is_odd_one() ? static_cast<void>(gather_sequence(all(), shard())) : call(shard()); },
      {"operation", "gather_sequence"});
}

TEST_F(Failure, ARankThatNeverArrives) {
  MPI_Barrier(MPI_COMM_WORLD);
  const Mesh impatient =
      Mesh::from_sequence_communicator(MPI_COMM_WORLD, {.timeout_seconds = 3}, at::kCPU);
  const auto wait = [&] { impatient.sequence().all_reduce_sum(at::zeros({1})); };
  if (is_odd_one()) return;
  expect_error(wait, {"waited 3 s", "all_reduce_sum"});
  expect_error(wait, {"after a timeout"});
}

TEST_F(Failure, SizesThatDoNotFit) {
  const auto make = [](const Config& config) {
    return [config] { Mesh::from_mpi(MPI_COMM_WORLD, config, device()); };
  };
  expect_error<ConfigError>(make({.sequence_parallel_size = 64}), {"sequence_parallel_size is 64"});
  expect_error<ConfigError>(make({.data_parallel_size = 1}), {"data_parallel_size is 1"});
  expect_error(make({.sequence_parallel_size = is_odd_one() ? world_size() : 1}),
               {"disagree on sequence_parallel_size"});
  expect_error<ConfigError>([] { detail::Layer(all(), 1, 1, false, flash_attention()); },
                            {"more than the 1 heads"});
}

TEST(HeadPlan, DealsHeadsEvenlyAndSendsOnlyTheKvHeadsInUse) {
  const HeadPlan plan(18, 6, {.model_size = 2, .model_rank = 1, .sequence_size = 2});
  EXPECT_EQ(plan.of_model_rank(), (HeadShare{{9, 9}, {3, 3}}));
  EXPECT_EQ(plan.of_sequence_rank(0), (HeadShare{{9, 5}, {3, 2}}));
  EXPECT_EQ(plan.of_sequence_rank(1), (HeadShare{{14, 4}, {4, 2}}));
  EXPECT_TRUE(plan.shares_kv_heads());
  EXPECT_FALSE(HeadPlan(32, 8, {1, 0, 8}).shares_kv_heads());
  EXPECT_EQ(HeadPlan(8, 1, {4, 3, 2}).of_model_rank(), (HeadShare{{6, 2}, {0, 1}}));
  expect_error<ConfigError>([] { HeadPlan(9, 3, {2, 0, 1}); },
                            {"model_parallel_size 2", "9 heads"});
  expect_error<ConfigError>([] { HeadPlan(9, 2, {1, 0, 1}); }, {"9 query heads", "2 KV heads"});
}

}  // namespace
}  // namespace seqweave::test
