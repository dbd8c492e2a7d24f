#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace seqweave {

enum class SparsityMode { kDense, kFixed, kVariable, kBigBird, kLongformer, kLocal };

/// Whether per-head patterns count the model's heads, or restart on each model-parallel rank as
/// DeepSpeed's do.
enum class HeadNumbering { kGlobal, kPerModelRank };

/// A block-sparse pattern for any length: the `sparse_attention` section of a config, with the same
/// names and defaults. A mode reads only its own fields (docs/sparse-layouts.md).
struct SparsityConfig {
  SparsityMode mode = SparsityMode::kFixed;
  int64_t block = 16;
  bool different_layout_per_head = false;
  /// Unset means true for `kLocal` and false for the other modes.
  std::optional<bool> unidirectional{};
  bool horizontal_global_attention = false;
  int64_t num_local_blocks = 4;
  int64_t num_global_blocks = 1;
  int64_t num_different_global_patterns = 1;
  int64_t num_random_blocks = 0;
  std::vector<int64_t> local_window_blocks{4};
  std::vector<int64_t> global_block_indices{0};
  std::optional<std::vector<int64_t>> global_block_end_indices{};
  int64_t num_sliding_window_blocks = 3;
  int64_t seed = 0;
  /// If set, the model must have this many heads.
  std::optional<int64_t> num_heads{};
  HeadNumbering head_numbering = HeadNumbering::kGlobal;

  bool operator==(const SparsityConfig&) const = default;
};

}  // namespace seqweave
