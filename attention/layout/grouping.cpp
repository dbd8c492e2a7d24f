#include "attention/layout/grouping.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace seqweave::layout {

using kernels::Side;
using kernels::SlotId;

Grouping::Grouping(const BlockTable& table, const PlanRequest& request, Patterns patterns)
    : table_(table),
      request_(request),
      owned_(request.side == Side::kQueries ? request.queries : request.keys),
      streamed_(request.side == Side::kQueries ? request.keys : request.queries),
      folding_(table.shape().folding()),
      block_slots_(table.shape().block / kernels::kSlotTokens),
      patterns_(std::move(patterns)) {
  std::ranges::sort(patterns_);
  patterns_.erase(std::ranges::unique(patterns_).begin(), patterns_.end());
  if (request.side == Side::kKeys) {
    for (const int pattern : patterns_) columns_.emplace(pattern, table.columns(pattern));
  }
  order_ = cheapest_order();
}

BlockSet Grouping::partners(int pattern, int block) const {
  return request_.side == Side::kQueries ? table_.row(pattern, block) : columns_.at(pattern)[block];
}

std::vector<Piece>& Grouping::merge_lists(int pattern, Group group) {
  toggles_.clear();
  Interval positions{0, 0};
  for (size_t n = 0; n < group.size();) {
    const int block = block_of(group[n]);
    uint32_t owners = 0;
    for (; n < group.size() && block_of(group[n]) == block; ++n) {
      owners |= 1U << n;
      positions = positions.hull(owned_.held(group[n]));
    }
    for (const int32_t end : partners(pattern, block)) toggles_.emplace_back(end, owners);
  }
  std::ranges::sort(toggles_, {}, &Toggle::first);

  const Interval reach = request_.band.reach(request_.side, positions);
  pieces_.clear();
  for (int run = 0; run < streamed_.num_runs; ++run) {
    const Interval blocks =
        streamed_.positions[run].intersect(reach).in_units(table_.shape().block);
    uint32_t owners = 0;
    for (size_t n = 0; n + 1 < toggles_.size(); ++n) {
      owners ^= toggles_[n].second;
      if (owners == 0 || toggles_[n].first == toggles_[n + 1].first) continue;
      const Interval folded = folding_.clip({toggles_[n].first, toggles_[n + 1].first}, blocks);
      if (folded.size() > 0) pieces_.push_back({run, folded, owners, std::popcount(owners)});
    }
  }
  return pieces_;
}

int64_t Grouping::streamed_blocks(Group group) {
  int64_t blocks = 0;
  for (const int pattern : patterns_) {
    for (const Piece& piece : merge_lists(pattern, group)) blocks += piece.folded.size();
  }
  return blocks;
}

// Global rows or columns are those whose lists are several times the geometric mean.
Slots Grouping::long_lists_first(const Slots& order) const {
  std::vector<float> log_lengths;
  log_lengths.reserve(order.size());
  double sum = 0;
  for (const SlotId slot : order) {
    int64_t blocks = 1;
    for (const int pattern : patterns_) blocks += count_blocks(partners(pattern, block_of(slot)));
    sum += log_lengths.emplace_back(std::log2(static_cast<float>(blocks)));
  }
  const double threshold = sum / static_cast<double>(order.size()) + 2;
  Slots sorted;
  sorted.reserve(order.size());
  for (const bool is_long : {true, false}) {
    for (size_t n = 0; n < order.size(); ++n) {
      if ((log_lengths[n] > threshold) == is_long) sorted.push_back(order[n]);
    }
  }
  return sorted;
}

// A counting sort. It is stable, so the slots of a block keep their order.
Slots Grouping::in_folded_order(const Slots& order) const {
  const auto index_of = [&](SlotId slot) { return folding_.fold(block_of(slot)); };
  std::vector<int> places(folding_.extent());
  for (const SlotId slot : order) ++places[index_of(slot)];
  std::exclusive_scan(places.begin(), places.end(), places.begin(), 0);
  Slots sorted(order.size());
  for (const SlotId slot : order) sorted[places[index_of(slot)]++] = slot;
  return sorted;
}

// Of the order that suits bands with global blocks and the one that suits strides, the one that
// streams less.
Slots Grouping::cheapest_order() {
  Slots natural(owned_.num_slots());
  for (size_t n = 0; n < natural.size(); ++n) natural[n] = owned_.nth_slot(static_cast<int>(n));
  Slots by_length = long_lists_first(natural);
  if (folding_.period() == 1) return by_length;
  const Slots folded = in_folded_order(natural);
  const auto cost = [&](const Slots& order) {
    int64_t blocks = 0;
    for_each_group(order, request_.shape.owned_slots,
                   [&](Group group) { blocks += streamed_blocks(group); });
    return blocks;
  };
  return cost(folded) < cost(by_length) ? folded : by_length;
}

}  // namespace seqweave::layout
