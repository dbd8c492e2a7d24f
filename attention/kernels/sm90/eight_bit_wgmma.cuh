// A warpgroup's 8-bit matrix products: 64 rows and 32 deep. Neither operand can be transposed.
#pragma once

#include "attention/kernels/sm90/wgmma.cuh"

namespace seqweave::kernels::wgmma {

/// An operand in shared memory without a swizzle. Its cores lie kDepthBytes apart along the depth,
/// and kRowBytes apart across it.
template <int kDepthBytes, int kRowBytes>
struct CoreOperand {
  /// What each 32 of the depth add to the descriptor.
  static constexpr int kStep = 2 * kDepthBytes / 16;
  /// The descriptor's words. They are apart, so that a step's addition needs no carry.
  static constexpr uint32_t kHigh = kRowBytes / 16;
  uint32_t low;

  __device__ __forceinline__ explicit CoreOperand(const void* first)
      : low(ptx::shared_address(first) / 16 | kDepthBytes / 16 << 16) {}
};

/// 128 columns of INT32 accumulators, which lie as those of a `RegisterTile` do.
struct IntegerTile {
  /// Keeps each from being negative. Its bits are then those of a subnormal float with the same
  /// number of units, so it needs no conversion.
  static constexpr int kBias = 32 * 255 * 255;

  struct {
    int x[Fragment::kSize];
  } at[1][8];
};

/// integer * 2^-22 * factor + term, for one of those accumulators and a factor below 2.
__device__ __forceinline__ float scale_integer(int integer, float factor, float term) {
  float result;
  // In PTX, so that no compiler flag can flush it to zero.
  asm("fma.rn.f32 %0, %1, %2, %3;"
      : "=f"(result)
      : "f"(__int_as_float(integer)), "f"(factor * 0x1p127F), "f"(term));
  return result;
}

/// The product of weights with values that end in a core of ones.
template <int kColumns>
struct SummedTile {
  RegisterTile<1, kColumns> values;
  float sums[4];  ///< Those of the lane's two rows, each twice.
};

// clang-format off
#define SEQWEAVE_EIGHT(as, n) \
  as(c[n].x[0]), as(c[n].x[1]), as(c[n].x[2]), as(c[n].x[3]), \
  as(c[n].x[4]), as(c[n].x[5]), as(c[n].x[6]), as(c[n].x[7])
#define SEQWEAVE_AS64(as) \
  SEQWEAVE_EIGHT(as, 0), SEQWEAVE_EIGHT(as, 1), SEQWEAVE_EIGHT(as, 2), SEQWEAVE_EIGHT(as, 3)
#define SEQWEAVE_AS128(as) SEQWEAVE_AS64(as), \
  SEQWEAVE_EIGHT(as, 4), SEQWEAVE_EIGHT(as, 5), SEQWEAVE_EIGHT(as, 6), SEQWEAVE_EIGHT(as, 7)
#define SEQWEAVE_CORES(name, low, high) " .reg .b64 " name "; mov.b64 " name ", {%" #low ", %" #high "};"
#define SEQWEAVE_WORDS(x, X) "r"(x.low + kStep * X::kStep), "n"(X::kHigh)
#define SEQWEAVE_INT8(as, adds, type) \
  asm volatile("{" SEQWEAVE_CORES("a", 64, 65) SEQWEAVE_CORES("b", 66, 67) \
               " wgmma.mma_async.sync.aligned.m64n128k32.s32." type "." type \
               " {" SEQWEAVE_NAMES128 "}, a, b, " #adds "; }" \
               : SEQWEAVE_AS128(as) \
               : SEQWEAVE_WORDS(a, A), SEQWEAVE_WORDS(b, B))
#define SEQWEAVE_E4M3(as, adds, dim, n, sum_names, left_names, i0, i1) \
  asm volatile("{" SEQWEAVE_CORES("b", i0, i1) \
               " wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3" \
               " {" SEQWEAVE_NAMES##dim ", " sum_names "}, {" left_names "}, b, " #adds ", 1, 1; }" \
               : SEQWEAVE_AS##dim(as), as(sums[0]), as(sums[1]), as(sums[2]), as(sums[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), SEQWEAVE_WORDS(b, B))
#define SEQWEAVE_E4M3_AT_ANY_WIDTH(as, adds) \
  if constexpr (kColumns == 4) \
    SEQWEAVE_E4M3(as, adds, 64, 72, "%32, %33, %34, %35", "%36, %37, %38, %39", 40, 41); \
  else SEQWEAVE_E4M3(as, adds, 128, 136, "%64, %65, %66, %67", "%68, %69, %70, %71", 72, 73)

// The first step only writes its accumulators, whose registers are therefore free until then.
template <int kStep, bool kIsBias, class A, class B>
__device__ __forceinline__ void multiply_bytes(IntegerTile& tile, A a, B b) {
  auto& c = tile.at[0];
  if constexpr (kIsBias) SEQWEAVE_INT8("=r", 0, "u8");
  else SEQWEAVE_INT8("+r", 1, "s8");
}

/// Starts one step of a product, as a group. `a` must not change until that is done.
template <int kStep, int kColumns, class B>
__device__ __forceinline__ void start_step(SummedTile<kColumns>& tile, const uint32_t (&a)[4], B b) {
  static_assert(kColumns == 4 || kColumns == 8, "no product has this width");
  auto& c = tile.values.at[0];
  auto& sums = tile.sums;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  if constexpr (kStep == 0) { SEQWEAVE_E4M3_AT_ANY_WIDTH("=f", 0); }
  else { SEQWEAVE_E4M3_AT_ANY_WIDTH("+f", 1); }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// clang-format on

/// Calls `visit(DepthStep<n>{})` for each 32 of the depth.
template <int kDepth, class Visit>
__device__ __forceinline__ void for_each_step(Visit visit) {
  [&]<int... kSteps>(std::integer_sequence<int, kSteps...>) {
    (visit(DepthStep<kSteps>{}), ...);
  }(std::make_integer_sequence<int, kDepth / 32>{});
}

/// Starts c = kBias + a * b as one group. `full_core` holds bytes of 255.
template <int kDepth, class A, class B>
__device__ __forceinline__ void start_bytes(IntegerTile& c, A a, B b, const void* full_core) {
  static_assert(kDepth * 127 * 127 <= IntegerTile::kBias);
  const CoreOperand<0, 0> full(full_core);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  multiply_bytes<0, true>(c, full, full);
  for_each_step<kDepth>(
      [&]<int kStep>(DepthStep<kStep>) { multiply_bytes<kStep, false>(c, a, b); });
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void pin(IntegerTile& tile) {
#pragma unroll
  for (auto& fragment : tile.at[0]) {
#pragma unroll
    for (int& value : fragment.x) asm volatile("" : "+r"(value)::"memory");
  }
}

template <int kColumns>
__device__ __forceinline__ void pin(SummedTile<kColumns>& tile) {
  pin(tile.values);
#pragma unroll
  for (float& sum : tile.sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int kSteps>
__device__ __forceinline__ void pin(uint32_t (&operand)[kSteps][4]) {
#pragma unroll
  for (int n = 0; n < 4 * kSteps; ++n) asm volatile("" : "+r"(operand[n / 4][n % 4])::"memory");
}

}  // namespace seqweave::kernels::wgmma
