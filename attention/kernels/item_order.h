// The order in which a launch takes its work items.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/kernels/params.h"

namespace seqweave::kernels {

struct ItemOrder {
  PlanView plan;
  int64_t num_items;
  int64_t num_partials;  ///< Over all samples.

  // The rest serves a problem without a layout, whose items own consecutive slots.
  int heads = 0;
  int items_per_head = 0;
  int heads_together = 0;
  int absent_heads = 0;  ///< How far the first group of heads falls short of `heads_together`.
  bool from_the_end = false;
  int tail_parts = 1;  ///< The last `num_partials` items are parts, so many of each whole.
  int wave = 0;        ///< The items that run at once, if they interleave their heads.

  static ItemOrder of(const AttentionParams& params, const PlanView& plan, Pass pass) {
    if (plan.items != nullptr) {
      const int64_t repeats = plan.is_made_on_device ? 1 : params.batch;
      return {plan, repeats * plan.num_items, repeats * plan.num_partials};
    }
    const Side side = owned_side(pass);
    const int heads = params.heads.count_on(side);
    const int all_heads = params.batch * heads;
    const int per_head = ceil_div(params.mask.tokens(side).num_slots(), plan.owned_slots);
    // Longest first leaves the shortest tail, but only so many heads' streamed tensors fit L2.
    constexpr int64_t kCacheBytes = 16 << 20;
    const int64_t streamed_bytes = int64_t{params.mask.tokens(other(side)).count} *
                                   (params.k.width + params.v.width) *
                                   (side == Side::kQueries ? 2 : 4);
    const auto together =
        static_cast<int>(std::clamp<int64_t>(kCacheBytes / (streamed_bytes + 1), 1, all_heads));
    // Under a causal mask the last queries and the first keys have the longest lists.
    ItemOrder order{plan, int64_t{all_heads} * per_head, 0, heads, per_head};
    order.from_the_end = side == Side::kQueries;
    order.take_together(together, all_heads);
    return order;
  }

  /// Keeps `blocks` persistent blocks busy to the end, by splitting items that would finish late.
  void balance(const AttentionParams& params, Pass pass, int blocks) {
    if (plan.items != nullptr || num_items == 0) return;
    if (pass == Pass::kKeyValueGradient && params.heads.group_size > 1 &&
        params.mask.band.before >= kMaxSequenceLength && params.mask.documents == nullptr) {
      wave = blocks;
    }
    const ListLengths lists = list_lengths(params, owned_side(pass));
    const bool are_alike = lists.mean > 0.8 * lists.longest;
    if (!are_alike && num_items < int64_t{8} * blocks) {
      // The longest item of the last group of heads must start early enough.
      const int all_heads = params.batch * heads;
      const int enough = (2 * blocks + items_per_head / 2) / items_per_head;
      take_together(std::clamp(enough, heads_together, all_heads), all_heads);
    }
    // Gradients need only be the same on every run, and parts are summed in a fixed order.
    if (!params.may_split(pass) || (pass == Pass::kForward && params.deterministic)) return;

    // Like items run in waves, of which only the last can be short.
    const int64_t late = are_alike ? num_items % blocks : num_items;
    // In slots: what a part costs beside its list, and what it costs to read its result.
    constexpr double kPartCost = 12;
    constexpr double kSumCost = 3;
    const auto time = [&](int parts) {
      const double overhead = parts > 1 ? kPartCost : 0;
      const double sums = pass == Pass::kForward ? parts / 2.0 : 2.5 * std::log2(parts);
      const double each_block = static_cast<double>(late) * parts / blocks;
      const double longest = lists.longest / parts + overhead;
      return (are_alike ? std::ceil(each_block) * longest
                        : std::max(longest, each_block * (lists.mean / parts + overhead))) +
             (parts > 1 ? sums * kSumCost : 0);
    };
    // This also bounds the memory of the partial results.
    const int64_t most_parts = late == 0 ? 1 : std::min<int64_t>(int64_t{4} * blocks / late, 64);
    for (int parts = 2; parts <= most_parts; ++parts) {
      if (time(parts) < 0.97 * time(tail_parts)) tail_parts = parts;
    }
    if (tail_parts == 1) return;
    num_partials = late * tail_parts;
    num_items += num_partials - late;
  }

  /// Whether an item of keys goes through the queries once, with all its heads. A group's queries
  /// do not fit L2, so items must keep in step to meet there. Under a window they could not.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE bool interleaves_heads() const { return wave > 0; }

  /// Whether an item of keys starts with the last queries, which all causal lists share. A wave
  /// that starts together is followed by one that ends together, and that one goes the other way.
  /// An item's parts must agree, because they take turns counted from where they start.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE bool walks_back(int index, int part) const {
    return wave == 0 || (index - part) / wave % 2 == 0;
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE WorkItem assignment(int index) const {
    if (plan.items != nullptr) {
      WorkItem item = plan.items[index % plan.num_items];
      item.sample += index / plan.num_items;
      item.first_partial += index / plan.num_items * plan.num_partials;
      return item;
    }
    const int partial = index - static_cast<int>(num_items - num_partials);
    if (partial < 0) return consecutive(index);
    WorkItem item = consecutive(index - partial + partial / tail_parts);
    item.part = partial % tail_parts;
    item.num_parts = tail_parts;
    item.first_partial = partial - item.part;
    return item;
  }

 private:
  /// The slots that an item streams, as far as the band tells.
  struct ListLengths {
    double longest;
    double mean;
  };

  [[nodiscard]] ListLengths list_lengths(const AttentionParams& params, Side side) const {
    constexpr int kSamples = 8;
    const Tokens& owned = params.mask.tokens(side);
    const int lists =
        side == Side::kQueries ? 1 : lesser(params.heads.group_size, params.heads.count);
    const auto length = [&](int64_t item) {
      const Interval first = owned.held(owned.nth_slot(static_cast<int>(item) * plan.owned_slots));
      const Interval rows{first.begin, first.begin + plan.owned_slots * kSlotTokens};
      return static_cast<double>(lists) *
             params.mask.tokens(other(side)).num_slots(params.mask.band.reach(side, rows));
    };
    ListLengths lengths{std::max(length(0), length(items_per_head - 1)), 0};
    for (int n = 0; n < kSamples; ++n) {
      const double sample = length(int64_t{items_per_head} * (2 * n + 1) / kSamples / 2);
      lengths = {std::max(lengths.longest, sample), lengths.mean + sample / kSamples};
    }
    return lengths;
  }

  void take_together(int together, int all_heads) {
    heads_together = together;
    absent_heads = ceil_div(all_heads, together) * together - all_heads;
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE WorkItem consecutive(int index) const {
    const int group = (index + absent_heads * items_per_head) / (heads_together * items_per_head);
    const int first_head = greater(group * heads_together - absent_heads, 0);
    const int size = (group + 1) * heads_together - absent_heads - first_head;
    index -= first_head * items_per_head;
    const int head = first_head + index % size;
    const int nth = from_the_end ? items_per_head - 1 - index / size : index / size;
    return {.head = head % heads,
            .first_owned = nth * plan.owned_slots,
            .first_list = 0,
            .sample = head / heads};
  }
};

}  // namespace seqweave::kernels
