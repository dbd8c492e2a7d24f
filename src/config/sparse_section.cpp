#include <algorithm>

#include "attention/layout/modes.h"
#include "src/config/names.h"
#include "src/config/sections.h"

namespace seqweave::config {
namespace {

using enum SparsityMode;

/// Reads each key only for the modes that have it; the others ignore it, as in DeepSpeed.
class ModeReader {
 public:
  ModeReader(Section& section, SparsityMode mode) : section_(section), mode_(mode) {}

  /// Whether the chosen mode is one of `modes`.
  bool takes(std::string_view key, std::initializer_list<SparsityMode> modes) {
    const auto has_key = [&](SparsityMode mode) { return std::ranges::count(modes, mode) > 0; };
    if (section_.find(key) != nullptr) {
      std::erase_if(fitting_modes_, [&](const auto& mode) { return !has_key(mode.second); });
      if (!has_key(mode_)) foreign_keys_.push_back(key);
    }
    return has_key(mode_);
  }

  template <class Value>
  void read(std::string_view key, Value& value, std::initializer_list<SparsityMode> modes) {
    if (takes(key, modes)) section_.read(key, value);
  }

  /// DeepSpeed would run such a section as `fixed`, which is rarely what its author meant.
  void reject_foreign_keys() const {
    if (foreign_keys_.empty()) return;
    fail<ConfigError>(
        "sparse_attention has no \"mode\", which means \"fixed\", but {} belong{} to another mode; "
        "add \"mode\": \"{}\"",
        fmt::join(foreign_keys_, " and "), foreign_keys_.size() == 1 ? "s" : "",
        fitting_modes_.empty() ? "..." : fitting_modes_.front().first);
  }

 private:
  Section& section_;
  SparsityMode mode_;
  Choices<SparsityMode> fitting_modes_ = mode_names();
  std::vector<std::string_view> foreign_keys_;
};

SparsityMode read_mode(Section& section) {
  const Json* given = section.find("mode");
  if (given != nullptr && given->is_string()) {
    for (const auto& [name, mode] : mode_names()) {
      if (name == lower_case(given->get<std::string>())) return mode;
    }
  }
  SparsityMode mode = kFixed;
  section.read_choice("mode", mode, mode_names());
  return mode;
}

}  // namespace

SparsityConfig read_sparse_attention(Section& section) {
  SparsityConfig config{.mode = read_mode(section)};
  section.read("block", config.block);
  section.read("seed", config.seed);
  section.read("num_heads", config.num_heads, int64_t{1});
  section.read_choice("head_numbering", config.head_numbering, head_numbering_names());

  ModeReader reader(section, config.mode);
  if (reader.takes("attention", {kFixed, kVariable, kBigBird, kLongformer, kLocal})) {
    section.read_choice("attention", config.unidirectional, direction_names());
  }
  reader.read("different_layout_per_head", config.different_layout_per_head,
              {kFixed, kVariable, kBigBird, kLongformer});
  reader.read("horizontal_global_attention", config.horizontal_global_attention,
              {kFixed, kVariable});
  reader.read("num_local_blocks", config.num_local_blocks, {kFixed});
  reader.read("num_global_blocks", config.num_global_blocks, {kFixed, kBigBird});
  reader.read("num_different_global_patterns", config.num_different_global_patterns, {kFixed});
  reader.read("num_random_blocks", config.num_random_blocks, {kVariable, kBigBird});
  reader.read("local_window_blocks", config.local_window_blocks, {kVariable});
  reader.read("global_block_indices", config.global_block_indices, {kVariable, kLongformer});
  reader.read("global_block_end_indices", config.global_block_end_indices,
              {kVariable, kLongformer});
  reader.read("num_sliding_window_blocks", config.num_sliding_window_blocks,
              {kBigBird, kLongformer, kLocal});

  section.reject_unknown_keys();
  if (!section.has("mode")) reader.reject_foreign_keys();
  layout::validate(config);
  return config;
}

}  // namespace seqweave::config
