#pragma once

#include <cfloat>
#include <cmath>

#include "attention/kernels/common/fragment.cuh"

namespace seqweave::kernels {

constexpr float kLog2E = 1.4426950408889634F;

/// How two softmaxes over different scores of one row join, from their log-sum-exps.
struct SoftmaxUnion {
  float lse;
  float own_share;
  float other_share;

  __device__ __forceinline__ static SoftmaxUnion of(float own_lse, float other_lse) {
    const float max = fmaxf(own_lse, other_lse);
    if (max == -INFINITY) return {max, 0, 0};
    const float own = __expf(own_lse - max);
    const float other = __expf(other_lse - max);
    const float sum = own + other;
    return {max + __logf(sum), __fdividef(own, sum), __fdividef(other, sum)};
  }
};

/// The natural log-sum-exp of each of a lane's rows.
template <int kRows>
struct LogSumExp {
  float at[kRows][2];

  /// Lets one more score, which has no value, into a finished softmax.
  template <int kColumns>
  __device__ __forceinline__ void add_sink(float sink, RegisterTile<kRows, kColumns>& out) {
    if (sink == -INFINITY) return;
    float factor[kRows][2];
    for_each_row<kRows>([&](int m, int half) {
      const SoftmaxUnion both = SoftmaxUnion::of(at[m][half], sink);
      factor[m][half] = both.own_share;
      at[m][half] = both.lse;
    });
    out.scale_rows(factor);
  }
};

/// A weight is 2 to the power of (score * before - shift) * after. `after` is 1 or log2(e).
struct ExponentScale {
  float before;
  float after;

  __device__ __forceinline__ float weight(float score, float shift) const {
    return ptx::exp2(fmaf(score, before, -shift) * after);
  }
};

/// The running shift and sum of each of a lane's rows. A shift moves, to the row's maximum, only
/// when a score passes it by a margin, so most steps need no exchange between lanes and no
/// correction.
template <int kRows>
class OnlineSoftmax {
 public:
  __device__ __forceinline__ explicit OnlineSoftmax(ExponentScale scale) : scale_(scale) {
    for_each_row<kRows>([&](int m, int half) { rows_[m][half] = {-INFINITY, 0}; });
  }

  /// What earlier steps' results must be multiplied by, now that shifts have moved.
  struct Correction {
    float factor[kRows][2];
    bool is_needed;

    template <int kColumns>
    __device__ __forceinline__ void apply(RegisterTile<kRows, kColumns>& out) const {
      if (is_needed) out.scale_rows(factor);
    }
  };

  /// Turns a step's scores into unnormalised weights.
  template <int kColumns>
  __device__ __forceinline__ Correction step(RegisterTile<kRows, kColumns>& scores) {
    float top[kRows][2];
    find_lane_maxima(scores, top);
    bool any_passes = false;
    for_each_row<kRows>(
        [&](int m, int half) { any_passes |= passes(rows_[m][half], top[m][half]); });
    Correction correction;
    correction.is_needed = __any_sync(ptx::kAllLanes, any_passes);
    if (correction.is_needed) {
      for_each_row<kRows>([&](int m, int half) {
        const float maximum = row_maximum(top[m][half]);
        correction.factor[m][half] =
            raise(rows_[m][half], maximum, passes(rows_[m][half], maximum));
      });
    }
    float shift[kRows][2];
    for_each_row<kRows>([&](int m, int half) { shift[m][half] = finite(rows_[m][half].shift); });
    scores.for_each([&](float& score, int m, int, int i) {
      score = scale_.weight(score, shift[m][Fragment::half(i)]);
      rows_[m][Fragment::half(i)].sum += score;
    });
    return correction;
  }

  /// A later step that seldom needs maxima: it tries the shifts as they are, and the sums show
  /// whether a score has passed them by far. It corrects `out` itself.
  template <class Element, int kColumns, int kOutColumns>
  __device__ __forceinline__ void step_on_trial(RegisterTile<kRows, kColumns>& scores,
                                                Weights<Element, kRows, kColumns>& weights,
                                                RegisterTile<kRows, kOutColumns>& out) {
    // Of a lane's weights in a row. A failed trial is dear, so this is wider than the other margin.
    constexpr float kMaxSum = 256;
    static_assert(kColumns * Fragment::kSize / 2 < kMaxSum, "a shift must not fall");
    float sums[kRows][2];
    weigh(scores, weights, sums);
    float largest = sums[0][0];
    for_each_row<kRows>([&](int m, int half) { largest = fmaxf(largest, sums[m][half]); });
    if (__any_sync(ptx::kAllLanes, largest > kMaxSum)) {
      float top[kRows][2];
      find_lane_maxima(scores, top);
      float factor[kRows][2];
      for_each_row<kRows>([&](int m, int half) {
        factor[m][half] =
            raise(rows_[m][half], row_maximum(top[m][half]), row_maximum(sums[m][half]) > kMaxSum);
      });
      out.scale_rows(factor);
      weigh(scores, weights, sums);
    }
    for_each_row<kRows>([&](int m, int half) { rows_[m][half].sum += sums[m][half]; });
  }

  /// Makes the compiler finish the last step here, where its sums hide behind its exponentials.
  __device__ __forceinline__ void settle() const {
    for_each_row<kRows>([&](int m, int half) { ptx::use(rows_[m][half].sum); });
  }

  /// Normalises `out`, times `gain`. A row that saw no key gives zeros and -inf.
  template <int kColumns>
  __device__ __forceinline__ LogSumExp<kRows> finish(RegisterTile<kRows, kColumns>& out,
                                                     float gain) {
    LogSumExp<kRows> lse;
    float factor[kRows][2];
    for_each_row<kRows>([&](int m, int half) {
      float sum = rows_[m][half].sum;
      sum += __shfl_xor_sync(ptx::kAllLanes, sum, 1);
      sum += __shfl_xor_sync(ptx::kAllLanes, sum, 2);
      factor[m][half] = sum == 0 ? 0 : __fdividef(gain, sum);
      lse.at[m][half] = scale_.after == 1 ? (rows_[m][half].shift + __log2f(sum)) * (1 / kLog2E)
                                          : rows_[m][half].shift + __logf(sum);
    });
    out.scale_rows(factor);
    return lse;
  }

 private:
  // Weights then reach 2^4, which float16 holds. A score far above all the earlier ones still moves
  // the shift, so a row's one dominant weight is 1, which rounding does not change.
  static constexpr float kMarginBase2 = 4;

  struct Row {
    float shift;  ///< -inf until the row has seen a key.
    float sum;    ///< Of this lane's columns only.
  };

  /// For subtracting from a row that is masked so far, where -inf minus -inf would give NaN.
  __device__ __forceinline__ static float finite(float shift) {
    return shift == -INFINITY ? 0 : shift;
  }

  __device__ __forceinline__ bool passes(const Row& row, float score) const {
    return fmaf(score, scale_.before, scale_.after == 1 ? -kMarginBase2 : -kMarginBase2 / kLog2E) >
           row.shift;
  }

  template <int kColumns>
  __device__ __forceinline__ static void find_lane_maxima(RegisterTile<kRows, kColumns>& scores,
                                                          float (&top)[kRows][2]) {
    // Two chains for each row, because a maximum takes several cycles.
    float chains[kRows][2][2];
    scores.for_each([&](float& score, int m, int n, int i) {
      float& chain = chains[m][Fragment::half(i)][i % 2];
      chain = n == 0 && i < 4 ? score : fmaxf(chain, score);
    });
    for_each_row<kRows>(
        [&](int m, int half) { top[m][half] = fmaxf(chains[m][half][0], chains[m][half][1]); });
  }

  /// Over the four lanes that share a row.
  __device__ __forceinline__ static float row_maximum(float value) {
    value = fmaxf(value, __shfl_xor_sync(ptx::kAllLanes, value, 1));
    return fmaxf(value, __shfl_xor_sync(ptx::kAllLanes, value, 2));
  }

  /// Leaves the scores as they are. In a row that has seen no key, a key gets an infinite weight.
  template <class Element, int kColumns>
  __device__ __forceinline__ void weigh(RegisterTile<kRows, kColumns>& scores,
                                        Weights<Element, kRows, kColumns>& weights,
                                        float (&sums)[kRows][2]) const {
    float left = 0;
    scores.for_each([&](float& score, int m, int n, int i) {
      const int half = Fragment::half(i);
      const float weight = scale_.weight(score, fmaxf(rows_[m][half].shift, -FLT_MAX));
      sums[m][half] = n == 0 && i == 2 * half ? weight : sums[m][half] + weight;
      if (i % 2 == 1) weights.at[m][n][i / 2] = ptx::pack<Element>(left, weight);
      left = weight;
    });
  }

  /// Returns the row's correction. No other row has a say, so none can change this one's bits.
  __device__ __forceinline__ float raise(Row& row, float top, bool moves) const {
    const float shift = moves ? __fmul_rn(top, scale_.before) : row.shift;
    const float factor = ptx::exp2((row.shift - finite(shift)) * scale_.after);
    row = {shift, row.sum * factor};
    return factor;
  }

  ExponentScale scale_;
  Row rows_[kRows][2];
};

}  // namespace seqweave::kernels
