// The shapes in which the Hopper kernels exist. It needs no CUDA.
#pragma once

#include "attention/kernels/params.h"

namespace seqweave::kernels::sm90 {

/// 0 if there are no such kernels.
constexpr int max_head_dim(Terms terms) {
  if (terms == Terms::kAll) return 0;
  return terms == Terms::kPlain ? 512 : (terms == Terms::kGeneral ? 256 : 128);
}

/// Whether a backward of one pass lets the products subtract the queries' statistics. Any other
/// term would have to come first, and at head dim 64 the registers forbid the order that gains by
/// it.
SEQWEAVE_HOST_DEVICE constexpr bool folds_statistics(int dim, Terms terms) {
  return dim == 128 && terms == Terms::kPlain;
}

/// A warp has registers for a result of so many columns. A wider one is computed in parts.
constexpr int kMaxResultColumns = 256;

/// The keys' head dim of the kernels that serve a call: 64, 128, 192, 256 or 512. TMA fills the
/// columns past a tensor's width with zeros.
constexpr int padded_head_dim(int key_width, int value_width, Terms terms) {
  const int width = greater(key_width, value_width);
  if (width <= 128) return width <= 64 ? 64 : 128;
  if (width <= 192 && value_width <= 128 && terms == Terms::kPlain) return 192;
  return width <= 256 ? 256 : 512;
}

inline int padded_head_dim(const AttentionParams& params) {
  return padded_head_dim(params.k.width, params.v.width, params.terms());
}

/// The values' head dim of those kernels.
SEQWEAVE_HOST_DEVICE constexpr int padded_value_dim(int dim) {
  return dim == 192 ? 128 : dim;
}

/// The slots that a narrow work item owns: 64 rows. It streams less where neighbouring rows have
/// unlike lists. Up to head dim 128 two blocks share an SM, so that one computes while the other
/// begins or ends a short item.
constexpr int kNarrowSlots = 4;

/// Whether any pass has both widths.
constexpr bool has_narrow_items(int dim, Terms terms) {
  return dim <= 192 && terms == Terms::kPlain;
}

/// The slots that a wide work item owns.
SEQWEAVE_HOST_DEVICE constexpr int wide_slots(Pass pass, int dim, Terms terms) {
  if (pass != Pass::kForward && dim > (pass == Pass::kKeyValueGradient ? 192 : 256)) return 4;
  // At head dim 64 the softmax takes as long as the products, and a third consumer helps hide it.
  return pass == Pass::kForward && dim == 64 && terms == Terms::kPlain ? 12 : 8;
}

/// The fewest slots that an item of the pass can own.
constexpr int narrow_slots(Pass pass, int dim, Terms terms) {
  const bool exists =
      has_narrow_items(dim, terms) && (dim <= 128 || pass == Pass::kKeyValueGradient);
  return exists ? kNarrowSlots : wide_slots(pass, dim, terms);
}

/// How a pass makes do with the registers that its results leave.
enum class Form : uint8_t {
  kUsual,
  kSerial,  ///< A consumer holds one tile of scores at a time.
  kPaired,  ///< Two consumers share the same 64 rows.
};

SEQWEAVE_HOST_DEVICE constexpr Form form_of(Pass pass, int dim, int owned_slots) {
  if (pass == Pass::kForward || dim <= 128) return Form::kUsual;
  if (owned_slots == kNarrowSlots) return Form::kPaired;
  return pass == Pass::kKeyValueGradient ? Form::kSerial : Form::kUsual;
}

SEQWEAVE_HOST_DEVICE constexpr int consumer_warps(Pass pass, int dim, int owned_slots) {
  return form_of(pass, dim, owned_slots) == Form::kPaired ? 2 * owned_slots : owned_slots;
}

SEQWEAVE_HOST_DEVICE constexpr int blocks_per_sm(int consumer_warps) {
  return consumer_warps == kNarrowSlots ? 2 : 1;
}

/// Whether there is a kernel that gives all three gradients. The others lack the registers.
SEQWEAVE_HOST_DEVICE constexpr bool has_one_pass(int owned_slots, int dim, Terms terms) {
  return owned_slots != kNarrowSlots &&
         (dim == 128 || dim == 192 || (dim == 64 && terms == Terms::kPlain));
}

/// The floats that a plain backward keeps for each query of each head: two statistics, and dq if it
/// has one pass. Folded statistics take twice the room.
constexpr int workspace_floats(int key_width, int value_width) {
  const int dim = padded_head_dim(key_width, value_width, Terms::kPlain);
  const int slots = wide_slots(Pass::kKeyValueGradient, dim, Terms::kPlain);
  return (folds_statistics(dim, Terms::kPlain) ? 4 : 2) +
         (has_one_pass(slots, dim, Terms::kPlain) ? dim : 0);
}

}  // namespace seqweave::kernels::sm90
