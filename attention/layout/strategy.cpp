#include "attention/layout/strategy.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "attention/kernels/item_order.h"
#include "attention/layout/grouping.h"
#include "support/lru_cache.h"

namespace seqweave::layout {
namespace {

namespace sm90 = kernels::sm90;
using kernels::AttentionParams;
using kernels::Pass;
using kernels::Side;
using kernels::Terms;

/// Of an H100. So many wide items run at once, as a wave.
constexpr int kMultiprocessors = 132;

/// The slots that an item of queries streams, on average and in whole steps. Keys are taken to be
/// like queries in this.
struct ListLengths {
  double narrow = 0;
  double wide_forward = 0;
  double wide_backward = 0;
  /// The union of the lists of a wave of the last kind. 0 for a band, whose neighbours are in step.
  double wave = 0;
};

int backward_slots(const AttentionParams& params) {
  return sm90::wide_slots(Pass::kKeyValueGradient, sm90::padded_head_dim(params), Terms::kPlain);
}

/// `streamed(first, size)` is the length of the list of so many slots, from `first` on.
template <class Streamed>
ListLengths sample_lengths(const AttentionParams& params, const Streamed& streamed) {
  constexpr int kSamples = 24;
  const int slots = params.mask.queries.num_slots();
  const auto mean = [&](int size, int step_slots) {
    const int64_t items = kernels::ceil_div(slots, size);
    double sum = 0;
    for (int n = 0; n < kSamples; ++n) {
      const auto first = static_cast<int>(items * (2 * n + 1) / kSamples / 2 * size);
      sum += kernels::ceil_div(streamed(first, std::min(size, slots - first)), step_slots) *
             step_slots;
    }
    return sum / kSamples;
  };
  return {.narrow = mean(sm90::kNarrowSlots, 4),
          .wide_forward = mean(
              sm90::wide_slots(Pass::kForward, sm90::padded_head_dim(params), Terms::kPlain), 8),
          .wide_backward = mean(backward_slots(params), 4)};
}

ListLengths band_lengths(const AttentionParams& params) {
  const kernels::Mask& mask = params.mask;
  return sample_lengths(params, [&](int first, int size) {
    const auto held = [&](int n) { return mask.queries.held(mask.queries.nth_slot(n)); };
    return mask.keys.num_slots(
        mask.band.reach(Side::kQueries, held(first).hull(held(first + size - 1))));
  });
}

/// The blocks that the wave in the middle of a head streams.
int64_t wave_blocks(Grouping& grouping, const BlockTable& table, int pattern, int owned_slots) {
  const Group order(grouping.order());
  const size_t size = std::min(order.size(), size_t{kMultiprocessors} * owned_slots);
  const Group wave = order.subspan((order.size() - size) / 2 / owned_slots * owned_slots, size);
  std::vector<bool> is_streamed(table.shape().folding().extent());
  for_each_group({wave.begin(), wave.end()}, owned_slots, [&](Group group) {
    for (const Piece& piece : grouping.merge_lists(pattern, group)) {
      std::fill_n(is_streamed.begin() + piece.folded.begin, piece.folded.size(), true);
    }
  });
  return std::ranges::count(is_streamed, true);
}

ListLengths layout_lengths(const AttentionParams& params, const BlockTable& table,
                           const PlanRequest& request) {
  constexpr int kHeadSamples = 4;
  std::multiset<int> patterns;
  for (int n = 0; n < kHeadSamples; ++n) {
    patterns.insert(table.pattern(params.heads.first + n * params.heads.count / kHeadSamples));
  }
  const int block_slots = table.shape().block / kernels::kSlotTokens;
  ListLengths mean;
  for (auto pattern = patterns.begin(); pattern != patterns.end();
       pattern = patterns.upper_bound(*pattern)) {
    Grouping grouping(table, request, {*pattern});
    const ListLengths lengths = sample_lengths(params, [&](int first, int size) {
      const int64_t blocks = grouping.streamed_blocks(Group(grouping.order()).subspan(first, size));
      return static_cast<int>(blocks * block_slots);
    });
    const double share = static_cast<double>(patterns.count(*pattern)) / kHeadSamples;
    mean.narrow += share * lengths.narrow;
    mean.wide_forward += share * lengths.wide_forward;
    mean.wide_backward += share * lengths.wide_backward;
    mean.wave +=
        share * block_slots *
        static_cast<double>(wave_blocks(grouping, table, *pattern, backward_slots(params)));
  }
  return mean;
}

ListLengths list_lengths(const AttentionParams& params, const BlockTable* table) {
  if (table == nullptr) return band_lengths(params);
  static LruCache<std::vector<int64_t>, ListLengths> cache(1024);
  const PlanRequest request =
      PlanRequest::of(params, Side::kQueries,
                      {.owned_slots = sm90::wide_slots(
                           Pass::kForward, sm90::padded_head_dim(params), Terms::kPlain)});
  const auto sample = [&] { return layout_lengths(params, *table, request); };
  return cache.get(plan_key(*table, request), sample, share_of_problem(*table, request));
}

/// The host cannot read the choices, so it takes them to be unrelated.
ListLengths selection_lengths(const AttentionParams& params,
                              const kernels::BlockSelection& selection) {
  const int blocks = kernels::ceil_div(params.mask.sequence_length, selection.key_block);
  const double unchosen = std::max(1 - static_cast<double>(selection.width) / blocks, 0.0);
  const auto length = [&](int owned_slots, Side side) {
    const int block_slots = selection.block(side) / kernels::kSlotTokens;
    const double owned_blocks =
        1 + static_cast<double>(owned_slots - std::gcd(owned_slots, block_slots)) / block_slots;
    return params.mask.keys.num_slots() * (1 - std::pow(unchosen, owned_blocks));
  };
  const auto wide = [&](Pass pass) {
    return length(sm90::wide_slots(pass, sm90::padded_head_dim(params), Terms::kPlain),
                  kernels::owned_side(pass));
  };
  return {.narrow = length(sm90::kNarrowSlots, Side::kQueries),
          .wide_forward = wide(Pass::kForward),
          .wide_backward = wide(Pass::kKeyValueGradient),
          .wave = length(kMultiprocessors * backward_slots(params), Side::kKeys)};
}

/// Whether a backward in one pass would wait for memory. It reads q and dout, and reads and writes
/// the float32 dq, for each item that does not find them in L2.
bool misses_cache(const AttentionParams& params, const ListLengths& lengths) {
  // Fitted to random blocks on an H100. The more items read a slot, the better they keep in step,
  // and the less of the wave's slots must be in L2 at a time.
  constexpr double kManyReaders = 6;
  constexpr double kCacheBytes = 20 << 20;
  // At head dim 64, a second pass over the scores costs more than the wait.
  const int dim = sm90::padded_head_dim(params);
  if (lengths.wave == 0 || dim < 128) return false;
  const double readers = kMultiprocessors * lengths.wide_backward / lengths.wave;
  // An item of keys takes the heads of its group one after the other.
  const int heads = std::min(params.heads.group_size, params.heads.count);
  const int slot_bytes = kernels::kSlotTokens * dim * (2 + 2 + 4);
  return readers < kManyReaders && lengths.wave * heads * slot_bytes > readers * kCacheBytes;
}

template <class FindLengths>
HopperStrategy strategy_for(const AttentionParams& params, const FindLengths& find_lengths) {
  // Fitted to `kernel_harness time` on an H100: what a streamed slot costs in a narrow item against
  // a wide one, and what else a wide item costs, in slots. In one pass that includes the float32
  // dq.
  constexpr double kNarrowCost = 1.3;
  constexpr double kForwardOverhead = 4;
  constexpr double kOnePassOverhead = 12;

  const Terms terms = params.terms();
  const int dim = sm90::padded_head_dim(params);
  const auto wide = [&](Pass pass) { return sm90::wide_slots(pass, dim, terms); };
  HopperStrategy strategy{wide(Pass::kForward), wide(Pass::kKeyValueGradient), 0};
  if (params.deterministic || !sm90::has_one_pass(strategy.key_slots, dim, terms)) {
    strategy.query_slots = wide(Pass::kQueryGradient);
  }
  // The lengths depend on which heads the call has, and a deterministic result must not.
  if (!sm90::has_narrow_items(dim, terms) || params.deterministic) return strategy;

  const ListLengths lengths = find_lengths();
  const double narrow = kNarrowCost * lengths.narrow;
  const auto fewest = [&](Pass pass) { return sm90::narrow_slots(pass, dim, terms); };
  if (narrow < lengths.wide_forward + kForwardOverhead) {
    strategy.forward_slots = fewest(Pass::kForward);
  }
  if (narrow < lengths.wide_backward + kOnePassOverhead) {
    strategy.key_slots = fewest(Pass::kKeyValueGradient);
    strategy.query_slots = fewest(Pass::kQueryGradient);
  } else if (misses_cache(params, lengths)) {
    strategy.query_slots = wide(Pass::kQueryGradient);
  }
  return strategy;
}

}  // namespace

HopperStrategy hopper_strategy(const AttentionParams& params, const BlockTable* table) {
  return strategy_for(params, [&] { return list_lengths(params, table); });
}

HopperStrategy hopper_strategy(const AttentionParams& params,
                               const kernels::BlockSelection& selection) {
  return strategy_for(params, [&] { return selection_lengths(params, selection); });
}

int64_t key_partial_bytes(const AttentionParams& params) {
  constexpr Pass kPass = Pass::kKeyValueGradient;
  const int dim = sm90::padded_head_dim(params);
  kernels::PlanView plan{};
  plan.owned_slots = sm90::wide_slots(kPass, dim, Terms::kPlain);
  auto order = kernels::ItemOrder::of(params, plan, kPass);
  order.balance(params, kPass, kMultiprocessors);
  // Of dk and dv.
  const int columns = 2 * std::min(dim, sm90::kMaxResultColumns);
  return order.num_partials * plan.owned_slots * kernels::kSlotTokens * columns *
         int64_t{sizeof(float)};
}

}  // namespace seqweave::layout
