// The bytes of the tensors in a step of `train`, calculated from the config.
#pragma once

#include <c10/core/DeviceType.h>

#include <cstdint>

#include "launcher/commands/splits.h"

namespace seqweave::launcher {

/// What a rank holds at one moment.
struct HeldBytes {
  double weights = 0;  ///< With the optimiser's moments.
  double gradients = 0;
  double activations = 0;  ///< The batches, and what is saved for backward.
  double temporaries = 0;

  [[nodiscard]] double total() const { return weights + gradients + activations + temporaries; }
};

/// Of the busiest rank.
struct StepMemory {
  HeldBytes peak;
  /// Two lower bounds of the peak, which hold on any kernel. The first is for any length.
  double least_for_weights = 0;
  double least = 0;
  double offloaded = 0;  ///< What the host holds for a GPU, before PyTorch rounds it up.
};

/// For a config whose keys and values are shaped like its queries. On a GPU, `"auto"` is bfloat16.
StepMemory step_memory(const Config& config, const MeshSplit& split, c10::DeviceType device);

/// A `train.seq_len` whose peak on a GPU is at most `bytes`, while that of one more token is above
/// it or the config's limits. 0 if not even the shortest fits.
int64_t longest_length(Config config, const MeshSplit& split, double bytes);

}  // namespace seqweave::launcher
