#include <gtest/gtest.h>

#include "support/lru_cache.h"

namespace seqweave::test {
namespace {

TEST(Cache, DropsTheLeastRecentlyUsedToStayWithinItsCost) {
  LruCache<int, size_t> cache(100, [](size_t bytes) { return bytes; });
  const auto is_kept = [&](int key, size_t bytes) {
    bool kept = true;
    cache.get(key, [&] {
      kept = false;
      return bytes;
    });
    return kept;
  };
  EXPECT_FALSE(is_kept(1, 40));
  EXPECT_FALSE(is_kept(2, 60));
  EXPECT_TRUE(is_kept(1, 40));
  EXPECT_FALSE(is_kept(3, 1));
  EXPECT_TRUE(is_kept(1, 40));
  EXPECT_FALSE(is_kept(2, 60));

  EXPECT_FALSE(is_kept(4, 1000));
  EXPECT_TRUE(is_kept(4, 1000));
  EXPECT_FALSE(is_kept(2, 60));
}

}  // namespace
}  // namespace seqweave::test
