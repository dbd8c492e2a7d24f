// All that happens to scores between two matrix products. Every kernel applies it through this
// file.
#pragma once

#include <cstdint>

#include "attention/kernels/common/owned_slots.cuh"
#include "attention/kernels/dropout.h"

namespace seqweave::kernels {

/// What a kernel must give `OnlineSoftmax`: a general step scales its scores itself.
template <bool kGeneral>
__device__ __forceinline__ float softmax_scale(const AttentionParams& params) {
  return kGeneral ? 1 : params.scale;
}

/// One warp's part of a step: kRows owned slots, from `first` on, against kColumns streamed ones.
/// `query_head(n)` is the query head of the scores against streamed slot n. Only a general step
/// knows softcap, ALiBi and dropout.
template <bool kGeneral, int kRows, int kColumns, Side kSide, int kOwned, class Streamed,
          class QueryHead>
class WarpStep {
 public:
  using Scores = RegisterTile<kRows, kColumns>;

  /// Draws the dropout.
  __device__ __forceinline__ WarpStep(const AttentionParams& params, int sample,
                                      const OwnedSlots<kSide, kOwned>& owned, int first,
                                      const Streamed* streamed, bool needs_mask,
                                      QueryHead query_head)
      : params_(params),
        owned_(owned),
        streamed_(streamed),
        query_head_(query_head),
        sample_(sample),
        first_(first),
        needs_mask_(needs_mask) {
    if (has_dropout()) draw_dropout();
  }

  /// Forward: turns the products q . k into unnormalised weights.
  __device__ __forceinline__ auto weigh(Scores& scores, OnlineSoftmax<kRows>& softmax) const {
    complete(scores, [](float, int, int, int) {});
    const auto correction = softmax.step(scores);
    drop(scores);
    return correction;
  }

  /// Backward: turns the products q . k into weights, and the products dout . v into the gradients
  /// of the scaled scores. `grad` is not touched before `await_grad()`, and `statistics(m, n, i)`
  /// gives those of an element's query. The weights lack dropout's `keep_scale`.
  template <class Statistics, class AwaitGrad>
  __device__ __forceinline__ void differentiate(Scores& scores, Scores& grad,
                                                const Statistics& statistics,
                                                AwaitGrad await_grad) const {
    const auto exponentiate = [&] {
      const float scale = softmax_scale<kGeneral>(params_) * kLog2E;
      scores.for_each([&](float& score, int m, int n, int i) {
        score = ptx::exp2(fmaf(score, scale, -statistics(m, n, i).lse_base2));
      });
    };
    if constexpr (kGeneral) {
      // In this order no third tile has to hold the derivative of the softcap.
      await_grad();
      drop(grad);
      grad.for_each([&](float& value, int m, int n, int i) {
        value = value * params_.dropout.keep_scale - statistics(m, n, i).out_dot_grad;
      });
      complete(scores,
               [&](float derivative, int m, int n, int i) { grad.at[m][n].x[i] *= derivative; });
      exponentiate();
    } else {
      mask(scores);
      exponentiate();
      await_grad();
    }
    grad.for_each([&](float& value, int m, int n, int i) {
      // Else ptxas reads the statistics of all eight slots ahead, and spills.
      if (kSide == Side::kKeys && n == 4 && i == 0) ptx::use(grad.at[m][3].x[Fragment::kSize - 1]);
      if (!kGeneral) value -= statistics(m, n, i).out_dot_grad;
      value *= scores.at[m][n].x[i];
    });
    drop(scores);
  }

 private:
  static_assert(kRows * kColumns * Fragment::kSize <= 64 || !kGeneral,
                "`kept_` has a bit for each score");

  __device__ static constexpr int bit(int m, int n, int i) {
    return (n * kRows + m) * Fragment::kSize + i;
  }

  __device__ __forceinline__ bool has_dropout() const {
    return kGeneral && params_.dropout.seed != nullptr;
  }

  __device__ __forceinline__ int row_position(int m, int i) const {
    return owned_.slots[first_ + m].position + Fragment::row(Fragment::half(i));
  }

  __device__ __forceinline__ int column_position(int n, int i) const {
    return streamed_[n].position + Fragment::column(i);
  }

  __device__ __forceinline__ void mask(Scores& scores) const {
    if (needs_mask_) owned_.hide(scores, params_.mask, sample_, first_, streamed_);
  }

  /// From products to what the softmax takes. Calls `capped(derivative, m, n, i)` under a softcap.
  template <class Capped>
  __device__ __forceinline__ void complete(Scores& scores, Capped capped) const {
    if constexpr (kGeneral) {
      if (params_.softcap > 0) {
        const float inner = __fdividef(params_.scale, params_.softcap);
        scores.for_each([&](float& score, int m, int n, int i) {
          const float squashed = ptx::tanh(score * inner);
          capped(1 - squashed * squashed, m, n, i);
          score = squashed * params_.softcap;
        });
      } else {
        scores.scale(params_.scale);
      }
      if (params_.alibi_slopes != nullptr) subtract_alibi(scores);
    }
    mask(scores);
  }

  __device__ __forceinline__ void subtract_alibi(Scores& scores) const {
    scores.for_each([&](float& score, int m, int n, int i) {
      // One conversion serves a fragment: its other elements lie at fixed offsets.
      const auto corner = static_cast<float>(row_position(m, 0) - column_position(n, 0));
      const float offset = Fragment::half(i) * 8 - Fragment::column_offset(i);
      score -= __ldg(params_.alibi_slopes + query_head_(n)) * fabsf(corner + offset);
    });
  }

  __device__ __forceinline__ void draw_dropout() {
    const auto seed = static_cast<uint64_t>(*params_.dropout.seed);
    // Not unrolled: the registers are full, and this way the draws hold few of them.
#pragma unroll 1
    for (int n = 0; n < kColumns; ++n) {
      const auto key = [&](Side side, int position) {
        return dropout::token_key<uint32_t>(
            dropout::stream<uint32_t>(side, seed, seed >> 32,
                                      params_.dropout.first_sample + sample_,
                                      params_.heads.first + query_head_(n)),
            position);
      };
      uint32_t bits = 0;
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
#pragma unroll
        for (int i = 0; i < Fragment::kSize; ++i) {
          const uint32_t draw = dropout::draw(key(kSide, row_position(m, i)),
                                              key(other(kSide), column_position(n, i)));
          bits |= static_cast<uint32_t>(draw >= params_.dropout.threshold) << bit(m, 0, i);
        }
      }
      kept_ |= Bits{bits} << bit(0, n, 0);
    }
  }

  __device__ __forceinline__ void drop(Scores& values) const {
    if (!has_dropout()) return;
    values.for_each([&](float& value, int m, int n, int i) {
      if ((kept_ >> bit(m, n, i) & 1) == 0) value = 0;
    });
  }

  using Bits = std::conditional_t<kRows * kColumns * Fragment::kSize <= 32, uint32_t, uint64_t>;

  const AttentionParams& params_;
  const OwnedSlots<kSide, kOwned>& owned_;
  const Streamed* streamed_;
  QueryHead query_head_;
  int sample_;
  int first_;
  bool needs_mask_;
  Bits kept_ = 0;
};

template <bool kGeneral, int kRows, int kColumns, Side kSide, int kOwned, class Streamed,
          class QueryHead>
__device__ __forceinline__ auto warp_step(const AttentionParams& params, int sample,
                                          const OwnedSlots<kSide, kOwned>& owned, int first,
                                          const Streamed* streamed, bool needs_mask,
                                          QueryHead query_head) {
  return WarpStep<kGeneral, kRows, kColumns, kSide, kOwned, Streamed, QueryHead>(
      params, sample, owned, first, streamed, needs_mask, query_head);
}

}  // namespace seqweave::kernels
