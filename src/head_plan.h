#pragma once

#include <cstdint>
#include <vector>

#include "seqweave/heads.h"

namespace seqweave {

/// Part `index` of `total` things dealt into `parts` runs whose lengths differ by at most one.
HeadRange deal(int64_t total, int64_t parts, int64_t index);

/// Which heads each rank of one sequence group attends with. Indices are the model's.
class HeadPlan {
 public:
  struct Ranks {
    int model_size;
    int model_rank;
    int sequence_size;
  };

  /// Throws a ConfigError, with the numbers, if the heads cannot be divided.
  HeadPlan(int64_t num_heads, int64_t num_kv_heads, Ranks ranks);

  [[nodiscard]] int64_t num_heads() const { return num_heads_; }
  [[nodiscard]] int64_t num_kv_heads() const { return num_heads_ / group_size_; }
  [[nodiscard]] int64_t group_size() const { return group_size_; }
  /// The heads of the caller's tensors.
  [[nodiscard]] const HeadShare& of_model_rank() const { return model_share_; }
  [[nodiscard]] const HeadShare& of_sequence_rank(int rank) const { return shares_[rank]; }
  /// Whether some KV head goes to several ranks.
  [[nodiscard]] bool shares_kv_heads() const;

 private:
  [[nodiscard]] HeadShare with_kv_heads(HeadRange query) const;

  int64_t num_heads_;
  int64_t group_size_ = 1;
  HeadShare model_share_;
  std::vector<HeadShare> shares_;
};

}  // namespace seqweave
