// The layer's measured peak of memory against the one that `plan` calculates, and running out of
// it.
#include <ATen/ops/zeros.h>

#include "attention/ops/definition.h"
#include "seqweave/exchange.h"
#include "src/layer/layer.h"
#include "src/layer/scheduled_attention.h"
#include "src/plan/costs.h"
#include "tests/mpi/harness.h"
#include "tests/support/like_hopper.h"
#include "tests/support/peak_bytes.h"

namespace seqweave::test {
namespace {

TEST(Memory, PeaksWithinATenthOfWhatPlanCalculates) {
  if (world_size() == 1) GTEST_SKIP() << "needs several ranks";
  if (device().is_cuda() && !is_hopper()) GTEST_SKIP() << "plan calculates for the Hopper kernels";
  const LocalAttention attention =
      is_hopper() ? flash_attention()
                  : experimental::attention_on("idle", std::make_shared<LikeHopper>());
  const int64_t tokens = is_hopper() ? 8192 : 128;
  for (int ring = 1; ring <= world_size(); ++ring) {
    if (world_size() % ring != 0) continue;
    const Mesh on = with_ring(mesh(world_size()), ring);
    const Sharding sharding = Sharding::from_length(on, tokens * world_size());
    const detail::Layer layer(on, 24, 6, false, attention, /*head_chunks=*/3);
    const int64_t measured = peak_bytes_of(device(), [&] {
      const auto zeros = [&](int64_t heads) {
        return at::zeros({1, tokens, heads, 128}, at::device(device()).dtype(at::kBFloat16));
      };
      const Tensors qkv{leaf(zeros(24)), leaf(zeros(6)), leaf(zeros(6))};
      layer.forward(qkv, {.causal = true}, &sharding, true).backward(zeros(24));
    });
    const detail::Schedule schedule = layer.schedule(1, {}, &sharding, {.causal = true});
    const auto calculated = static_cast<double>(costs_of(schedule, 128, at::kBFloat16).peak);
    EXPECT_NEAR(static_cast<double>(measured) / calculated, 1, 0.1) << "ring " << ring;
  }
}

/// Refuses each large request of one rank in turn, and returns how many there were.
int64_t refuse_in_turn(const Communicator& group, size_t least, const std::function<void()>& call) {
  for (int64_t request = 1;; ++request) {
    SCOPED_TRACE(request);
    CountingAllocator allocator;
    allocator.least_refused = least;
    if (group.rank() == 1) allocator.until_refusal = request;
    std::string error;
    try {
      call();
    } catch (const Error& thrown) {
      error = thrown.what();
    }
    const bool was_refused = group.all_gather_host(allocator.until_refusal)[1] <= 0;
    EXPECT_EQ(error.find("no room in this test") != std::string::npos, was_refused) << error;
    if (!was_refused) return request - 1;
  }
}

class LackOfMemory : public testing::Test {
 protected:
  void SetUp() override {
    if (world_size() == 1) GTEST_SKIP() << "needs several ranks";
    if (device().is_cuda()) GTEST_SKIP() << "stands in for the CPU's allocator";
  }
};

TEST_F(LackOfMemory, ForAnyBufferOfAPassRaisesOnAllRanks) {
  const LocalAttention idle = experimental::attention_on("idle", std::make_shared<LikeHopper>());
  const int heads = 2 * world_size();
  const at::Tensor x = at::zeros({1, 32, heads, 128});
  for (int ring = 1; ring <= world_size(); ++ring) {
    if (world_size() % ring != 0) continue;
    const Mesh on = with_ring(mesh(world_size()), ring);
    const Sharding sharding = Sharding::from_length(on, int64_t{32} * world_size());
    const detail::Layer layer(on, heads, heads, false, idle, /*head_chunks=*/2);
    const int64_t length = sharding.sequence_length();
    const AttentionSpec spec = layer.resolve({x, x, x}, {length, length}, {.causal = true});
    const detail::ScheduledAttention passes(
        {.call = {.group = on.sequence(),
                  .schedule = layer.schedule(1, {}, &sharding, spec.options),
                  .number = 0,
                  .checks_memory = true},
         .backends = idle.definition().backends.value(),
         .spec = spec,
         .mode = detail::ScheduledAttention::Mode::kTraining});
    const auto both = [&] {
      const Tensors saved = passes.forward({x, x, x}, spec.options).saved;
      static_cast<void>(passes.backward({x, {}}, saved, spec.options, false));
    };
    EXPECT_GT(refuse_in_turn(on.sequence(), 1024, both), 10) << "ring " << ring;
  }
}

TEST_F(LackOfMemory, InALargeCallRaisesOnAllRanks) {
  if (world_size() > 2) GTEST_SKIP() << "is the same with more ranks";
  const Mesh on = with_ring(mesh(2), 1);
  const Sharding sharding = Sharding::from_length(on, 16384);
  const at::Tensor x = at::zeros({1, 8192, 8, 128});
  const AttentionFunction identity = [](const at::Tensor& q, auto&&...) { return q; };
  for (const LocalAttention& attention :
       {LocalAttention(identity),
        experimental::attention_on("idle", std::make_shared<LikeHopper>())}) {
    const detail::Layer layer(on, 8, 8, false, attention, /*head_chunks=*/1);
    const auto forward = [&] { static_cast<void>(layer.forward({x, x, x}, {}, &sharding, true)); };
    EXPECT_GE(refuse_in_turn(on.sequence(), 1 << 20, forward), 4);
  }
  EXPECT_GE(refuse_in_turn(on.sequence(), 1 << 20, [&] { to_heads(on, {x}, sharding); }), 2);
}

TEST_F(LackOfMemory, ForTheMessagesOfALargeGatherRaisesOnAllRanks) {
  if (world_size() > 2) GTEST_SKIP() << "is the same with more ranks";
  const Mesh on = mesh(2);
  const at::Tensor shard = at::zeros({1, 8192, 1024});
  const at::Tensor grad = at::zeros({1, 16384, 1024});
  const auto both = [&] { gather_sequence(on, leaf(shard)).backward(grad); };
  // Only the messages are as large as the whole.
  EXPECT_EQ(refuse_in_turn(on.sequence(), grad.nbytes(), both), 2);
}

}  // namespace
}  // namespace seqweave::test
