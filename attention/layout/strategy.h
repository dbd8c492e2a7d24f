// The choice among the Hopper kernels, from the structure of the mask.
#pragma once

#include "attention/kernels/sm90/shapes.h"
#include "attention/layout/tile_plan.h"

namespace seqweave::layout {

/// The slots that the work items of each pass own.
struct HopperStrategy {
  int forward_slots;
  int key_slots;
  int query_slots;  ///< 0 if backward has one pass.

  bool operator==(const HopperStrategy&) const = default;
};

/// `table` is null without a layout. Of the tensors of `params` it reads only the widths.
HopperStrategy hopper_strategy(const kernels::AttentionParams& params, const BlockTable* table);
HopperStrategy hopper_strategy(const kernels::AttentionParams& params,
                               const kernels::BlockSelection& selection);

/// The partial results that a plain backward without a layout keeps on an H100, for items of keys
/// that it splits. Of `params` it reads the batch, the heads, the mask and the widths of k and v.
int64_t key_partial_bytes(const kernels::AttentionParams& params);

}  // namespace seqweave::layout
