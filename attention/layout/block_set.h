// Sets of layout blocks, stored as strided runs.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/kernels/mask.h"

namespace seqweave::layout {

using kernels::Interval;

/// Renumbers blocks by their remainder modulo the layout's period, then by their quotient. A run
/// whose stride is the period becomes an interval, so unions and transposes of periodic layouts
/// cost as little as those of banded ones.
class Folding {
 public:
  Folding(int blocks, int period)
      : blocks_(blocks), period_(period), pitch_(kernels::ceil_div(blocks, period) + 1) {}

  [[nodiscard]] int blocks() const { return blocks_; }
  [[nodiscard]] int period() const { return period_; }
  /// Folded indices lie below this. An unused one follows each remainder, so no interval spans two.
  [[nodiscard]] int extent() const { return period_ * pitch_; }

  [[nodiscard]] int fold(int block) const {
    return period_ == 1 ? block : block % period_ * pitch_ + block / period_;
  }
  /// At least `blocks()` for an unused index.
  [[nodiscard]] int unfold(int index) const {
    return period_ == 1 ? index : index % pitch_ * period_ + index / pitch_;
  }

  /// The part of a folded interval whose blocks lie in `blocks`.
  [[nodiscard]] Interval clip(Interval folded, Interval blocks) const;

 private:
  int blocks_;
  int period_;
  int pitch_;
};

/// The ends of disjoint folded intervals, in rising order: begin, end, begin, end, ...
using BlockSet = std::span<const int32_t>;

template <class Visit>
void for_each_interval(BlockSet set, const Visit& visit) {
  for (size_t n = 0; n + 1 < set.size(); n += 2) visit(Interval{set[n], set[n + 1]});
}

int64_t count_blocks(BlockSet set);

/// Many sets in one array.
struct BlockSets {
  std::vector<int32_t> ends;
  std::vector<size_t> offsets;  ///< One more than there are sets.

  BlockSet operator[](size_t n) const {
    return BlockSet(ends).subspan(offsets[n], offsets[n + 1] - offsets[n]);
  }
};

/// Collects blocks in any order, with repeats.
class BlockSetBuilder {
 public:
  explicit BlockSetBuilder(Folding folding) : folding_(folding) {}

  /// Adds first, first + stride, ... below `end`. Blocks outside the layout are dropped.
  void add(int64_t first, int64_t end, int64_t stride = 1);

  /// The set collected since the last call. It is valid until the next.
  BlockSet take();

 private:
  Folding folding_;
  std::vector<Interval> pending_;
  std::vector<int32_t> ends_;
};

}  // namespace seqweave::layout
