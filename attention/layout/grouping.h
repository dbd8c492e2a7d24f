// Which slots share a work item, and what such a group has to stream.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "attention/layout/tile_plan.h"

namespace seqweave::layout {

/// The patterns of the query heads that an item serves.
using Patterns = std::vector<int>;
using Slots = std::vector<kernels::SlotId>;
using Group = std::span<const kernels::SlotId>;

/// Streamed blocks that the same owned slots see.
struct Piece {
  int run;
  Interval folded;
  uint32_t owners;
  int num_owners;
};

class Grouping {
 public:
  Grouping(const BlockTable& table, const PlanRequest& request, Patterns patterns);

  /// Neighbours in this order share an item, which streams the union of their lists.
  [[nodiscard]] const Slots& order() const { return order_; }

  /// The union of a group's lists, as far as it is held and in reach. Valid until the next call.
  std::vector<Piece>& merge_lists(int pattern, Group group);

  /// The blocks in that union, summed over the distinct patterns.
  int64_t streamed_blocks(Group group);

 private:
  /// A folded index at which these owners' lists begin or end.
  using Toggle = std::pair<int32_t, uint32_t>;

  [[nodiscard]] int block_of(kernels::SlotId slot) const { return slot.index / block_slots_; }
  /// The streamed blocks that the layout pairs with an owned block.
  [[nodiscard]] BlockSet partners(int pattern, int block) const;
  [[nodiscard]] Slots long_lists_first(const Slots& order) const;
  [[nodiscard]] Slots in_folded_order(const Slots& order) const;
  Slots cheapest_order();

  const BlockTable& table_;
  const PlanRequest& request_;
  const kernels::Tokens& owned_;
  const kernels::Tokens& streamed_;
  Folding folding_;
  int block_slots_;
  Patterns patterns_;
  std::map<int, BlockSets> columns_;
  std::vector<Toggle> toggles_;
  std::vector<Piece> pieces_;
  Slots order_;
};

template <class Visit>
void for_each_group(const Slots& order, size_t size, const Visit& visit) {
  for (size_t first = 0; first < order.size(); first += size) {
    visit(Group(order).subspan(first, std::min(size, order.size() - first)));
  }
}

}  // namespace seqweave::layout
