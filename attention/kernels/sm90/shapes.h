// The shapes in which the Hopper kernels exist. It needs no CUDA.
#pragma once

#include "attention/kernels/params.h"

namespace seqweave::kernels::sm90 {

constexpr int kMaxHeadDim = 128;

/// The head dim that a kernel is compiled for; TMA fills the columns past the real one with zeros.
SEQWEAVE_HOST_DEVICE constexpr int padded_head_dim(int head_dim) {
  return head_dim <= 64 ? 64 : 128;
}

/// The slots that a narrow work item owns: 64 rows. It streams less where neighbouring rows have
/// unlike lists, and two blocks share an SM, so that one computes while the other begins or ends a
/// short item. There are no general kernels for it.
constexpr int kNarrowSlots = 4;

SEQWEAVE_HOST_DEVICE constexpr int blocks_per_sm(int owned_slots) {
  return owned_slots == kNarrowSlots ? 2 : 1;
}

/// The slots that a wide work item owns.
SEQWEAVE_HOST_DEVICE constexpr int wide_slots(Pass pass, int head_dim, bool is_general) {
  // At head dim 64 the softmax takes as long as the products, and a third consumer helps hide it.
  return pass == Pass::kForward && head_dim <= 64 && !is_general ? 12 : 8;
}

/// Whether there is a kernel that gives all three gradients. The others lack the registers.
SEQWEAVE_HOST_DEVICE constexpr bool has_one_pass(int owned_slots, int head_dim, bool is_general) {
  return owned_slots != kNarrowSlots && (head_dim > 64 || !is_general);
}

}  // namespace seqweave::kernels::sm90
