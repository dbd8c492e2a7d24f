#pragma once

#include <ATen/core/Tensor.h>

#include "seqweave/config.h"

namespace seqweave::launcher {

/// The angles of the rotary position embedding for one shard, as float32 [tokens, head dim / 2].
struct Rotary {
  Rotary(const ModelConfig& model, const at::Tensor& positions);

  at::Tensor cos;
  at::Tensor sin;
};

}  // namespace seqweave::launcher
