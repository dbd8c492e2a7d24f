#include "attention/layout/modes.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "attention/layout/block_table.h"
#include "support/check.h"
#include "support/hash.h"

namespace seqweave::layout {
namespace {

// Far above any block count, and far enough below 2^63 that sums and doubles cannot overflow.
constexpr int64_t kMaxCount = int64_t{1} << 40;

void require_at_least(std::string_view key, int64_t value, int64_t least) {
  require<ConfigError>(value >= least, "sparse_attention.{} must be at least {}, got {}", key,
                       least, value);
  require<ConfigError>(value <= kMaxCount, "sparse_attention.{} must be at most {}, got {}", key,
                       kMaxCount, value);
}

void validate_fixed(const SparsityConfig& config) {
  const int64_t window = config.num_local_blocks;
  const int64_t global = config.num_global_blocks;
  const int64_t patterns = config.num_different_global_patterns;
  require_at_least("num_local_blocks", window, 1);
  require_at_least("num_global_blocks", global, 1);
  require_at_least("num_different_global_patterns", patterns, 1);
  require<ConfigError>(window % global == 0,
                       "sparse_attention.num_global_blocks ({}) must divide num_local_blocks ({})",
                       global, window);
  require<ConfigError>(patterns <= window / global,
                       "sparse_attention.num_different_global_patterns is {}, but a window of {} "
                       "blocks has room for {} patterns of {} global blocks",
                       patterns, window, window / global, global);
  require<ConfigError>(patterns == 1 || config.different_layout_per_head,
                       "sparse_attention.num_different_global_patterns is {}, which needs "
                       "\"different_layout_per_head\": true",
                       patterns);
}

void validate_windows(const std::vector<int64_t>& windows) {
  for (const int64_t window : windows) require_at_least("local_window_blocks", window, 0);
  require<ConfigError>(!windows.empty() && windows.back() > 0,
                       "sparse_attention.local_window_blocks must end in a positive size, which "
                       "repeats to the end of the sequence; got {}",
                       windows);
}

void validate_spans(const SparsityConfig& config) {
  const std::vector<int64_t>& starts = config.global_block_indices;
  for (const int64_t start : starts) require_at_least("global_block_indices", start, -kMaxCount);
  if (!config.global_block_end_indices) return;
  const std::vector<int64_t>& ends = *config.global_block_end_indices;
  require<ConfigError>(ends.size() == starts.size(),
                       "sparse_attention.global_block_end_indices has {} entries, but "
                       "global_block_indices has {}",
                       ends.size(), starts.size());
  for (size_t n = 0; n < starts.size(); ++n) {
    require_at_least("global_block_end_indices", ends[n], starts[n] + 1);
  }
}

struct Span {
  int64_t begin;
  int64_t end;

  [[nodiscard]] bool contains(int64_t block) const { return begin <= block && block < end; }
};

/// The global spans of `variable` and `bslongformer`.
std::vector<Span> listed_spans(const SparsityConfig& config, int64_t blocks) {
  const auto wrap = [&](int64_t index) {
    return index < 0 ? std::max<int64_t>(index + blocks, 0) : index;
  };
  std::vector<Span> spans;
  for (size_t n = 0; n < config.global_block_indices.size(); ++n) {
    const int64_t start = config.global_block_indices[n];
    if (config.global_block_end_indices) {
      spans.push_back({wrap(start), wrap((*config.global_block_end_indices)[n])});
    } else {
      require<ConfigError>(start >= -blocks || blocks == 0,
                           "sparse_attention.global_block_indices holds {}, but the sequence has "
                           "only {} blocks",
                           start, blocks);
      spans.push_back({wrap(start), wrap(start) + 1});
    }
  }
  return spans;
}

/// Writes one row of one pattern, in the terms of docs/sparse-layouts.md.
class RowRules {
 public:
  RowRules(const SparsityConfig& config, const std::vector<Span>& spans, int64_t blocks,
           int pattern, int row, BlockSetBuilder& columns)
      : config_(config),
        spans_(spans),
        blocks_(blocks),
        pattern_(pattern),
        row_(row),
        limit_(is_unidirectional(config) ? row + 1 : blocks),
        columns_(columns) {}

  void write() {
    switch (config_.mode) {
      case SparsityMode::kDense:
        columns_.add(0, blocks_);
        break;
      case SparsityMode::kFixed:
        fixed();
        break;
      case SparsityMode::kVariable:
        variable_window();
        for (const Span span : spans_) global_span(span);
        random_blocks(blocks_);
        break;
      case SparsityMode::kBigBird:
        band();
        global_cross({0, config_.num_global_blocks});
        random_blocks(limit_);
        break;
      case SparsityMode::kLongformer:
        band();
        for (const Span span : spans_) global_cross(span);
        break;
      case SparsityMode::kLocal:
        band();
        break;
    }
  }

 private:
  void add_up_to_limit(int64_t begin, int64_t end) { columns_.add(begin, std::min(end, limit_)); }

  void band() {
    const int64_t reach = config_.num_sliding_window_blocks / 2;
    add_up_to_limit(row_ - reach, row_ + reach + 1);
  }

  void global_cross(Span span) {
    add_up_to_limit(span.begin, span.end);
    if (span.contains(row_)) add_up_to_limit(0, blocks_);
  }

  // As in DeepSpeed, a unidirectional row that reaches a span's first block takes all of the span.
  void global_span(Span span) {
    if (span.begin < limit_) columns_.add(span.begin, span.end);
    if (config_.horizontal_global_attention && span.contains(row_)) columns_.add(0, blocks_);
  }

  void fixed() {
    const int64_t window = config_.num_local_blocks;
    const int64_t width = config_.num_global_blocks;
    const int64_t own_window = row_ / window * window;
    add_up_to_limit(own_window, own_window + window);

    const int64_t offset = window - (1 + pattern_) * width;
    const int64_t whole_windows_end = blocks_ / window * window;
    if (whole_windows_end > 0) {
      const int64_t starts_end = std::min(whole_windows_end - width + 1, limit_);
      for (int64_t n = 0; n < width; ++n) columns_.add(offset + n, starts_end + n, window);
    }
    if (own_window < whole_windows_end) {
      global_span({own_window + offset, own_window + offset + width});
    }
    if (whole_windows_end == blocks_) return;
    const int64_t start = blocks_ < width ? std::max<int64_t>(0, 2 * blocks_ - width)
                                          : std::min(whole_windows_end + offset, blocks_ - width);
    global_span({start, start + width});
  }

  void variable_window() {
    int64_t begin = 0;
    for (const int64_t size : config_.local_window_blocks) {
      if (row_ < begin + size) {
        add_up_to_limit(begin, begin + size);
        return;
      }
      begin += size;
    }
    const int64_t size = config_.local_window_blocks.back();
    begin += (row_ - begin) / size * size;
    add_up_to_limit(begin, begin + size);
  }

  // Floyd's sampling, over a hash: the standard distributions differ between platforms.
  void random_blocks(int64_t pool) {
    if (config_.num_random_blocks >= pool) {
      columns_.add(0, pool);
      return;
    }
    std::set<int64_t> drawn;
    for (int64_t last = pool - config_.num_random_blocks; last < pool; ++last) {
      const uint64_t draw = Hash(config_.seed, pattern_, row_, last).value();
      const auto candidate = static_cast<int64_t>(draw % static_cast<uint64_t>(last + 1));
      drawn.insert(drawn.contains(candidate) ? last : candidate);
    }
    for (const int64_t block : drawn) columns_.add(block, block + 1);
  }

  const SparsityConfig& config_;
  const std::vector<Span>& spans_;
  int64_t blocks_;
  int pattern_;
  int64_t row_;
  int64_t limit_;  // The end of the columns that the direction allows.
  BlockSetBuilder& columns_;
};

bool has_listed_spans(SparsityMode mode) {
  return mode == SparsityMode::kVariable || mode == SparsityMode::kLongformer;
}

bool has_random_blocks(SparsityMode mode) {
  return mode == SparsityMode::kVariable || mode == SparsityMode::kBigBird;
}

int64_t count_patterns(const SparsityConfig& config, int64_t heads) {
  if (!config.different_layout_per_head) return 1;
  if (config.mode == SparsityMode::kFixed) {
    return std::min(config.num_different_global_patterns, heads);
  }
  return has_random_blocks(config.mode) && config.num_random_blocks > 0 ? heads : 1;
}

}  // namespace

bool is_unidirectional(const SparsityConfig& config) {
  return config.mode != SparsityMode::kDense &&
         config.unidirectional.value_or(config.mode == SparsityMode::kLocal);
}

uint64_t hash_of(const SparsityConfig& config) {
  return Hash(config.mode, config.block, config.different_layout_per_head, config.unidirectional,
              config.horizontal_global_attention, config.num_local_blocks, config.num_global_blocks,
              config.num_different_global_patterns, config.num_random_blocks,
              config.local_window_blocks, config.global_block_indices,
              config.global_block_end_indices, config.num_sliding_window_blocks, config.seed,
              config.num_heads, config.head_numbering)
      .value();
}

void validate(const SparsityConfig& config) {
  const SparsityMode mode = config.mode;
  require<ConfigError>(config.block > 0 && config.block % kernels::kSlotTokens == 0 &&
                           config.block <= kernels::kMaxSequenceLength,
                       "sparse_attention.block must be a positive multiple of {}, got {}",
                       kernels::kSlotTokens, config.block);
  if (mode == SparsityMode::kFixed) validate_fixed(config);
  if (mode == SparsityMode::kVariable) validate_windows(config.local_window_blocks);
  if (has_listed_spans(mode)) validate_spans(config);
  if (has_random_blocks(mode)) require_at_least("num_random_blocks", config.num_random_blocks, 0);
  if (mode == SparsityMode::kBigBird) {
    require_at_least("num_global_blocks", config.num_global_blocks, 0);
  }
  if (mode == SparsityMode::kFixed || mode == SparsityMode::kVariable) {
    require<ConfigError>(!config.horizontal_global_attention || !is_unidirectional(config),
                         "sparse_attention.horizontal_global_attention looks ahead, so it needs "
                         "\"attention\": \"bidirectional\"");
  } else if (mode != SparsityMode::kDense) {
    require_at_least("num_sliding_window_blocks", config.num_sliding_window_blocks, 0);
  }
}

std::vector<int32_t> encode_mode(const SparsityConfig& config, int64_t num_heads,
                                 int64_t sequence_length, int64_t model_parallel_size) {
  validate(config);
  TableShape shape = TableShape::checked(config.block, sequence_length, num_heads);
  require<ConfigError>(config.num_heads.value_or(num_heads) == num_heads,
                       "sparse_attention.num_heads is {}, but the model has {} heads",
                       config.num_heads.value_or(0), num_heads);
  require<ConfigError>(model_parallel_size > 0 && num_heads % model_parallel_size == 0,
                       "model_parallel_size {} does not divide {} heads", model_parallel_size,
                       num_heads);
  const int64_t numbered_heads = config.head_numbering == HeadNumbering::kPerModelRank
                                     ? num_heads / model_parallel_size
                                     : num_heads;
  shape.num_patterns = static_cast<int>(count_patterns(config, numbered_heads));
  shape.unidirectional = is_unidirectional(config);
  // Folded, a fixed row is one interval per block of its window; unfolded, one per window.
  const int64_t window = config.num_local_blocks;
  if (config.mode == SparsityMode::kFixed && window <= shape.blocks() / window) {
    shape.period = static_cast<int>(window);
  }

  std::vector<int> pattern_of_head(num_heads);
  for (int head = 0; head < num_heads; ++head) {
    pattern_of_head[head] = static_cast<int>(head % numbered_heads % shape.num_patterns);
  }
  const std::vector<Span> spans =
      has_listed_spans(config.mode) ? listed_spans(config, shape.blocks()) : std::vector<Span>{};
  return BlockTable::encode(
      shape, pattern_of_head, [&](int pattern, int row, BlockSetBuilder& columns) {
        RowRules(config, spans, shape.blocks(), pattern, row, columns).write();
      });
}

}  // namespace seqweave::layout
