#pragma once

#include <cstdint>

namespace seqweave {

/// Consecutive heads.
struct HeadRange {
  int64_t first = 0;
  int64_t count = 0;

  bool operator==(const HeadRange&) const = default;
};

/// Some query heads, and the KV heads that they use.
struct HeadShare {
  HeadRange query{};
  HeadRange kv{};

  bool operator==(const HeadShare&) const = default;
};

}  // namespace seqweave
