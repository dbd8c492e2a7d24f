#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace seqweave::launcher {

/// How the ranks of a model group hold a weight.
enum class Split : uint8_t {
  kShard,       ///< Each holds its own part.
  kWhole,       ///< Each holds all of it, and gets the whole gradient.
  kUsedInPart,  ///< Each holds all of it but uses a part, so their gradients add up.
};

/// A float32 master weight. The model rounds it to the training type where it uses it.
struct Parameter {
  at::Tensor value;
  Split split;
};

}  // namespace seqweave::launcher
