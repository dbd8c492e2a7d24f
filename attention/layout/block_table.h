// A block layout as one array of 32-bit words, so that it can travel in a tensor.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "attention/layout/block_set.h"

namespace seqweave::layout {

constexpr int64_t kMaxHeads = 1 << 16;

/// A pattern is the layout of one head. Heads with the same pattern share its storage.
struct TableShape {
  int block;
  int sequence_length;
  int num_heads;
  int num_patterns;
  int period;
  bool unidirectional;

  /// Checks the three sizes and fills in the rest for one bidirectional pattern.
  static TableShape checked(int64_t block, int64_t sequence_length, int64_t num_heads);

  [[nodiscard]] int blocks() const { return kernels::ceil_div(sequence_length, block); }
  [[nodiscard]] Folding folding() const { return {blocks(), period}; }
};

/// Reads the words; it does not own them.
class BlockTable {
 public:
  /// Adds the columns of one row of one pattern.
  using RowWriter = std::function<void(int pattern, int row, BlockSetBuilder& columns)>;

  static std::vector<int32_t> encode(const TableShape& shape, std::span<const int> pattern_of_head,
                                     const RowWriter& write_row);

  explicit BlockTable(std::span<const int32_t> words);

  [[nodiscard]] const TableShape& shape() const { return shape_; }
  /// Of all the words, computed when they were written.
  [[nodiscard]] uint64_t hash() const;
  [[nodiscard]] int pattern(int head) const;
  [[nodiscard]] BlockSet row(int pattern, int row) const;

  /// The share of blocks that are set, over all heads.
  [[nodiscard]] double density() const;

  /// Whether one of the heads has a block in these rows and columns.
  [[nodiscard]] bool has_block(Interval heads, Interval rows, Interval columns) const;

  /// For each column of a pattern, the rows that hold it.
  [[nodiscard]] BlockSets columns(int pattern) const;

  /// Calls `visit(column)` for each block of a row.
  template <class Visit>
  void for_each_block(int pattern, int row_index, const Visit& visit) const {
    const Folding folding = shape_.folding();
    for_each_interval(row(pattern, row_index), [&](Interval interval) {
      for (int n = interval.begin; n < interval.end; ++n) visit(folding.unfold(n));
    });
  }

 private:
  std::span<const int32_t> words_;
  TableShape shape_{};
};

}  // namespace seqweave::layout
