#include "src/head_plan.h"

#include <algorithm>

#include "support/check.h"

namespace seqweave {

HeadRange deal(int64_t total, int64_t parts, int64_t index) {
  const int64_t longer = total % parts;
  return {.first = total / parts * index + std::min(index, longer),
          .count = total / parts + (index < longer ? 1 : 0)};
}

HeadPlan::HeadPlan(int64_t num_heads, int64_t num_kv_heads, Ranks ranks) : num_heads_(num_heads) {
  require<ConfigError>(num_heads > 0 && num_kv_heads > 0 && num_heads % num_kv_heads == 0,
                       "the head counts must be positive and the KV heads must divide the query "
                       "heads, got {} query heads and {} KV heads",
                       num_heads, num_kv_heads);
  require<ConfigError>(num_heads % ranks.model_size == 0,
                       "model_parallel_size {} does not divide {} heads", ranks.model_size,
                       num_heads);
  group_size_ = num_heads / num_kv_heads;
  model_share_ = with_kv_heads(deal(num_heads, ranks.model_size, ranks.model_rank));
  const HeadRange heads = model_share_.query;
  require<ConfigError>(ranks.sequence_size <= heads.count,
                       "sequence_parallel_size {} is more than the {} heads of a model rank ({} "
                       "heads, model_parallel_size {}); each rank needs at least one",
                       ranks.sequence_size, heads.count, num_heads, ranks.model_size);
  for (int rank = 0; rank < ranks.sequence_size; ++rank) {
    const HeadRange part = deal(heads.count, ranks.sequence_size, rank);
    shares_.push_back(with_kv_heads({.first = heads.first + part.first, .count = part.count}));
  }
}

bool HeadPlan::shares_kv_heads() const {
  int64_t sent = 0;
  for (const HeadShare& share : shares_) sent += share.kv.count;
  return sent > model_share_.kv.count;
}

HeadShare HeadPlan::with_kv_heads(HeadRange query) const {
  const int64_t first = query.first / group_size_;
  const int64_t last = (query.first + query.count - 1) / group_size_;
  return {.query = query, .kv = {.first = first, .count = last - first + 1}};
}

}  // namespace seqweave
