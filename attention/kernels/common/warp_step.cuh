// All that happens to scores between two matrix products. Every kernel applies it through this
// file.
#pragma once

#include <cstdint>

#include "attention/kernels/common/bias.cuh"
#include "attention/kernels/common/owned_slots.cuh"
#include "attention/kernels/dropout.h"

namespace seqweave::kernels {

template <Terms kTerms>
__device__ __forceinline__ bool has_bias(const AttentionParams& params) {
  return kTerms == Terms::kBias || (kTerms == Terms::kAll && params.bias.data != nullptr);
}

/// Only a plain step leaves the scaling of its scores to the softmax. Where there can be a bias,
/// the shift comes first, because a huge score minus its row's maximum must give exactly 0.
template <Terms kTerms>
__device__ __forceinline__ ExponentScale softmax_scale(const AttentionParams& params) {
  if (kTerms == Terms::kPlain) return {params.scale * kLog2E, 1};
  return kTerms == Terms::kGeneral ? ExponentScale{kLog2E, 1} : ExponentScale{1, kLog2E};
}

/// One warp's part of a step: kRows owned slots, from `first` on, against kColumns streamed ones.
/// `query_head(n)` is the query head of the scores against streamed slot n.
template <class V, int kRows, int kColumns, Side kSide, int kOwned, class Streamed, class QueryHead>
class WarpStep {
 public:
  using Element = typename V::Element;
  static constexpr bool kPlain = V::kTerms == Terms::kPlain;
  static constexpr bool kGeneral = V::kTerms == Terms::kGeneral || V::kTerms == Terms::kAll;
  using Scores = RegisterTile<kRows, kColumns>;

  /// `blocks` are the warp's own, one for each fragment, or null.
  __device__ __forceinline__ WarpStep(const AttentionParams& params, int sample,
                                      const OwnedSlots<kSide, kOwned>& owned, int first,
                                      const Streamed* streamed, bool needs_mask,
                                      QueryHead query_head, BiasBlock* blocks)
      : params_(params),
        owned_(owned),
        streamed_(streamed),
        query_head_(query_head),
        blocks_(blocks),
        sample_(sample),
        first_(first),
        needs_mask_(needs_mask) {}

  /// Draws the dropout. It needs no scores, and must come before they are weighed.
  __device__ __forceinline__ void draw() {
    if (has_dropout()) draw_dropout();
  }

  /// Starts copying the bias to the blocks. The step that used them before must be done with them.
  __device__ __forceinline__ void fetch_bias() const {
    if (!params_.bias.is_vectorised) return;
    __syncwarp();  // All lanes have read the last step's.
    for_each_pair([&](int m, int n) { blocks_[m * kColumns + n].fetch(params_.bias, pair(m, n)); });
  }

  /// All that a plain step does to the products q . k before their exponentials.
  __device__ __forceinline__ void mask(Scores& scores) const {
    if (needs_mask_) owned_.hide(scores, params_.mask, sample_, first_, streamed_);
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
    if constexpr (kGeneral) {
      // In this order no third tile has to hold the derivative of the softcap.
      await_grad();
      drop(grad);
      grad.for_each([&](float& value, int m, int n, int i) {
        value = value * params_.dropout.keep_scale - statistics(m, n, i).out_dot_grad;
      });
      complete(scores,
               [&](float derivative, int m, int n, int i) { grad.at[m][n].x[i] *= derivative; });
      exponentiate(scores, statistics);
    } else {
      complete(scores, [](float, int, int, int) {});
      exponentiate(scores, statistics);
      await_grad();
      drop(grad);
    }
    grad.for_each([&](float& value, int m, int n, int i) {
      // Else ptxas reads the statistics of all eight slots ahead, and spills.
      if (kSide == Side::kKeys && n == 4 && i == 0) ptx::use(grad.at[m][3].x[Fragment::kSize - 1]);
      if (V::kTerms == Terms::kBias) value *= params_.dropout.keep_scale;
      if (!kGeneral) value -= statistics(m, n, i).out_dot_grad;
      value *= scores.at[m][n].x[i];
    });
    drop(scores);
  }

  /// The same for a warp that has only the products q . k. It also returns the factors by which
  /// `apply_factors` turns another warp's products dout . v into gradients.
  template <class Statistics>
  __device__ __forceinline__ Scores weigh_again(Scores& scores,
                                                const Statistics& statistics) const {
    Scores factors;
    factors.for_each([](float& factor, int, int, int) { factor = 1; });
    complete(scores,
             [&](float derivative, int m, int n, int i) { factors.at[m][n].x[i] = derivative; });
    exponentiate(scores, statistics);
    // No factor is negative, so the sign is free to say that the weight was dropped.
    factors.for_each([&](float& factor, int m, int n, int i) {
      factor *= scores.at[m][n].x[i];
      if (kGeneral) factor = copysignf(factor, has_dropout() && is_dropped(m, n, i) ? -1 : 1);
    });
    drop(scores);
    return factors;
  }

  template <class Statistics>
  __device__ __forceinline__ void apply_factors(Scores& grad, const Scores& factors,
                                                const Statistics& statistics) const {
    grad.for_each([&](float& value, int m, int n, int i) {
      const float factor = factors.at[m][n].x[i];
      if (kGeneral) value *= signbit(factor) ? 0 : params_.dropout.keep_scale;
      value = fabsf(factor) * (value - statistics(m, n, i).out_dot_grad);
    });
  }

  /// Adds the gradients of the scaled scores to that of the bias, if it is wanted.
  __device__ __forceinline__ void add_bias_gradient(Scores& grad, const ScoreArray& sums) const {
    if (!has_bias<V::kTerms>(params_) || sums.data == nullptr) return;
    for_each_in<float>(sums, grad, [](float value, float* sum) { atomicAdd(sum, value); });
  }

 private:
  static_assert(kRows * kColumns * Fragment::kSize <= 64 || kPlain,
                "`kept_` has a bit for each score");

  __device__ static constexpr int bit(int m, int n, int i) {
    return (n * kRows + m) * Fragment::kSize + i;
  }

  __device__ __forceinline__ bool has_dropout() const {
    return !kPlain && params_.dropout.seed != nullptr;
  }

  __device__ __forceinline__ int row_position(int m, int i) const {
    return owned_.slots[first_ + m].position + Fragment::row(Fragment::half(i));
  }

  __device__ __forceinline__ int column_position(int n, int i) const {
    return streamed_[n].position + Fragment::column(i);
  }

  template <class Statistics>
  __device__ __forceinline__ void exponentiate(Scores& scores, const Statistics& statistics) const {
    const ExponentScale scale = softmax_scale<V::kTerms>(params_);
    scores.for_each([&](float& score, int m, int n, int i) {
      score = scale.weight(score, statistics(m, n, i).scaled_lse);
    });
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
    if (has_bias<V::kTerms>(params_)) add_bias(scores);
    mask(scores);
  }

  __device__ __forceinline__ void subtract_alibi(Scores& scores) const {
    const float* slopes = params_.alibi_slopes + sample_ * params_.heads.count;
    const int shift = kSide == Side::kQueries ? params_.query_offset : -params_.query_offset;
    scores.for_each([&](float& score, int m, int n, int i) {
      // One conversion serves a fragment: its other elements lie at fixed offsets.
      const auto corner = static_cast<float>(row_position(m, 0) + shift - column_position(n, 0));
      const float offset = Fragment::half(i) * 8 - Fragment::column_offset(i);
      score -= __ldg(slopes + query_head_(n)) * fabsf(corner + offset);
    });
  }

  __device__ __forceinline__ void add_bias(Scores& scores) const {
    if (!kGeneral) scores.scale(params_.scale);
    const auto add = [](float& score, const auto* term) {
      score += static_cast<float>(__ldg(term));
    };
    if (blocks_ != nullptr && params_.bias.is_vectorised) {
      ptx::wait_for_copies();
      __syncwarp();
      for_each_pair([&](int m, int n) {
        blocks_[m * kColumns + n].template add_to<Element, kSide>(scores.at[m][n]);
      });
    } else if (params_.bias.is_float32) {
      for_each_in<float>(params_.bias, scores, add);
    } else {
      for_each_in<Element>(params_.bias, scores, add);
    }
    if (params_.has_row_shifts == nullptr || !*params_.has_row_shifts) return;
    scores.for_each([&](float& score, int m, int n, int i) {
      const Slot queries = kSide == Side::kQueries ? owned_.slots[first_ + m] : streamed_[n].slot();
      const int query =
          kSide == Side::kQueries ? Fragment::row(Fragment::half(i)) : Fragment::column(i);
      const float* shifts = params_.row_shifts + params_.first_row(sample_, query_head_(n));
      if ((queries.rows >> query & 1) != 0) score -= __ldg(shifts + queries.token + query);
    });
  }

  template <class Number, class Visit>
  __device__ __forceinline__ void for_each_in(const ScoreArray& array, Scores& values,
                                              Visit visit) const {
    for_each_pair(
        [&](int m, int n) { pair(m, n).template for_each<Number>(array, values.at[m][n], visit); });
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_pair(Visit visit) {
#pragma unroll
    for (int index = 0; index < kRows * kColumns; ++index)
      visit(index / kColumns, index % kColumns);
  }

  __device__ __forceinline__ SlotPair<kSide> pair(int m, int n) const {
    return {sample_, query_head_(n), owned_.slots[first_ + m], streamed_[n].slot()};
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
      if (is_dropped(m, n, i)) value = 0;
    });
  }

  __device__ __forceinline__ bool is_dropped(int m, int n, int i) const {
    return (kept_ >> bit(m, n, i) & 1) == 0;
  }

  using Bits = std::conditional_t<kRows * kColumns * Fragment::kSize <= 32, uint32_t, uint64_t>;

  const AttentionParams& params_;
  const OwnedSlots<kSide, kOwned>& owned_;
  const Streamed* streamed_;
  QueryHead query_head_;
  BiasBlock* blocks_;
  int sample_;
  int first_;
  bool needs_mask_;
  Bits kept_ = 0;
};

template <class V, int kRows, int kColumns, Side kSide, int kOwned, class Streamed, class QueryHead>
__device__ __forceinline__ auto warp_step(const AttentionParams& params, int sample,
                                          const OwnedSlots<kSide, kOwned>& owned, int first,
                                          const Streamed* streamed, bool needs_mask,
                                          QueryHead query_head, BiasBlock* blocks = nullptr) {
  return WarpStep<V, kRows, kColumns, kSide, kOwned, Streamed, QueryHead>(
      params, sample, owned, first, streamed, needs_mask, query_head, blocks);
}

}  // namespace seqweave::kernels
