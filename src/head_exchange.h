#pragma once

#include <cstdint>
#include <vector>

#include "attention/definition.h"
#include "seqweave/communicator.h"
#include "src/head_plan.h"

namespace seqweave {

/// The all-to-all between sequence shards and head shards, one message per pair of ranks.
///
/// A message is [tokens, batch, q + k + v heads, dim]. Token-major messages from all ranks join
/// into the whole sequence however long the shards are, so the kernels read them where they land.
class HeadExchange final : public detail::Route {
 public:
  /// `tokens` has each rank's shard length. `token_major` is the memory order of returned shards.
  HeadExchange(Communicator group, HeadPlan plan, std::vector<int64_t> tokens, bool token_major);

  [[nodiscard]] Tensors to_heads(const Tensors& shards) const override;
  /// A KV head that comes back from several ranks is summed, in float32 or wider.
  [[nodiscard]] Tensors to_tokens(const Tensors& heads) const override;
  void together(const char* operation, const std::function<void()>& work) const override;

 private:
  struct Messages;

  /// The heads of tensor `n` that go to a rank, counted from the first of the caller's tensor.
  [[nodiscard]] HeadRange heads_for(int rank, size_t n) const;
  /// The messages that hold this rank's tokens, one for each rank's heads.
  [[nodiscard]] Messages token_side(const Tensors& like) const;
  /// The element counts of the messages that hold this rank's heads, one for each rank's tokens.
  [[nodiscard]] std::vector<int64_t> head_side_counts(const at::Tensor& joined) const;
  [[nodiscard]] std::vector<int64_t> head_counts(int rank, size_t tensors) const;

  Communicator group_;
  HeadPlan plan_;
  std::vector<int64_t> tokens_;
  bool token_major_;
};

}  // namespace seqweave
