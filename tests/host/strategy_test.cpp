#include "attention/layout/strategy.h"

#include "attention/layout/modes.h"
#include "tests/host/support.h"

namespace seqweave::layout {
namespace {

constexpr int kTokens = 32768;
constexpr HopperStrategy kWide{8, 8, 0};
constexpr HopperStrategy kNarrow{4, 4, 4};

kernels::AttentionParams problem(bool causal = false, int window = 0, int tokens = kTokens) {
  kernels::AttentionParams params{};
  params.k.width = params.v.width = 128;
  params.heads = {4, 0, 1};
  params.mask.queries.append({0, tokens});
  params.mask.sequence_length = tokens;
  params.mask.keys = params.mask.queries;
  params.mask.band = kernels::Band::of(causal, window);
  return params;
}

HopperStrategy strategy_for(const SparsityConfig& config,
                            const kernels::AttentionParams& params = problem()) {
  const std::vector<int32_t> words = encode_mode(config, 4, params.mask.sequence_length);
  const BlockTable table(words);
  return hopper_strategy(params, &table);
}

SparsityConfig bigbird(int block, int random_blocks) {
  return {.mode = SparsityMode::kBigBird, .block = block, .num_random_blocks = random_blocks};
}

TEST(Strategy, IsWideWhereNeighboursShareLongLists) {
  EXPECT_EQ(hopper_strategy(problem(), nullptr), kWide);
  EXPECT_EQ(hopper_strategy(problem(true, 4096), nullptr), kWide);
  EXPECT_EQ(strategy_for({.block = 16}), kWide);
  EXPECT_EQ(strategy_for(bigbird(128, 26)), kWide);
}

TEST(Strategy, IsNarrowForUnlikeOrShortLists) {
  EXPECT_EQ(strategy_for(bigbird(64, 50)), kNarrow);
  EXPECT_EQ(strategy_for({.mode = SparsityMode::kLongformer}), kNarrow);
  EXPECT_EQ(hopper_strategy(problem(true, 128), nullptr), kNarrow);
}

TEST(Strategy, HasTwoPassesWhereFewItemsShareQueriesThatOverflowTheCache) {
  constexpr HopperStrategy kTwoPasses{8, 8, 8};
  const kernels::AttentionParams longer = problem(false, 0, 4 * kTokens);
  const auto selection = [](int width) {
    return kernels::BlockSelection{.indices = nullptr,
                                   .is_int64 = false,
                                   .strides = {},
                                   .width = width,
                                   .heads = {},
                                   .query_block = 128,
                                   .key_block = 128};
  };
  EXPECT_EQ(hopper_strategy(longer, selection(16)), kTwoPasses);
  EXPECT_EQ(strategy_for(bigbird(128, 14), longer), kTwoPasses);
  kernels::AttentionParams grouped = problem();
  grouped.heads.group_size = 4;
  EXPECT_EQ(hopper_strategy(grouped, selection(8)), kTwoPasses);

  EXPECT_EQ(hopper_strategy(problem(), selection(8)), kWide);
  EXPECT_EQ(hopper_strategy(longer, selection(128)), kWide);
  kernels::AttentionParams small_heads = longer;
  small_heads.k.width = small_heads.v.width = 64;
  EXPECT_EQ(hopper_strategy(small_heads, selection(16)).query_slots, 0);
  EXPECT_EQ(strategy_for({.block = 128}, longer), kWide);
  EXPECT_EQ(strategy_for(
                {.mode = SparsityMode::kLongformer, .block = 128, .num_sliding_window_blocks = 15},
                longer),
            kWide);
  EXPECT_EQ(hopper_strategy(problem(true, 2048, 4 * kTokens), nullptr), kWide);
}

TEST(Strategy, IsTheSameForEveryMaskInDeterministicMode) {
  kernels::AttentionParams params = problem();
  params.deterministic = true;
  EXPECT_EQ(hopper_strategy(params, nullptr), (HopperStrategy{8, 8, 8}));
  EXPECT_EQ(strategy_for(bigbird(64, 3), params), (HopperStrategy{8, 8, 8}));
}

TEST(Strategy, HasOnePassAtHeadDim192UnlessListsAreShortOrUnlike) {
  constexpr HopperStrategy kNarrowKeys{8, 4, 8};
  kernels::AttentionParams params = problem(true);
  params.k.width = 192;
  EXPECT_EQ(hopper_strategy(params, nullptr), kWide);
  EXPECT_EQ(strategy_for(bigbird(64, 3), params), kNarrowKeys);
  params.mask.band = kernels::Band::of(true, 128);
  EXPECT_EQ(hopper_strategy(params, nullptr), kNarrowKeys);
  params.deterministic = true;
  EXPECT_EQ(hopper_strategy(params, nullptr), (HopperStrategy{8, 8, 8}));
}

TEST(Strategy, AsksOnlyForKernelsThatExist) {
  kernels::AttentionParams params = problem();
  params.softcap = 30;
  EXPECT_EQ(strategy_for(bigbird(64, 3), params), kWide);
  params.k.width = params.v.width = 64;
  EXPECT_EQ(strategy_for(bigbird(64, 3), params), (HopperStrategy{8, 8, 8}));
}

}  // namespace
}  // namespace seqweave::layout
