// The statistics of queries as 16 more columns of a product's depth, so that the tensor cores
// subtract them. A lane that owns keys would otherwise read those of 16 queries in each step, and
// such reads wait while a product takes all the bandwidth of shared memory.
#pragma once

#include <cfloat>

#include "attention/kernels/sm90/tile.cuh"

namespace seqweave::kernels::sm90 {

/// A float32 as the exact sum of three bfloat16, and a zero.
struct alignas(8) Summands {
  uint16_t bits[4];

  __device__ __forceinline__ static Summands of(float value) {
    Summands summands{};
#pragma unroll
    for (int n = 0; n < 3; ++n) {
      const uint32_t leading = __float_as_uint(value) & 0xffff0000;
      summands.bits[n] = leading >> 16;
      value -= __uint_as_float(leading);
    }
    return summands;
  }
};

/// Eight columns of an operand's row.
struct alignas(16) FoldedRow {
  Summands lse;  ///< Over the scale, which makes it comparable with q . k.
  Summands out_dot_grad;

  /// From statistics whose log-sum-exp is natural.
  __device__ __forceinline__ static FoldedRow of(RowStatistics row, float scale) {
    const float lse = fminf(fmaxf(row.scaled_lse / scale, -FLT_MAX), FLT_MAX);
    return {Summands::of(lse), Summands::of(row.out_dot_grad)};
  }
};

struct alignas(128) FoldedStatistics {
  FoldedRow rows[kSlotTokens];
};

/// The left operand that subtracts one of the two statistics from each column of a product.
class alignas(128) Subtraction {
 public:
  /// A warp calls it. An async-proxy fence and a barrier must follow.
  __device__ __forceinline__ void init(Summands FoldedRow::* statistic) {
    // Both halves of the depth read the same eight columns.
    constexpr uint16_t kMinusHalf = 0xbf00;
    if (lane() >= kRows) return;
    rows_[lane()] = {};
    rows_[lane()].*statistic = {{kMinusHalf, kMinusHalf, kMinusHalf}};
  }

  /// As `wgmma::start` for c = a * b, less the statistic of each column's query.
  template <class Element, int kDepth, int kSlots, class A, class B>
  __device__ __forceinline__ void start(RegisterTile<1, kSlots>& c, const A& a, const B& b,
                                        const FoldedStatistics (&queries)[kSlots]) const {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    wgmma::multiply_all<Element>(c, false, a, b, std::make_integer_sequence<int, kDepth>{});
    wgmma::multiply<__nv_bfloat16>(c.at[0], operand(rows_, 0), operand(queries, sizeof rows_),
                                   true);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

 private:
  static constexpr int kRows = 8;

  /// It has no swizzle, and `stride` bytes lead from eight rows to the next eight.
  __device__ __forceinline__ static wgmma::SharedOperand<false> operand(const void* rows,
                                                                        uint64_t stride) {
    return {stride / 16 << 32 | ptx::shared_address(rows) / 16};
  }

  FoldedRow rows_[kRows];
};

}  // namespace seqweave::kernels::sm90
