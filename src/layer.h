// DistributedAttention without torch::nn::Module, whose headers are slow to compile.
#pragma once

#include "seqweave/attention.h"
#include "seqweave/mesh.h"
#include "seqweave/sharding.h"
#include "src/head_plan.h"
#include "support/tensors.h"

namespace seqweave::comm {
class Proposal;
}

namespace seqweave::detail {

class Layer {
 public:
  Layer(const Mesh& mesh, int64_t num_heads, int64_t num_kv_heads, bool sequence_first,
        LocalAttention attention);

  /// `sharding` may be null.
  [[nodiscard]] at::Tensor forward(Tensors qkv, const AttentionOptions& options,
                                   const Sharding* sharding, bool training) const;

  [[nodiscard]] const HeadPlan& plan() const { return plan_; }

  /// Of this rank's heads after the exchange.
  [[nodiscard]] Placement placement(int64_t batch, int64_t sequence_length) const;

 private:
  void check_shards(const Tensors& qkv) const;
  void propose(comm::Proposal& proposal, const Tensors& qkv, const AttentionOptions& options) const;
  [[nodiscard]] at::Tensor shared_seed(const at::Tensor& like) const;

  Mesh mesh_;
  HeadPlan plan_;
  bool sequence_first_;
  LocalAttention attention_;
};

}  // namespace seqweave::detail
