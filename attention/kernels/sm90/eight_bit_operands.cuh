// q, k and v in 8 bits, as the quantisation leaves them in the workspace.
//
// They are stored by slots, each as wgmma reads it, so a plain copy gathers a tile. Rows that a
// slot does not hold, padded keys and the columns past a tensor's width are zeros. Each head ends
// with a slot that holds nothing, which stands in for a tile's spare slots.
#pragma once

#include "attention/kernels/common/fragment.cuh"

namespace seqweave::kernels::sm90 {

/// The keys of one step of the main kernel.
constexpr int kStepSlots = 8;

/// wgmma reads an operand without a swizzle in cores: 8 rows with 16 bytes of the depth each.
constexpr int kCoreRows = 8;
constexpr int kCoreDepth = 16;
constexpr int kCoreBytes = kCoreRows * kCoreDepth;

/// The transposed values end with a core of ones, so that their product also sums the weights.
SEQWEAVE_HOST_DEVICE constexpr int value_rows(int dim) {
  return dim + kCoreRows;
}

/// A slot's keys as the lanes hold their scores: 0, 1, 8, 9 in the first, 2, 3, 10, 11 in the next.
/// With the values in this order, scores become the left operand of a product where they are.
__device__ constexpr int key_at(int place) {
  return place / 4 * 2 + place % 2 + (place & 2) * 4;
}

/// A query's score, in base 2, is `scale` times the product with a scaled key, plus `offset`.
struct alignas(8) QueryScale {
  float scale;   ///< Positive, so that it leaves a hidden score at -inf.
  float offset;  ///< The score against the keys' mean. Only the log-sum-exp needs it.
};

struct ColumnStatistics;

struct QuantisedOperands {
  /// INT8 [heads, slots, 2, dim / 16] cores. The keys lack their mean, and both are rotated.
  uint8_t *q, *k;
  uint8_t* v;                    ///< E4M3 [heads, slots, value_rows, 16 places].
  QueryScale* query_scales;      ///< [heads, slots, 16 rows]
  float* key_scales;             ///< [heads, slots, 16 places]
  float* key_means;              ///< [heads, dim]
  float* value_scales;           ///< [heads, dim]
  ColumnStatistics* statistics;  ///< What the last two are made of.
  int query_slots, key_slots;    ///< Of each head: whole steps, with an empty slot.
  int kv_heads;
  size_t bytes;

  /// Lays them out from `memory` on, which may be null if only `bytes` is wanted.
  static QuantisedOperands in(void* memory, const AttentionParams& params);

  /// Where a head's slots start among those of all samples and heads.
  __device__ __forceinline__ int64_t first_query_slot(const AttentionParams& params, int sample,
                                                      int head) const {
    return int64_t{sample * params.heads.count + head} * query_slots;
  }
  __device__ __forceinline__ int64_t first_key_slot(int sample, int kv_head) const {
    return int64_t{sample * kv_heads + kv_head} * key_slots;
  }
};

/// Rounds four floats into one register of E4M3.
__device__ __forceinline__ uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t packed;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(packed)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return packed;
}

/// Enqueues the kernels that fill `operands`.
cudaError_t quantise(const AttentionParams& params, const QuantisedOperands& operands,
                     cudaStream_t stream);

}  // namespace seqweave::kernels::sm90
