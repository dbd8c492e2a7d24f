// The choice among the Hopper kernels, from the structure of the mask.
#pragma once

#include "attention/kernels/sm90/shapes.h"
#include "attention/layout/tile_plan.h"

namespace seqweave::layout {

/// The slots that work items own, and whether dq gets a pass of its own.
struct HopperStrategy {
  int forward_slots;
  int backward_slots;
  bool two_passes;

  bool operator==(const HopperStrategy&) const = default;
};

/// `table` is null without a layout. It reads no tensor of `params`.
HopperStrategy hopper_strategy(const kernels::AttentionParams& params, const BlockTable* table);

}  // namespace seqweave::layout
