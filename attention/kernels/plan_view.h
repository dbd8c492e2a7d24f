// A tile plan as kernels read it. attention/layout/tile_plan.h builds one on the host, and
// planner/planner.h on the device.
#pragma once

#include <cstdint>

#include "attention/kernels/mask.h"

namespace seqweave::kernels {

/// Which KV head each of a call's query heads uses. The call's heads are consecutive in the model,
/// but may begin and end inside a KV head's group.
struct Heads {
  int count;
  int first;       ///< The first head's index in the model.
  int group_size;  ///< Query heads of the model per KV head.

  [[nodiscard]] SEQWEAVE_HOST_DEVICE int kv_head(int head) const {
    return (first % group_size + head) / group_size;
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE int count_on(Side side) const {
    return side == Side::kQueries ? count : kv_head(count - 1) + 1;
  }

  /// The query heads served by a work item that owns tokens of `head` on `side`.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE Interval query_heads(Side side, int head) const {
    if (side == Side::kQueries) return {head, head + 1};
    const int begin = head * group_size - first % group_size;
    return Interval{begin, begin + group_size}.intersect({0, count});
  }
};

/// A strided run of layout blocks in a list.
struct Segment {
  int run;
  int first_block;
  int stride;
  int end;          ///< Slots in the list up to and including this segment.
  uint32_t owners;  ///< A bit for each owned slot that the layout pairs with these blocks.
  uint32_t cut_by_spans = 0;  ///< The same for those that `Mask::spans` pair with only a part.
};

/// The work of one thread block: it owns a few slots of one side and streams lists of the other.
struct WorkItem {
  int head;
  int first_owned;  ///< Into `PlanView::owned`.
  int first_list;   ///< Into `PlanView::lists`; there is a list for each query head served.
  /// A long item is split into parts, which each take a share of its lists and leave a partial
  /// result.
  int part = 0;
  int num_parts = 1;
  int first_partial = 0;  ///< The place of part 0 among the plan's partial results.
  int sample = 0;         ///< Negative for the room that a plan has left after its last item.

  /// The parts take turns with this many entries of a list.
  static constexpr int kTurnSlots = 8;

  /// How many entries of a list this part takes, counting its last turn in full.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int share(int length) const {
    return ceil_div(ceil_div(length, kTurnSlots) - part, num_parts) * kTurnSlots;
  }

  /// Where the n-th of them is in the list.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int in_list(int n) const {
    return (n / kTurnSlots * num_parts + part) * kTurnSlots + n % kTurnSlots;
  }
};

struct ListEntry {
  SlotId slot;
  uint32_t owners;
  uint32_t cut_by_spans = 0;
};

/// The key blocks that each block of queries sees. Any index outside the keys selects nothing.
struct BlockSelection {
  const void* indices;  ///< [batch, its heads, query blocks, width]. Null for no selection.
  bool is_int64;
  int64_t strides[4];
  int width;
  Heads heads;  ///< As if its heads were KV heads.
  int query_block;
  int key_block;

  [[nodiscard]] SEQWEAVE_HOST_DEVICE int block(Side side) const {
    return side == Side::kQueries ? query_block : key_block;
  }
};

/// If `items` is null, the items stream all in their reach. If `owned` is, they own consecutive
/// slots.
struct PlanView {
  int owned_slots;  ///< By each item.
  const WorkItem* items;
  const SlotId* owned;
  const Interval* lists;  ///< Ranges of `segments`.
  const Segment* segments;
  int num_items;
  int block_slots;  ///< Slots in a layout block.
  int num_partials;
  /// Such a plan has the items of all samples, and knows their spans. Any other serves each sample.
  bool is_made_on_device = false;

  [[nodiscard]] SEQWEAVE_HOST_DEVICE int length(Interval list) const {
    return list.size() == 0 ? 0 : segments[list.end - 1].end;
  }

  /// The n-th slot of a list, for n below its length.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE ListEntry entry(Interval list, int n) const {
    int low = list.begin;
    for (int high = list.end - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (segments[middle].end <= n) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    const Segment segment = segments[low];
    if (low > list.begin) n -= segments[low - 1].end;
    const int block = segment.first_block + n / block_slots * segment.stride;
    return {
        {segment.run, block * block_slots + n % block_slots}, segment.owners, segment.cut_by_spans};
  }
};

}  // namespace seqweave::kernels
