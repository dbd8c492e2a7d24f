// The steps of backward. A warpgroup holds dk and dv of 64 keys, and of up to 128 columns.
#pragma once

#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/per_token/partials.cuh"
#include "attention/kernels/per_token/terms.cuh"

namespace seqweave::kernels::per_token {

/// A warp's 16 keys by a step's queries, or 16 queries by a panel of dq.
using Square = RegisterTile<1, kStepRows / 16>;

/// Two warpgroups divide the keys of a wide tile, or the columns of a large head. In the second
/// case both compute the same scores.
template <int kKeys, int kDim>
constexpr int kBackwardGroups = kKeys == kWideTile || kDim > kCommonHeadDim ? 2 : 1;

template <class Products, int kKeys, int kDim>
struct BackwardShared {
  using GradScores = Tile<kKeys, kStepRows>;
  /// Where there is no room for ds, it takes the place of dout.
  struct Absent {};

  Tile<kKeys, kDim> k, v;
  Tile<kStepRows, kDim> q[2], grad_out[2];
  [[no_unique_address]] std::conditional_t<Products::kHasRoom, GradScores, Absent> grad_scores;
  alignas(16) float statistics[2][2][kStepRows];  ///< Each member of `RowStatistics` has a row.
  WalkState walk;
};

/// For a row past the end of a list, which holds the copy of another.
__device__ const RowStatistics kWithoutWeight{INFINITY, 0};

/// Hides the weights that the masks forbid. Here the rows are the keys of a slot.
template <class Walk>
__device__ __forceinline__ void mask_transposed(Square& weights, const Walk& walk, int step,
                                                int slot) {
  // Read anew, so that the loop over steps keeps nothing for this rare case in registers.
  const uint32_t lane = ptx::fresh_thread_index() % kLanes;
  uint32_t visible[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    visible[half] = walk.visible_keys(step, walk.row(step, half * kLanes + lane), slot / 2);
  }
  if (__all_sync(ptx::kAllLanes, (visible[0] & visible[1]) == ptx::kAllLanes)) return;
  weights.for_each([&](float& weight, int, int n, int i) {
    const uint32_t keys = __shfl_sync(ptx::kAllLanes, visible[n / 2],
                                      n % 2 * 16 + lane % 4 * 2 + Fragment::column_offset(i));
    const int key = slot % 2 * kSlotTokens + Fragment::half(i) * 8 + lane / 4;
    if ((keys >> key & 1) == 0) weight = 0;
  });
}

__device__ __forceinline__ void add_pair(float* sums, float first, float second) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(sums), float2{first, second});
#else
  atomicAdd(sums, first);
  atomicAdd(sums + 1, second);
#endif
}

/// Adds dk or dv of a slot of keys, from `first_column` on, to the float32 sums, or to a
/// `continuation` if that is not null.
template <int kDim, int kColumns, class Walk>
__device__ __forceinline__ void add_gradient(const RegisterTile<1, kColumns>& terms, float factor,
                                             const TensorView& gradient, float* continuation,
                                             const Walk& walk, const Step& step, int slot,
                                             int first_column) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = slot * kSlotTokens + Fragment::row(half);
    const int token = walk.key_token(step, key);
    float* row = continuation != nullptr ? continuation + key * kDim
                                         : gradient.sums_of(step.sample, step.kv_head) +
                                               int64_t{token} * gradient.token_stride;
    const int width = token >= 0 ? gradient.width - first_column : 0;
#pragma unroll
    for (int part = 0; part < 2 * kColumns; ++part) {
      const float* pair = terms.at[0][part / 2].x + part % 2 * 4 + half * 2;
      if (part * 8 < width) {
        add_pair(row + first_column + part * 8 + Fragment::column(0), pair[0] * factor,
                 pair[1] * factor);
      }
    }
  }
}

/// Scores are computed transposed, so that they feed the products for dk and dv from registers.
template <class Products, int kKeys, int kDim, Terms kTerms>
__global__ __launch_bounds__(
    kBackwardGroups<kKeys, kDim>* kGroupThreads,
    resident_workers(true, kKeys,
                     kDim)) void backward_kernel(const __grid_constant__ AttentionParams params,
                                                 const __grid_constant__ Chunk chunk,
                                                 const __grid_constant__ Backward backward) {
  using Element = typename Products::Element;
  using Rounded = Weights<Element, 1, kStepRows / 16>;
  using Shared = BackwardShared<Products, kKeys, kDim>;
  constexpr int kGroups = kBackwardGroups<kKeys, kDim>;
  constexpr bool kDividesColumns = kDim > kCommonHeadDim;
  constexpr int kOwnPanels = kDim / sm90::kPanelColumns / kGroups;
  static_assert(kOwnPanels == 1 || kOwnPanels == 2);
  auto& shared = shared_memory<Shared>();
  Walk<kKeys, kGroups * kGroupThreads> walk(params, chunk, shared.walk);
  const Interval steps = walk.steps();
  if (steps.size() == 0) return walk.take_turn();
  // The shuffle tells the compiler that a warp agrees on it.
  const int group = kGroups == 1 ? 0 : __shfl_sync(ptx::kAllLanes, warp() / kGroupWarps, 0);
  const int key_group = kDividesColumns ? 0 : group;
  const int key_slot = kDividesColumns ? warp() % kGroupWarps : warp();
  const int key_panel = kDividesColumns ? group * kOwnPanels : 0;
  const auto gather = [&](int n) {
    if (n >= steps.end) return;
    walk.gather(n, [&](auto copy, const Row& row, int index, bool exists) {
      copy(shared.q[n & 1], params.q);
      copy(shared.grad_out[n & 1], backward.grad_out);
      const int part = lane() / (kSlotTokens / kGroups);
      if (part >= 2) return;
      const RowStatistics* statistics =
          exists ? backward.statistics + params.first_row(walk.step(n).sample, row.head) + row.token
                 : &kWithoutWeight;
      ptx::copy_async<sizeof(float)>(ptx::shared_address(&shared.statistics[n & 1][part][index]),
                                     reinterpret_cast<const float*>(statistics) + part, true);
    });
  };

  int n = steps.begin;
  gather(n);
  walk.load_keys(n, shared.k, shared.v);
  walk.take_turn();
#pragma unroll 1
  do {
    const bool continues = backward.continuations != nullptr && !walk.step(n).begins_list;
    RegisterTile<1, lesser(kDim, kCommonHeadDim) / 16> grad_k, grad_v;
#pragma unroll 1
    do {
      auto& q = shared.q[n & 1];
      auto& grad_out = shared.grad_out[n & 1];
      const auto statistic = [&](int part, int fragment, int i) {
        const float2 pair = *reinterpret_cast<const float2*>(
            &shared.statistics[n & 1][part][16 * fragment + Fragment::column(i & ~1)]);
        return i % 2 == 0 ? pair.x : pair.y;
      };
      const bool needs_mask = walk.template await_step<Products>();
      Square scores, grad;
      Products::start_scores(scores, shared.k, key_group, q);
      Products::start_scores(grad, shared.v, key_group, grad_out);
      gather(n + 1);
      walk.fetch_entries(n + 2);
      const StepTerms<kTerms, Side::kKeys, decltype(walk)> terms(params, walk, n, key_slot);

      const auto exponentiate = [&](float scale, float lse_scale) {
        scores.for_each([&](float& score, int, int fragment, int i) {
          score = ptx::exp2(fmaf(score, scale, -lse_scale * statistic(0, fragment, i)));
        });
        if (needs_mask) mask_transposed(scores, walk, n, key_slot);
      };
      const auto centre = [&](float scale) {
        grad.for_each([&](float& value, int, int fragment, int i) {
          value = fmaf(value, scale, -statistic(1, fragment, i));
        });
      };
      const auto weigh = [&] {
        grad.for_each(
            [&](float& value, int, int fragment, int i) { value *= scores.at[0][fragment].x[i]; });
      };
      if constexpr (kTerms == Terms::kPlain) {
        Products::template finish<1>(scores);
        exponentiate(params.scale * kLog2E, 1);
      } else {
        // In this order no third tile has to hold the derivative of the softcap.
        Products::template finish<0>(scores, grad);
        terms.drop(grad);
        centre(params.dropout.keep_scale);
        terms.complete(scores, [&](float derivative, int fragment, int i) {
          grad.at[0][fragment].x[i] *= derivative;
        });
        exponentiate(kLog2E, params.terms() == Terms::kPlain ? 1 : kLog2E);
        weigh();
        terms.drop(scores);
      }
      const Rounded weights(scores);
      Products::start_weighted(grad_v, true, weights, grad_out, key_panel);
      if constexpr (kTerms == Terms::kPlain) {
        Products::template finish<1>(grad);
        centre(1);
        weigh();
      }
      const Rounded grad_scores(grad);
      Products::start_weighted(grad_k, true, grad_scores, q, key_panel);

      auto& transposed = [&]() -> typename Shared::GradScores& {
        if constexpr (Products::kHasRoom) {
          return shared.grad_scores;
        } else {
          static_assert(sizeof(grad_out) >= sizeof(typename Shared::GradScores));
          __syncthreads();
          return reinterpret_cast<typename Shared::GradScores&>(grad_out);
        }
      }();
      if (!kDividesColumns || group == 0) Products::write(transposed, grad_scores);
      const int2 places = walk.own_places(n);
      Products::publish_tiles();
      __syncthreads();
      // A panel at a time, because the registers hold no more beside dk and dv.
      const int panel = group * kOwnPanels;
      Partials<Element> partials(chunk, kDim / kPartialColumns);
      const auto store = [&](const Square& grad_q, int own) {
        if (panel + own > 0 && (panel + own) * kPartialColumns >= params.q.width) return;
        partials.store(places, panel + own, grad_q.at[0], {params.scale, params.scale});
      };
      if constexpr (Products::kIsAsynchronous) {
        Square first, second;
        Products::start_transposed(first, transposed, shared.k, panel);
        Products::template finish<0>(grad_v, grad_k, first);
        if (kOwnPanels > 1) Products::start_transposed(second, transposed, shared.k, panel + 1);
        store(first, 0);
        if constexpr (kOwnPanels > 1) {
          Products::template finish<0>(second);
          store(second, 1);
        }
      } else {
#pragma unroll 1
        for (int own = 0; own < kOwnPanels; ++own) {
          Square grad_q;
          Products::start_transposed(grad_q, transposed, shared.k, panel + own);
          store(grad_q, own);
        }
      }
      partials.store_exponents(places, {panel, panel + kOwnPanels});
    } while (!walk.ends_keys(n++));

    if (n < steps.end) walk.load_keys(n, shared.k, shared.v);
    const auto continuation = [&](int which) {
      return continues ? backward.continuations + (blockIdx.x * 2 + which) * kKeys * kDim : nullptr;
    };
    const Step keys = walk.step(n - 1);
    const int column = key_panel * sm90::kPanelColumns;
    add_gradient<kDim>(grad_k, params.scale, backward.grad_k, continuation(0), walk, keys, key_slot,
                       column);
    add_gradient<kDim>(grad_v, params.dropout.keep_scale, backward.grad_v, continuation(1), walk,
                       keys, key_slot, column);
  } while (n < steps.end);
}

}  // namespace seqweave::kernels::per_token
