#include "attention/layout/block_table.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <numeric>
#include <set>
#include <utility>

#include "support/check.h"
#include "support/hash.h"

namespace seqweave::layout {
namespace {

// The words are this header, each head's pattern, the offset of each pattern's rows with one more
// for the end, and the rows.
enum HeaderWord : uint8_t {
  kHash = 0,  // Two words.
  kBlock = 2,
  kSequenceLength,
  kNumHeads,
  kNumPatterns,
  kPeriod,
  kUnidirectional,
  kHeaderWords,
};

constexpr size_t kMaxWords = size_t{1} << 28U;

void check_size(size_t words) {
  require(words <= kMaxWords,
          "the layout needs more than {} MB; use larger blocks or fewer per-head patterns",
          kMaxWords * sizeof(int32_t) >> 20U);
}

size_t offset_index(const TableShape& shape, int pattern, int row) {
  return kHeaderWords + shape.num_heads + static_cast<size_t>(pattern) * shape.blocks() + row;
}

}  // namespace

TableShape TableShape::checked(int64_t block, int64_t sequence_length, int64_t num_heads) {
  require(block > 0 && block % kernels::kSlotTokens == 0 && block <= kernels::kMaxSequenceLength,
          "a layout's block must be a positive multiple of {}, got {}", kernels::kSlotTokens,
          block);
  require(sequence_length >= 0 && sequence_length <= kernels::kMaxSequenceLength,
          "a layout's length must be from 0 to {}, got {}", kernels::kMaxSequenceLength,
          sequence_length);
  require(num_heads > 0 && num_heads <= kMaxHeads, "a layout must have 1 to {} heads, got {}",
          kMaxHeads, num_heads);
  return {.block = static_cast<int>(block),
          .sequence_length = static_cast<int>(sequence_length),
          .num_heads = static_cast<int>(num_heads),
          .num_patterns = 1,
          .period = 1,
          .unidirectional = false};
}

std::vector<int32_t> BlockTable::encode(const TableShape& shape,
                                        std::span<const int> pattern_of_head,
                                        const RowWriter& write_row) {
  const size_t last_offset = offset_index(shape, shape.num_patterns, 0);
  check_size(last_offset);
  std::vector<int32_t> words(last_offset + 1);
  words[kBlock] = shape.block;
  words[kSequenceLength] = shape.sequence_length;
  words[kNumHeads] = shape.num_heads;
  words[kNumPatterns] = shape.num_patterns;
  words[kPeriod] = shape.period;
  words[kUnidirectional] = shape.unidirectional ? 1 : 0;
  std::ranges::copy(pattern_of_head, words.begin() + kHeaderWords);

  BlockSetBuilder columns(shape.folding());
  for (int pattern = 0; pattern < shape.num_patterns; ++pattern) {
    for (int row = 0; row < shape.blocks(); ++row) {
      words[offset_index(shape, pattern, row)] = static_cast<int32_t>(words.size());
      write_row(pattern, row, columns);
      const BlockSet set = columns.take();
      check_size(words.size() + set.size());
      words.insert(words.end(), set.begin(), set.end());
    }
  }
  words[last_offset] = static_cast<int32_t>(words.size());
  const uint64_t hash = Hash(words).value();
  std::memcpy(&words[kHash], &hash, sizeof hash);
  return words;
}

BlockTable::BlockTable(std::span<const int32_t> words) : words_(words) {
  constexpr const char* kMalformed = "the layout tensor is not one that a BlockLayout made";
  require(words.size() > kHeaderWords, kMalformed);
  shape_ = TableShape::checked(words[kBlock], words[kSequenceLength], words[kNumHeads]);
  shape_.num_patterns = words[kNumPatterns];
  shape_.period = words[kPeriod];
  shape_.unidirectional = words[kUnidirectional] != 0;
  const size_t last_offset = offset_index(shape_, shape_.num_patterns, 0);
  require(shape_.period > 0 && last_offset < words.size() &&
              std::cmp_equal(words[last_offset], words.size()),
          kMalformed);
}

uint64_t BlockTable::hash() const {
  uint64_t hash = 0;
  std::memcpy(&hash, &words_[kHash], sizeof hash);
  return hash;
}

int BlockTable::pattern(int head) const {
  return words_[kHeaderWords + head];
}

BlockSet BlockTable::row(int pattern, int row) const {
  const size_t index = offset_index(shape_, pattern, row);
  return words_.subspan(words_[index], words_[index + 1] - words_[index]);
}

bool BlockTable::has_block(Interval heads, Interval rows, Interval columns) const {
  const Folding folding = shape_.folding();
  std::set<int> seen;
  bool found = false;
  for (int head = heads.begin; head < heads.end && !found; ++head) {
    if (!seen.insert(pattern(head)).second) continue;
    for (int index = rows.begin; index < rows.end && !found; ++index) {
      for_each_interval(row(pattern(head), index), [&](Interval blocks) {
        found = found || folding.clip(blocks, columns).size() > 0;
      });
    }
  }
  return found;
}

double BlockTable::density() const {
  const int blocks = shape_.blocks();
  if (blocks == 0) return 0;
  double set = 0;
  for (int head = 0; head < shape_.num_heads; ++head) {
    for (int n = 0; n < blocks; ++n) {
      set += static_cast<double>(count_blocks(row(pattern(head), n)));
    }
  }
  return set / blocks / blocks / shape_.num_heads;
}

// A column's intervals begin and end where a row differs from the one before it in folded order.
// So the time follows the number of intervals, not of blocks.
BlockSets BlockTable::columns(int pattern) const {
  const Folding folding = shape_.folding();
  BlockSets columns;
  columns.offsets.resize(folding.blocks() + 1);
  std::vector<std::pair<int32_t, int32_t>> ends;  // With their columns, in the order of the rows.
  std::vector<int32_t> changed;
  BlockSet previous;
  for (int index = 0; index < folding.extent(); ++index) {
    const int block = folding.unfold(index);
    const BlockSet current = block < folding.blocks() ? row(pattern, block) : BlockSet{};
    changed.clear();
    std::ranges::set_symmetric_difference(previous, current, std::back_inserter(changed));
    for_each_interval(changed, [&](Interval interval) {
      for (int n = interval.begin; n < interval.end; ++n) {
        ++columns.offsets[ends.emplace_back(folding.unfold(n), index).first];
      }
    });
    previous = current;
  }
  // A counting sort: each offset runs back from its column's end to its beginning.
  std::partial_sum(columns.offsets.begin(), columns.offsets.end(), columns.offsets.begin());
  columns.ends.resize(ends.size());
  std::ranges::reverse(ends);
  for (const auto& [column, end] : ends) columns.ends[--columns.offsets[column]] = end;
  return columns;
}

}  // namespace seqweave::layout
