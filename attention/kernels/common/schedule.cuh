// The order in which a launch takes its work items.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/kernels/params.h"

namespace seqweave::kernels {

struct Assignment : WorkItem {
  int sample;
};

struct Schedule {
  PlanView plan;
  int64_t num_items;
  // The rest serves a problem without a layout, whose items own consecutive slots.
  int owned_slots;
  int heads;
  int items_per_head;
  int heads_together;
  int absent_heads;  ///< How far the first group of heads falls short of `heads_together`.
  bool from_the_end;

  static Schedule of(const AttentionParams& params, const PlanView& plan, Pass pass,
                     int owned_slots) {
    if (plan.items != nullptr) return {plan, int64_t{params.batch} * plan.num_items};
    const Side side = owned_side(pass);
    const int heads = params.heads.count_on(side);
    const int all_heads = params.batch * heads;
    const int per_head =
        ceil_div(params.mask.tokens(side).num_slots({0, kMaxSequenceLength}), owned_slots);
    // Longest first leaves the shortest tail, but only so many heads' streamed tensors fit L2.
    constexpr int64_t kCacheBytes = 32 << 20;
    const int64_t streamed_bytes = int64_t{params.mask.tokens(other(side)).count} *
                                   params.head_dim * (side == Side::kQueries ? 4 : 8);
    const int together = std::clamp<int64_t>(kCacheBytes / (streamed_bytes + 1), 1, all_heads);
    return {plan, int64_t{all_heads} * per_head, owned_slots, heads, per_head, together,
            ceil_div(all_heads, together) * together - all_heads,
            // Under a causal mask the last queries and the first keys have the longest lists.
            side == Side::kQueries};
  }

  __device__ __forceinline__ Assignment assignment(int index) const {
    if (plan.items != nullptr) return {plan.items[index % plan.num_items], index / plan.num_items};
    const int group = (index + absent_heads * items_per_head) / (heads_together * items_per_head);
    const int first_head = max(group * heads_together - absent_heads, 0);
    const int size = (group + 1) * heads_together - absent_heads - first_head;
    index -= first_head * items_per_head;
    const int head = first_head + index % size;
    const int nth = from_the_end ? items_per_head - 1 - index / size : index / size;
    return {{head % heads, nth * owned_slots, 0}, head / heads};
  }
};

}  // namespace seqweave::kernels
