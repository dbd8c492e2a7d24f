#pragma once

#include <cmath>

#include "attention/kernels/common/fragment.cuh"

namespace seqweave::kernels {

constexpr float kLog2E = 1.4426950408889634F;

/// The running maximum and sum of each of a lane's rows.
template <int kRows>
class OnlineSoftmax {
 public:
  __device__ __forceinline__ explicit OnlineSoftmax(float scale) : scale_base2_(scale * kLog2E) {
    for_each_row([&](int m, int half) {
      max_[m][half] = -INFINITY;
      sum_[m][half] = 0;
    });
  }

  /// What earlier steps' results must be multiplied by, now that the maxima are higher.
  struct Correction {
    float factor[kRows][2];
    bool is_needed;  ///< Late in a long list most steps raise no maximum.

    template <int kColumns>
    __device__ __forceinline__ void apply(RegisterTile<kRows, kColumns>& out) const {
      if (!is_needed) return;
      out.for_each([&](float& value, int m, int, int i) { value *= factor[m][Fragment::half(i)]; });
    }
  };

  /// Turns a step's scores into unnormalised weights.
  template <int kColumns>
  __device__ __forceinline__ Correction step(RegisterTile<kRows, kColumns>& scores) {
    float old_max[kRows][2];
    for_each_row([&](int m, int half) { old_max[m][half] = max_[m][half]; });
    scores.for_each([&](float& score, int m, int, int i) {
      max_[m][Fragment::half(i)] = fmaxf(max_[m][Fragment::half(i)], score);
    });
    Correction correction;
    bool raised = false;
    float shift[kRows][2];
    for_each_row([&](int m, int half) {
      float& max = max_[m][half];
      max = fmaxf(max, __shfl_xor_sync(ptx::kAllLanes, max, 1));
      max = fmaxf(max, __shfl_xor_sync(ptx::kAllLanes, max, 2));
      raised |= max != old_max[m][half];
      shift[m][half] = base2_shift(max);
      correction.factor[m][half] =
          ptx::exp2(__fmul_rn(old_max[m][half], scale_base2_) - shift[m][half]);
      sum_[m][half] *= correction.factor[m][half];
    });
    correction.is_needed = __any_sync(ptx::kAllLanes, raised);
    scores.for_each([&](float& score, int m, int, int i) {
      score = ptx::exp2(fmaf(score, scale_base2_, -shift[m][Fragment::half(i)]));
      sum_[m][Fragment::half(i)] += score;
    });
    return correction;
  }

  /// Normalises `out`, times `gain`, and calls `report(m, half, log_sum_exp)` for each row. A row
  /// that saw no key gives zeros and -inf.
  template <int kOutColumns, class Report>
  __device__ __forceinline__ void finish(RegisterTile<kRows, kOutColumns>& out, float gain,
                                         Report report) {
    float factor[kRows][2];
    for_each_row([&](int m, int half) {
      float sum = sum_[m][half];
      sum += __shfl_xor_sync(ptx::kAllLanes, sum, 1);
      sum += __shfl_xor_sync(ptx::kAllLanes, sum, 2);
      factor[m][half] = sum == 0 ? 0 : __fdividef(gain, sum);
      report(m, half, (base2_shift(max_[m][half]) + __log2f(sum)) * (1 / kLog2E));
    });
    out.for_each([&](float& value, int m, int, int i) { value *= factor[m][Fragment::half(i)]; });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ static void for_each_row(Visit visit) {
#pragma unroll
    for (int row = 0; row < 2 * kRows; ++row) visit(row / 2, row % 2);
  }

  // Zero for a row that is masked so far, where -inf minus -inf would give NaN.
  __device__ __forceinline__ float base2_shift(float max) const {
    return max == -INFINITY ? 0 : __fmul_rn(max, scale_base2_);
  }

  float scale_base2_;
  float max_[kRows][2];
  float sum_[kRows][2];  // This lane's columns only, until `finish`.
};

/// The softmax weight of a score, from its row's statistics.
__device__ __forceinline__ float softmax_weight(float score, float scale, float lse_base2) {
  return ptx::exp2(fmaf(score, scale * kLog2E, -lse_base2));
}

/// The gradient of a scaled score, from that of its weight.
__device__ __forceinline__ float score_gradient(float weight, float grad, float out_dot_grad) {
  return weight * (grad - out_dot_grad);
}

}  // namespace seqweave::kernels
