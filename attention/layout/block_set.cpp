#include "attention/layout/block_set.h"

#include <algorithm>

namespace seqweave::layout {

Interval Folding::clip(Interval folded, Interval blocks) const {
  if (period_ == 1) return folded.intersect(blocks);
  const int remainder = folded.begin / pitch_;
  const auto first_from = [&](int block) {
    return remainder * pitch_ +
           kernels::ceil_div(std::clamp(block - remainder, 0, blocks_), period_);
  };
  return folded.intersect({first_from(blocks.begin), first_from(blocks.end)});
}

int64_t count_blocks(BlockSet set) {
  int64_t blocks = 0;
  for_each_interval(set, [&](Interval interval) { blocks += interval.size(); });
  return blocks;
}

void BlockSetBuilder::add(int64_t first, int64_t end, int64_t stride) {
  if (first < 0) first += (stride - 1 - first) / stride * stride;
  end = std::min<int64_t>(end, folding_.blocks());
  const int64_t period = folding_.period();
  if (period == 1 && stride == 1) {
    if (first < end) pending_.push_back({static_cast<int>(first), static_cast<int>(end)});
    return;
  }
  // A stride that divides the period gives one interval per remainder; any other, single blocks.
  const bool folds = period % stride == 0;
  const int64_t starts_end = folds ? std::min(end, first + period) : end;
  for (int64_t block = first; block < starts_end; block += stride) {
    const int begin = folding_.fold(static_cast<int>(block));
    const int64_t count = folds ? (end - block + period - 1) / period : 1;
    pending_.push_back({begin, begin + static_cast<int>(count)});
  }
}

BlockSet BlockSetBuilder::take() {
  std::ranges::sort(pending_, {}, &Interval::begin);
  ends_.clear();
  for (const Interval interval : pending_) {
    if (!ends_.empty() && interval.begin <= ends_.back()) {
      ends_.back() = std::max(ends_.back(), interval.end);
    } else {
      ends_.insert(ends_.end(), {interval.begin, interval.end});
    }
  }
  pending_.clear();
  return ends_;
}

}  // namespace seqweave::layout
