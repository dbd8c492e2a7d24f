// From lists to work items: a thread for each item splits it if it is long, and finds its turn.
#pragma once

#include "attention/kernels/planner/workspace.cuh"

namespace seqweave::kernels::planner {

/// Items run head by head, so that one head's tensors stay in L2. But each starts early enough
/// that it does not run alone at the end.
struct PlacedItem {
  /// An item starts at least about so many of its lengths before the end.
  static constexpr float kLeadLengths = 8;

  WorkItem item;
  int bin;

  __device__ PlacedItem(const Workspace& work, int number) {
    const int heads = work.heads.count_on(work.side);
    const int nth = number % work.groups;
    // Under most masks the last queries and the first keys have the longest lists.
    const int group = work.side == Side::kQueries ? work.groups - 1 - nth : nth;
    item.head = number / work.groups % heads;
    item.sample = number / work.groups / heads;
    item.first_owned = group * work.owned_slots;
    const Interval query_heads = work.heads.query_heads(work.side, item.head);
    item.first_list = work.first_list(item.sample, group) + query_heads.begin;

    const PlanView plan{.segments = work.segments};
    uint64_t slots = 0;
    for (int n = 0; n < query_heads.size(); ++n)
      slots += plan.length(work.lists[item.first_list + n]);
    // Both roundings keep the parts of all items within `most_parts`.
    const uint64_t each_block = work.counters->streamed_slots / work.blocks_at_once + 1;
    const uint64_t part_slots = max(each_block / kPartsPerBlock + 1, uint64_t{kLeastPartSlots});
    if (work.may_split) item.num_parts = greater(static_cast<int>(slots / part_slots), 1);

    float place = nth;
    // Lists of like length that run together pass the queries in step, and so meet in L2.
    if (work.is_transposed()) {
      const float mean = __fdividef(work.counters->streamed_slots + 1, work.whole_items);
      place = (work.groups - 1) * fmaxf(1 - __fdividef(slots, 2 * mean), 0);
    }
    const float in_order = __fdividef(number - nth + place, work.whole_items);
    // The end of the launch goes by classes of length, in which the heads stay apart. An item that
    // would start too late moves to between its class's latest start and that of the next shorter.
    const float length = fmaxf(__fdividef(slots - 0.5F, item.num_parts), 1);
    const float latest =
        __expf(-kLeadLengths * __fdividef(exp2f(ceilf(__log2f(length))), each_block));
    const float start = fminf(in_order, latest + (in_order - latest) * latest / 2);
    bin = lesser(greater(static_cast<int>(start * kBins), 0), kBins - 1);
  }
};

/// For a whole block: where each bin's items begin.
__device__ inline void find_bin_starts(const int (&sizes)[kBins], int (&starts)[kBins]) {
  constexpr int kOwnBins = kBins / kThreads;
  __shared__ int of_warps[kWarps];
  const int first = threadIdx.x * kOwnBins;
  int end = 0;
  for (int bin = first; bin < first + kOwnBins; ++bin) end += sizes[bin];
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int lower = __shfl_up_sync(ptx::kAllLanes, end, distance);
    if (lane() >= distance) end += lower;
  }
  if (lane() == kLanes - 1) of_warps[warp()] = end;
  __syncthreads();
  for (int n = 0; n < warp(); ++n) end += of_warps[n];
  for (int n = kOwnBins - 1; n >= 0; --n) starts[first + n] = end -= sizes[first + n];
  __syncthreads();
}

}  // namespace seqweave::kernels::planner
