#pragma once

#include <ATen/core/Tensor.h>

#include "seqweave/config.h"

namespace seqweave::launcher {

/// Rotary position embedding for one shard, pairing column i with i + dim / 2 as Transformers does.
class Rotary {
 public:
  Rotary(const ModelConfig& model, const at::Tensor& positions);

  /// Rotates a [batch, tokens, heads, dim] tensor that holds the shard from `first_token` on.
  [[nodiscard]] at::Tensor operator()(const at::Tensor& heads, int64_t first_token) const;

 private:
  at::Tensor cos_;
  at::Tensor signed_sin_;
};

}  // namespace seqweave::launcher
