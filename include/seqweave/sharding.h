#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "seqweave/mesh.h"
#include "seqweave/options.h"

namespace seqweave {

/// A label that takes no part in the loss.
constexpr int64_t kIgnoredLabel = -100;

/// The whole sequences of one sequence group; each of its ranks passes the same. All tensors are
/// [batch, tokens], and only `tokens` is required.
struct Batch {
  at::Tensor tokens{};
  /// Aligned with the tokens, not shifted. Unset means the tokens themselves.
  at::Tensor labels{};
  at::Tensor key_mask{};      ///< As in AttentionOptions.
  at::Tensor document_ids{};  ///< As in AttentionOptions.
};

struct ShardedBatch;

/// Which tokens each rank of a sequence group holds, with the batch's padding and documents.
class Sharding {
 public:
  [[nodiscard]] int64_t sequence_length() const;
  /// The positions that a rank holds, in the order it holds them.
  [[nodiscard]] std::vector<TokenRun> runs(int rank) const;
  /// This rank's part of a tensor that spans the whole sequence along `dim`. Differentiable.
  [[nodiscard]] at::Tensor shard(const at::Tensor& whole, int64_t dim = 1) const;

  [[nodiscard]] const at::Tensor& key_mask() const { return key_mask_; }
  [[nodiscard]] const at::Tensor& document_ids() const { return document_ids_; }

 private:
  friend ShardedBatch shard_batch(const Mesh& mesh, const Batch& batch);
  Sharding() = default;

  std::vector<TokenRun> runs_;  // One per rank.
  int rank_ = 0;
  at::Tensor key_mask_;
  at::Tensor document_ids_;
};

/// One rank's part of a batch, on the mesh's device.
struct ShardedBatch {
  at::Tensor tokens;  ///< [batch, local tokens]
  at::Tensor labels;  ///< [batch, local tokens]: what follows each token, or kIgnoredLabel.
  at::Tensor
      positions;  ///< [local tokens]: positions in the whole sequence, for rotary embeddings.
  Sharding sharding;
};

/// Deals out shards whose lengths differ by at most one. Labels are shifted before the split, so
/// none is lost between shards; none reaches into another document, or from or to padding.
ShardedBatch shard_batch(const Mesh& mesh, const Batch& batch);

/// Joins the sequence group's shards along `dim`, on every rank. In backward a shard gets the sum
/// of all ranks' gradients, so divide a loss that every rank computes whole by the group's size.
at::Tensor gather_sequence(const Mesh& mesh, const at::Tensor& shard, int64_t dim = 1);
at::Tensor gather_sequence(const Mesh& mesh, const at::Tensor& shard, const Sharding& sharding,
                           int64_t dim = 1);

}  // namespace seqweave
