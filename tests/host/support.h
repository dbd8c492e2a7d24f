#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <random>
#include <string>
#include <string_view>

#include "seqweave/error.h"
#include "seqweave/sparsity.h"

namespace seqweave::test {

/// A file of outside data, if SEQWEAVE_TEST_DATA names its folder.
inline std::optional<std::filesystem::path> outside_data(const char* name) {
  const char* folder = std::getenv("SEQWEAVE_TEST_DATA");
  if (folder == nullptr || *folder == '\0') return std::nullopt;
  return std::filesystem::path(folder) / name;
}

/// Expects `call` to throw an exception whose message holds each of `parts`.
template <class Exception = Error, class Call>
void expect_error(const Call& call, std::initializer_list<std::string_view> parts) {
  try {
    call();
    ADD_FAILURE() << "no error, but expected one that says: " << *parts.begin();
  } catch (const Exception& error) {
    for (const std::string_view part : parts) {
      EXPECT_NE(std::string_view(error.what()).find(part), std::string_view::npos)
          << "\"" << part << "\" is not in: " << error.what();
    }
  }
}

/// The same draws on every platform.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  /// Both ends included.
  int between(int least, int most) {
    return least + static_cast<int>(engine_() % static_cast<uint64_t>(most - least + 1));
  }
  bool one_in(int n) { return between(1, n) == 1; }

  template <class Value>
  Value pick(std::initializer_list<Value> values) {
    return values.begin()[between(0, static_cast<int>(values.size()) - 1)];
  }

  SparsityConfig sparsity() {
    SparsityConfig config{.mode = static_cast<SparsityMode>(between(0, 5)),
                          .block = pick({16, 16, 16, 32, 48, 64}),
                          .different_layout_per_head = !one_in(3),
                          .unidirectional = one_in(2)};
    config.horizontal_global_attention = config.unidirectional == false && one_in(2);
    config.num_global_blocks = between(1, 3);
    const int spans_per_window = between(1, 4);
    config.num_local_blocks = config.num_global_blocks * spans_per_window;
    if (config.different_layout_per_head) {
      config.num_different_global_patterns = between(1, spans_per_window);
    }
    config.num_random_blocks = between(0, 2);
    config.local_window_blocks = {between(0, 3), between(1, 4)};
    config.global_block_indices = {between(-1, 2), between(3, 9)};
    if (one_in(2)) {
      config.global_block_end_indices = config.global_block_indices;
      for (int64_t& end : *config.global_block_end_indices) end += between(1, 3);
    }
    config.num_sliding_window_blocks = between(0, 5);
    config.seed = between(0, 1000);
    return config;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace seqweave::test
