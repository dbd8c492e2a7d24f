#include "attention/layout/tile_plan.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "attention/layout/grouping.h"

namespace seqweave::layout {
namespace {

using kernels::kSlotTokens;
using kernels::Tokens;
using kernels::WorkItem;

struct CostedItem {
  WorkItem item;
  int64_t streamed_slots;
};

/// One head's use of an item that all heads with the same patterns share.
struct HeadItem {
  const CostedItem* shared;
  int head;
  int first_partial;
};

/// Splits the global rows or columns among one head's items, so that they do not set the time. The
/// parts depend on that head's mask alone.
std::vector<CostedItem> split_long(const std::vector<CostedItem>& items) {
  constexpr int64_t kLeastPartSlots = 256;
  constexpr int64_t kPartsPerHead = 64;
  int64_t total = 0;
  for (const CostedItem& costed : items) total += costed.streamed_slots;
  const int64_t limit = std::max(kLeastPartSlots, total / kPartsPerHead);
  std::vector<CostedItem> parts;
  for (CostedItem costed : items) {
    WorkItem& item = costed.item;
    item.num_parts =
        static_cast<int>(std::max<int64_t>((costed.streamed_slots + limit - 1) / limit, 1));
    costed.streamed_slots /= item.num_parts;
    for (; item.part < item.num_parts; ++item.part) parts.push_back(costed);
  }
  return parts;
}

/// Items run head by head, so that one head's tensors stay in L2. But a long item near the end
/// would run alone, so the last stretch of work goes by length, in classes that keep the heads
/// apart.
void sort_tail(std::vector<HeadItem>& items, int owned_slots) {
  // About as many as a large GPU runs.
  const int64_t blocks_at_once = owned_slots < 8 ? 256 : 128;
  if (items.empty()) return;
  const auto slots = [](const HeadItem& item) { return item.shared->streamed_slots; };
  int64_t stretch = blocks_at_once * slots(std::ranges::max(items, {}, slots));
  auto first = items.end();
  while (first != items.begin() && stretch > 0) stretch -= slots(*--first);
  std::ranges::stable_sort(first, items.end(), std::greater{}, [&](const HeadItem& item) {
    return std::bit_width(static_cast<uint64_t>(slots(item)));
  });
}

class Planner {
 public:
  Planner(const BlockTable& table, const PlanRequest& request)
      : table_(table), request_(request), folding_(table.shape().folding()) {
    plan_.owned_slots = request.shape.owned_slots;
    plan_.block_slots = table.shape().block / kSlotTokens;
  }

  TilePlan build() && {
    std::vector<HeadItem> items = items_of_all_heads();
    sort_tail(items, plan_.owned_slots);
    plan_.items.reserve(items.size());
    for (const auto& [shared, head, first_partial] : items) {
      WorkItem& item = plan_.items.emplace_back(shared->item);
      item.head = head;
      item.first_partial = first_partial;
    }
    return std::move(plan_);
  }

 private:
  std::vector<HeadItem> items_of_all_heads() {
    std::vector<const std::vector<CostedItem>*> of_head(request_.heads.count_on(request_.side));
    for (int head = 0; head < std::ssize(of_head); ++head) {
      of_head[head] = &shared_items_[patterns_of(head)];
    }
    size_t most_items = 0;
    for (auto& [patterns, own] : shared_items_) {
      const bool is_first = plan_.lists.empty();
      own = make_items(patterns);
      most_items = std::max(most_items, own.size());
      if (is_first && shared_items_.size() > 1) reserve_segments(shared_items_.size());
    }
    std::vector<HeadItem> items;
    items.reserve(most_items * of_head.size());
    for (int head = 0; head < std::ssize(of_head); ++head) {
      for (const CostedItem& shared : *of_head[head]) {
        const WorkItem& item = shared.item;
        items.push_back({&shared, head, item.num_parts > 1 ? plan_.num_partials++ - item.part : 0});
      }
    }
    return items;
  }

  /// Takes room for so many heads like the first, and one to spare, because regrowing would copy
  /// hundreds of megabytes. The others may be far sparser, so the guess has a bound.
  void reserve_segments(size_t heads) {
    constexpr size_t kMost = size_t{1} << 24;
    plan_.segments.reserve(std::min(plan_.segments.size() * (heads + 1), kMost));
  }

  [[nodiscard]] Patterns patterns_of(int head) const {
    const Interval heads = request_.heads.query_heads(request_.side, head);
    Patterns patterns;
    for (int h = heads.begin; h < heads.end; ++h) {
      patterns.push_back(table_.pattern(request_.heads.first + h));
    }
    return patterns;
  }

  /// Folding cuts a range of blocks into one piece per remainder. This takes the longest such range
  /// out of `pieces`, which have the same run and owners, so that it can be streamed in order: TMA
  /// then moves larger boxes, and items that run together meet in L2.
  [[nodiscard]] Interval take_range(std::vector<Piece>& pieces) const {
    const int period = folding_.period();
    if (period == 1 || std::ssize(pieces) < period) return {0, 0};
    std::vector<Interval> longest(period, {0, 0});
    for (const Piece& piece : pieces) {
      Interval& best = longest[folding_.unfold(piece.folded.begin) % period];
      if (piece.folded.size() > best.size()) best = piece.folded;
    }
    Interval range{0, folding_.blocks()};
    for (const Interval folded : longest) {
      if (folded.size() == 0) return {0, 0};
      range = range.intersect(
          {folding_.unfold(folded.begin) - period + 1, folding_.unfold(folded.end - 1) + period});
    }
    if (range.size() == 0) return {0, 0};
    std::vector<Piece> rest;
    for (const Piece& piece : pieces) {
      for (const Interval outside :
           {Interval{0, range.begin}, Interval{range.end, folding_.blocks()}}) {
        const Interval folded = folding_.clip(piece.folded, outside);
        if (folded.size() > 0) rest.push_back({piece.run, folded, piece.owners, piece.num_owners});
      }
    }
    pieces = std::move(rest);
    return range;
  }

  Interval append_list(std::vector<Piece>& pieces) {
    // What every owned slot sees comes first and needs no mask. Like owners stay together, so that
    // the other warps can skip those steps.
    std::ranges::sort(pieces, [&](const Piece& a, const Piece& b) {
      if (a.owners == b.owners)
        return std::pair(a.run, a.folded.begin) < std::pair(b.run, b.folded.begin);
      return std::pair(b.num_owners, a.owners) < std::pair(a.num_owners, b.owners);
    });
    const auto begin = static_cast<int>(plan_.segments.size());
    int slots = 0;

    for (auto first = pieces.begin(); first != pieces.end();) {
      const auto append = [&](int first_block, int blocks, int stride) {
        if (blocks == 0) return;
        slots += blocks * plan_.block_slots;
        plan_.segments.push_back({first->run, first_block, stride, slots, first->owners});
      };
      const auto end = std::find_if(first, pieces.end(), [&](const Piece& piece) {
        return piece.owners != first->owners || piece.run != first->run;
      });
      alike_.assign(first, end);
      const Interval range = take_range(alike_);
      append(range.begin, range.size(), 1);
      for (const Piece& piece : alike_) {
        append(folding_.unfold(piece.folded.begin), piece.folded.size(), folding_.period());
      }
      first = end;
    }
    return {begin, static_cast<int>(plan_.segments.size())};
  }

  /// The items of one head, longest first.
  std::vector<CostedItem> make_items(const Patterns& patterns) {
    std::vector<CostedItem> items;
    Grouping grouping(table_, request_, patterns);
    for_each_group(grouping.order(), request_.shape.owned_slots, [&](Group group) {
      CostedItem costed{.item = {.head = 0,
                                 .first_owned = static_cast<int>(plan_.owned.size()),
                                 .first_list = static_cast<int>(plan_.lists.size())},
                        .streamed_slots = 0};
      plan_.owned.insert(plan_.owned.end(), group.begin(), group.end());
      plan_.owned.resize(costed.item.first_owned + request_.shape.owned_slots,
                         {kernels::kNoRun, 0});
      for (size_t n = 0; n < patterns.size(); ++n) {
        const bool repeats = n > 0 && patterns[n] == patterns[n - 1];
        const Interval list =
            repeats ? plan_.lists.back() : append_list(grouping.merge_lists(patterns[n], group));
        plan_.lists.push_back(list);
        if (list.size() > 0) costed.streamed_slots += plan_.segments[list.end - 1].end;
      }
      items.push_back(costed);
    });

    if (request_.shape.may_split) items = split_long(items);
    std::ranges::stable_sort(items, std::greater{}, &CostedItem::streamed_slots);
    return items;
  }

  const BlockTable& table_;
  const PlanRequest& request_;
  Folding folding_;
  std::map<Patterns, std::vector<CostedItem>> shared_items_;
  std::vector<Piece> alike_;
  TilePlan plan_;
};

}  // namespace

TilePlan build_tile_plan(const BlockTable& table, const PlanRequest& request) {
  return Planner(table, request).build();
}

std::vector<int64_t> plan_key(const BlockTable& table, const PlanRequest& request) {
  std::vector<int64_t> key{static_cast<int64_t>(table.hash()),
                           static_cast<int>(request.side),
                           request.shape.owned_slots,
                           request.shape.may_split ? 1 : 0,
                           request.heads.count,
                           request.heads.first,
                           request.heads.group_size,
                           request.band.before,
                           request.band.after};
  for (const Tokens& tokens : {request.queries, request.keys}) {
    for (const Interval run : tokens.positions) key.insert(key.end(), {run.begin, run.end});
  }
  return key;
}

}  // namespace seqweave::layout
